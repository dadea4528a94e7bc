"""What buyers ask of `fit`: a budget, some users, a card with no model, and RAM for what does not fit."""

import csv
import sys
from pathlib import Path

import pytest

import gputop_llm
from gputop_llm.core.errors import BadInput
from gputop_llm.core.units import GIB
from gputop_llm.models.built_in import DESIGNS
from gputop_llm.models.outline import read_outline
from gputop_llm.requests.fit import FitQuestion
from tests.core.test_fit import shows
from tests.scenes import Scene, model
from tests.support import cli_json
from tests.tui.test_dashboard import dashboard

HOST = {"ram": "96G", "ram_bandwidth": 60}
CARDS = ["3090", "4060 Ti 16GB", "RTX PRO 6000 Workstation", "H100 SXM"]


@pytest.fixture(autouse=True)
def no_measurements(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def test_a_budget_lists_what_it_buys_fastest_first():
    result = gputop_llm.fit("llama-3.3-70b", gpu=CARDS, budget="$3,000")
    assert [(row.gpu, row.count) for row in result.rows] == [("RTX 3090", 2), ("RTX 4060 Ti 16GB", 3)]
    assert "the fastest is 2x RTX 3090" in result.answer and "H100 SXM" in result.notes[0]
    assert [row.count for row in gputop_llm.fit("llama-3.3-70b", gpu=CARDS, budget=2997).rows] == [3]


def test_a_budget_that_buys_nothing_whole_offers_ram():
    assert "Nothing within $1,500" in gputop_llm.fit("gpt-oss-120b", gpu="3090", budget="1.5k").answer
    (row,) = gputop_llm.fit("gpt-oss-120b", gpu="3090", budget=1500, **HOST).rows
    assert row.offload.cpu_moe > 0


@pytest.mark.parametrize("quant", ["FP8", "Q4_K_M"])
def test_users_get_the_fewest_cards_that_serve_them_cheapest_first(quant):
    need = {"quant": quant, "users": 90, "min_tok_s": 25}
    result = gputop_llm.fit("qwen3-32b", gpu=CARDS, **need)
    prices = [row.price_usd for row in result.rows]
    assert prices[-1] is None and prices[:-1] == sorted(prices[:-1]) and result.rows[0].gpu in result.answer
    assert any(row.replicas > 1 for row in result.rows)
    for row in result.rows:
        copy = {"gpu": f"{row.count // row.replicas}x {row.gpu}", "quant": quant, "ram": 0}
        (alone,) = gputop_llm.fit("qwen3-32b", batch=-(-90 // row.replicas), **copy).rows
        assert row.stream_tok_s == pytest.approx(alone.stream_tok_s) and row.stream_tok_s >= 25
        if row.count > 2:
            assert not gputop_llm.fit("qwen3-32b", gpu=f"{row.count - 1}x {row.gpu}", **need).rows


def test_rent_decides_the_cheapest_when_it_is_given():
    rents = {"H100 SXM": 1.0, "3090": 0.9}
    assert gputop_llm.fit("qwen3-32b", gpu=CARDS, users=8, hourly=rents).rows[0].gpu == "H100 SXM"


def test_no_winner_is_named_on_an_assumed_term():
    result = gputop_llm.fit("qwen3-8b", gpu=["3090", "4090", "5090"], engine="sglang")
    assert "none is named the fastest" in result.answer
    assert "not ranked" in gputop_llm.fit("qwen3-8b", gpu=["3090", "5090"], engine="sglang").answer


def test_a_card_with_no_model_lists_what_runs_there():
    result = cli_json("fit", "--gpu", "3060 12GB", "--ram", "32", "--ram-bandwidth", "40")
    rows = {(row["model"], row["quant"]): row for row in result["rows"]}
    assert result["model"] is None and rows["llama-3.1-8b", "Q8_0"]["fits"]
    assert rows["qwen3-30b-a3b", "Q4_K_M"]["offload"]["cpu_moe"] and ("gpt-oss-120b", "MXFP4") not in rows
    (alone,) = gputop_llm.fit("qwen3-14b", gpu="3060 12GB").rows
    assert rows["qwen3-14b", "Q4_K_M"]["decode_tok_s"] == alone.decode_tok_s


def test_offload_keeps_fits_false_and_gives_the_flags():
    result = gputop_llm.fit("gpt-oss-120b", gpu="3090", **HOST)
    (row,) = result.rows
    assert (row.fits, row.decode_tok_s, result.ram_bytes) == (False, None, 96 * GIB)
    assert f"--n-cpu-moe {row.offload.cpu_moe}" in result.answer and row.offload.prefill_tok_s
    slower = gputop_llm.fit("gpt-oss-120b", gpu="3090", ram=96, ram_bandwidth=20).rows[0]
    assert slower.offload.decode_tok_s < 0.6 * row.offload.decode_tok_s
    short = gputop_llm.fit("gpt-oss-120b", gpu="3090", ram=16, ram_bandwidth=60)
    assert short.rows[0].offload is None and "GiB of RAM" in short.answer
    assert gputop_llm.fit("gpt-oss-120b", gpu="3090", ram=0).rows[0].offload is None


def test_cards_joined_by_a_plus_are_one_set():
    (row,) = gputop_llm.fit("llama-3.3-70b", gpu="4090 + 2x 3090").rows
    assert (row.count, row.fits, row.price_usd) == (3, True, pytest.approx(1599 + 2 * 1499))


@pytest.mark.parametrize("typed", ["64", "64G", "64 gb", "64GiB", "65536M", "0.0625T", 64, 64 * GIB])
def test_sizes_of_ram(typed):
    assert FitQuestion("m", ram=typed).ram_bytes == 64 * GIB


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"model": None}, "Give a MODEL"),
        ({"ram": "lots"}, "no size of RAM"),
        ({"ram": "65536"}, "no size of RAM"),
        ({"budget": "1.500"}, "ambiguous"),
        ({"users": 4, "batch": 2}, "Drop --batch"),
    ],
)
def test_bad_questions(options, words):
    with pytest.raises(BadInput, match=words):
        gputop_llm.fit(**{"model": "qwen3-8b"} | options)


