"""Device lists as spreadsheets hold them."""

import pytest

from gputop_llm.core.errors import BadInput, InputNote
from gputop_llm.core.fit import cards as card_names
from gputop_llm.store import device_files


@pytest.fixture
def read(tmp_path):
    def cards(text):
        (tmp_path / "cards.csv").write_text(text)
        found = device_files.with_devices([], str(tmp_path / "cards.csv"))
        return [
            (card.name, card.memory_bytes / 2**30, card.bandwidth / 1e9, card.price_usd) for card in found
        ]

    return cards


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    "text",
    [
        'Name,VRAM (GB),Memory bandwidth (GB/s),Price ($)\nMine,24,"1,008","$1,500"',
        "GPU,offers\nGPU;Memory (GiB);Bandwidth [GB/s];Price (USD)\nMine;24;1 008;1.500,00",
    ],
)
def test_headings_with_units_are_read(read, text):
    assert read(text) == [("Mine", 24, 1008, 1500)]


@pytest.mark.parametrize("last", ["Total,48,1800", "Grand total:,48,1800", "Average,=AVERAGE(B2),"])
def test_a_line_of_sums_is_skipped_with_a_note(read, last):
    with pytest.warns(InputNote, match="line 3.*skipped"):
        assert read(f"name,vram_gb,bandwidth_gb_s\nSummit,24,900\n{last}") == [("Summit", 24, 900, None)]


def test_each_column_that_is_not_read_is_named(read):
    with pytest.warns(InputNote, match="the columns 'Cost', 'Remarks' were not read"):
        assert read("name,vram_gb,bandwidth_gb_s,Cost,Remarks\nMine,24,900,700,x") == [
            ("Mine", 24, 900, None)
        ]


def test_a_price_with_three_decimals_is_never_taken_in_silence(read):
    with pytest.raises(BadInput, match="ambiguous"):
        read("name;vram_gb;bandwidth_gb_s;price_usd\nMine;24;900;1.500")
    with pytest.warns(InputNote, match=r"was read as 1\.5"):
        read("name,vram_gb,bandwidth_gb_s,price_usd\nMine,24,900,1.500")


def test_the_work_grows_with_the_lines_and_no_faster(read, monkeypatch):
    keys = []
    monkeypatch.setattr(device_files, "name_key", lambda name: keys.append(name) or card_names.name_key(name))
    assert len(read("name,vram_gb,bandwidth_gb_s\n" + "".join(f"X{n},8,100\n" for n in range(300)))) == 300
    assert len(keys) <= 3 * 300
