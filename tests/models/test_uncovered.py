"""What no rule covers is said beside the figures that depend on it."""

import pytest

import gputop_llm
from gputop_llm.core.sweep import Cell
from gputop_llm.models.formats.gguf_shape import gguf_shape
from gputop_llm.reports.bench import bench_text
from gputop_llm.reports.race import race_text
from gputop_llm.reports.run_json import model_json
from gputop_llm.reports.run_text import run_text
from gputop_llm.reports.words.counts import shape_caveat
from gputop_llm.tui.panels.draw_verdict import message
from tests.models.listings import listing
from tests.scenes import BenchScene, RaceScene, Scene, model

CONTROL, FOLDER = "qwen3-30b-a3b-control", "granite-4.0-h-tiny-folder"
ODD_MIXER = {"add": ["blk.{0-3}.wave_mix.weight F16 256x256"]}


@pytest.mark.parametrize(
    ("name", "change", "figures", "cause"),
    [
        (CONTROL, ODD_MIXER, "weights and cache", "the tensor wave_mix"),
        (CONTROL, {"add": ["memory_bank.weight F16 256x256"]}, "weights", "the tensor memory_bank"),
        (CONTROL, {"without": "expert_used_count"}, "weights", "experts whose number"),
        (CONTROL, {"without": "_exps"}, "weights", "experts whose tensors"),
        (CONTROL, {"settings": {"attention.indexer.top_k": 2048}}, "weights and cache", "indexer.top_k"),
        (CONTROL, {"settings": {"num_loops": 2}}, "weights and cache", "the setting num_loops"),
        ("qwen3-next-80b-a3b", {"without": "ssm.state_size"}, "cache", "state of its recurrent layers"),
        (FOLDER, {"settings": {"model_type": "unheard_of"}}, "cache", "state of its recurrent layers"),
        (FOLDER, {"settings": {"layer_types": ["wave"] * 40}}, "cache", "the layer type wave"),
        (FOLDER, {"add": ["model.layers.0.wave.weight F16 8x8"]}, "weights and cache", "the tensor wave"),
    ],
)
def test_the_caveat_names_the_cause_and_the_figures(name, change, figures, cause, tmp_path):
    caveat = shape_caveat(listing(name).changed(**change).shape(tmp_path))
    assert caveat.startswith(f"Counts of the {figures},") and cause in caveat


def test_an_unknown_architecture_is_doubted_only_for_what_it_leaves_open():
    assert gguf_shape(listing(CONTROL).renamed("qwen3moe", "novel").header()).uncovered == ()
    windowed = gguf_shape(listing("gpt-oss-20b").renamed("gpt-oss", "novel").header())
    assert "a window of 128 tokens" in shape_caveat(windowed)


def test_withheld_kv_heads_are_not_taken_for_the_heads_in_silence():
    header = listing("lfm2-8b-a1b-served").changed(without=r"attn_[kv]\.").header(arrays=False)
    assert "KV heads are not stated" in shape_caveat(gguf_shape(header))


def test_names_from_a_header_stay_short_plain_text():
    odd = listing(CONTROL).changed(add=[f"blk.0.\x1b[2J{'w' * 500}{{0-99}}.weight F16 8x8"])
    caveat = shape_caveat(gguf_shape(odd.header()))
    assert "\x1b" not in caveat and len(caveat) < 300 and "97 more" in caveat


def test_fit_says_it_in_the_answer(tmp_path):
    result = gputop_llm.fit(listing(CONTROL).changed(**ODD_MIXER).write(tmp_path), gpu=["RTX 4090"])
    assert result.notes[0] == result.model.count_caveat and "wave_mix" in result.notes[0]
    assert str(result).count("wave_mix") == 1 and result.answer.endswith(result.notes[0])


@pytest.fixture(scope="module")
def odd_model():
    return model(shape=gguf_shape(listing(CONTROL).changed(**ODD_MIXER).header()))


def test_a_run_says_it(odd_model):
    assert "wave_mix" in model_json(odd_model, None)["count_caveat"]
    assert model_json(model(), None)["count_caveat"] is None
    assert "wave_mix" in run_text(Scene(odd_model).run(400, 100.0, tokens=30), False, (), 200)


def test_the_dashboard_says_it(odd_model):
    assert "wave_mix" in str(message(Scene(odd_model).snapshot(), 200, 3))


def test_a_bench_says_it(odd_model):
    assert "wave_mix" in bench_text(BenchScene([Cell()], info=odd_model).finish().snapshot())


def test_a_race_says_it_once(odd_model, monkeypatch):
    monkeypatch.setattr("tests.scenes.model", lambda **_: odd_model)
    race = RaceScene()
    race.lane("F16", 50)
    race.lane("Q4_K_M", 100)
    assert race_text(race.end().snapshot()).count("wave_mix") == 1