@pytest.mark.parametrize(
    "options",
    [
        {"model": "deepseek-v3.1", "quant": "Q2_K,Q8_0", "count": 8, "context": "128k", "ram": "1T"},
        {"model": "qwen3-32b", "gpu": ["8x RTX PRO 6000 Workstation+5090+3060 Ti+4070 Ti SUPER", "2x 3090"]},
        {"model": "qwen3-8b", "quant": "NVFP4,FP8", "users": 2000, "min_tok_s": 20, "gpu": CARDS},
        {"model": "qwen3-8b", "engine": "vllm", "users": 10, "min_tok_s": 9000, "gpu": CARDS},
        {"model": "qwen3-8b", "budget": 1},
        {"gpu": ["2x RTX PRO 6000 Workstation", "T4"], "quant": "AWQ"},
    ],
)
def test_the_answer_comes_first_and_all_fits_80_columns(options):
    result = gputop_llm.fit(**HOST | options)
    assert " ".join(str(result).split("\n\n")[0].split()) == result.answer
    assert max(map(len, str(result).splitlines())) <= 80


def test_the_work_grows_with_the_device_list_and_no_faster(tmp_path):
    def calls(devices):
        path = tmp_path / f"{devices}.csv"
        path.write_text("name,vram_gb,bandwidth_gb_s\n" + "".join(f"X{n},24,900\n" for n in range(devices)))
        count = 0

        def counter(*_):
            nonlocal count
            count += 1

        sys.setprofile(counter)
        try:
            str(gputop_llm.fit("qwen3-4b", devices=path, **HOST))
        finally:
            sys.setprofile(None)
        return count

    calls(1)
    none, some, many = calls(1), calls(101), calls(501)
    assert many - none < 5.25 * (some - none)


@pytest.mark.parametrize(
    ("name", "case"),
    [
        ("llama-4-scout:Q4_K_M", "llama-4-scout"),
        ("qwen3-next-80b-a3b:Q4_K_M", "qwen3-next-80b-a3b"),
        ("gemma-4-26b-a4b", "gemma-4-26b-a4b-folder"),
        ("nemotron-3-nano-30b-a3b", "nemotron-3-nano-30b-a3b-folder"),
    ],
)
def test_built_in_shapes_count_as_their_real_headers_do(name, case):
    table = Path(__file__).parents[1] / "fixtures/models/expected.csv"
    expected = next(row for row in csv.DictReader(table.read_text().splitlines()) if row["case"] == case)
    result = gputop_llm.fit(name, gpu="B200", context=32768, quant=name.partition(":")[2] or "BF16")
    counts = (result.model.parameters, result.model.active_parameters, result.rows[0].weights_bytes)
    columns = ("total_params", "active_params", "weights_bytes")
    assert counts == pytest.approx([int(expected[column]) for column in columns], rel=0.002)
    assert result.rows[0].kv_bytes == int(expected["kv_32768"]) + int(expected["state_bytes"])


def test_every_built_in_shape_is_covered_and_as_large_as_its_name_says():
    for name in DESIGNS:
        shape = read_outline(name).shape
        stated = [part[:-1] for part in name.split("-") if part[:-1].isdigit() and part.endswith("b")]
        assert not shape.uncovered, name
        assert all(shape.parameters == pytest.approx(int(each) * 1e9, rel=0.08) for each in stated), name


@pytest.mark.slow
async def test_the_form_answers_each_question_and_shows_notes_on_the_input():
    async with dashboard(Scene(model())).run_test(size=(160, 50)) as pilot:
        await pilot.press("f4")
        assert await shows(pilot, "PREDICTED")

        def fill(**fields):
            for name, text in fields.items():
                pilot.app.screen.query_one(f"#fit-{name}").value = text

        fill(gpu="3090", users="40", min_tok_s="20", ram_bandwidth="1.008")
        assert await shows(pilot, "to 40 users") and await shows(pilot, "--max-model-len")
        assert await shows(pilot, "not as thousands")
        fill(users="", min_tok_s="", ram_bandwidth="50", budget="10")
        assert await shows(pilot, "Nothing within $10")
        await pilot.press("down", "enter")
        fill(model="gpt-oss-120b", budget="", ram="96G")
        assert await shows(pilot, "--n-cpu-moe")
        fill(model="any", quant="Q4_K_M")
        assert await shows(pilot, "well-known models fit on RTX 3090")
