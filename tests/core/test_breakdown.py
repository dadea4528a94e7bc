"""A breakdown's arithmetic, advice and picture. No figure here is a measurement."""

import pytest
from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.folds.breakdown import breakdown, part_shape
from gputop_llm.core.folds.gains import half_context_gain
from gputop_llm.core.roofline.work import Part
from gputop_llm.core.step_times import Merged, StepTimes
from gputop_llm.models.formats.gguf_header import read_gguf
from gputop_llm.models.formats.gguf_shape import gguf_shape
from gputop_llm.reports.breakdown import breakdown_json, breakdown_lines
from gputop_llm.reports.words.advice import advice
from gputop_llm.reports.words.breakdown import LETTERS
from gputop_llm.tui.panels.draw_breakdown import step_parts
from tests.core.test_evidence import QUIET, finished, on_cpu, on_gpu
from tests.tiny_ggufs import KINDS, write_gguf

SLOW_CACHE = {
    "attention": 0.04,
    "cache": 0.2,
    "feed_forward": 0.14,
    "head": 0.015,
    "sampling": 0.001,
    "host": 0.004,
}


def with_times(info=None, plain_s=0.4, tokens=8192, times=None, **parts):
    scene = finished(info or on_cpu(), 2.5, tokens=tokens)
    scene.emit(ev.BreakdownStarted)
    scene.emit(ev.BreakdownEnded, times or StepTimes(tuple((SLOW_CACHE | parts).items()), plain_s, 10))
    return scene.snapshot()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("merged", [Merged(), Merged(mixers=(0,)), Merged((1,), (0,))], ids=str)
def test_the_parts_work_adds_up_to_the_whole(tmp_path, kind, merged):
    shape = gguf_shape(read_gguf(write_gguf(tmp_path / "model.gguf", kind)))
    works = [Part(part_shape(shape, name, merged)).decode(5, 40) for name in LETTERS]
    whole = Part(shape).decode(5, 40)
    assert sum(work.bytes for work in works) == pytest.approx(whole.bytes)
    assert sum(work.flops for work in works) == pytest.approx(whole.flops)


def test_a_slow_cache_with_few_bytes_leads_the_advice_and_the_rate_stays():
    before, run = finished(on_cpu(), 2.5, tokens=8192).snapshot().run, with_times().run
    assert run.decode == before.decode and "cache" not in advice(before, before.decode)
    assert advice(run, run.decode).startswith(
        "The cache is 7% of the bytes and 50% of the time: half the context would give ~1.3x"
    )
    assert half_context_gain(run) == pytest.approx(4 / 3)
    result = breakdown_json(run)
    cache = result["parts"][1]
    assert result["furthest"] == cache["name"] == "cache" and cache["roof"] == "memory"
    assert cache["bytes_per_token"] == result["context"] * run.model.kv_bytes_per_token
    assert cache["roof_fraction"] == pytest.approx(cache["bytes_per_token"] / 0.2 / 100e9)


@pytest.mark.parametrize(("part", "words"), [("sampling", "--top-k"), ("host", "faster CPU")])
def test_time_outside_the_model_is_a_cause(part, words):
    run = with_times(tokens=8, cache=0.001, **{part: 0.2}).run
    assert "50% of each step" in advice(run, run.decode) and words in advice(run, run.decode)


@pytest.mark.parametrize(
    ("info", "plain_s", "scaled", "rough"),
    [(on_cpu(), 0.38, False, False), (on_cpu(), 0.3, True, True), (on_gpu(QUIET), 0.38, True, False)],
)
def test_parts_are_scaled_to_the_plain_step_only_with_a_mark(info, plain_s, scaled, rough):
    run = with_times(info, plain_s).run
    assert sum(part.seconds for part in breakdown(run).parts) == pytest.approx(plain_s if scaled else 0.4)
    text = " ".join(breakdown_lines(run, 200))
    assert ("~" in text, "rough" in text) == (scaled, rough)


def test_without_a_shape_there_are_times_and_no_bytes():
    result = breakdown_json(with_times(replace(on_cpu(), shape=None)).run)
    assert {part["bytes_per_token"] for part in result["parts"]} == {None} and result["furthest"] is None
    assert result["conclusion"].startswith("The largest part is the cache")


def test_a_breakdown_that_was_not_taken_says_why_everywhere():
    snapshot = with_times(times=StepTimes(missing="A server hides it."))
    assert snapshot.status == "ready" and breakdown_json(snapshot.run)["parts"] == []
    assert "A server hides it." in breakdown_lines(snapshot.run, 80)[0]
    assert step_parts(snapshot, 76, 21).lines[0].plain == "A server hides it."


@pytest.mark.parametrize("width", [56, 76, 156])
def test_the_bar_fills_the_width_and_reads_without_colour(width):
    lines = [line.plain for line in step_parts(with_times(), width, 21).lines]
    assert len(lines[1]) == width and lines[1].count("│") >= 3
    assert "C cache 50%" in lines[1] and " F " in lines[1]
    assert max(len(line.rstrip()) for line in lines) <= width and (width < 76 or len(lines) <= 20)
