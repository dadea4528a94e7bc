"""Which runs are compared, and what counts as more than noise."""

import random

import pytest
from msgspec.structs import replace

from gputop_llm.core.commands import Load, Sampling, Settings
from gputop_llm.core.folds.conditions import Conditions
from gputop_llm.core.reruns import Attempt, decode_error, latest_pair
from gputop_llm.reports.words.reruns import change_rows, conclusion, figure_rows, pair_text
from tests.scenes import Scene, model


def attempts(*runs, error=0.002):
    """Each run is its cache type and its rate."""
    scene = Scene(model())
    return [Attempt(scene.run(20, tok_s), Load("m", kv=kv), Settings(), error) for kv, tok_s in runs]


def numbers(pair):
    return [[each.run.number for each in side] for side in pair]


@pytest.mark.parametrize(
    ("kinds", "sides"),
    [
        ("f16 f16", [[1], [2]]),
        ("f16 f16 f16", [[1, 2], [3]]),
        ("f16 q8 q8", [[1], [2, 3]]),
        ("f16 q4 q8 f16", [[3], [1, 4]]),
    ],
)
def test_repeats_gather_on_their_side(kinds, sides):
    assert numbers(latest_pair(attempts(*((kv, 100) for kv in kinds.split())))) == sides


def test_one_run_is_no_pair():
    assert latest_pair(attempts(("f16", 100))) is None


@pytest.mark.parametrize(
    ("rates", "error", "said"),
    [
        ((100, 120), 0.002, "Decode is 20% faster, which is more than noise."),
        ((100, 102), 0.002, "The gap in decode is within noise."),
        ((100, 120), 0.1, "The gap in decode is within noise."),
        ((100, 120), None, "The answers are too short to tell a gap in decode from noise."),
        ((100, 125, 100), 0.002, "The gap in decode is within noise."),
        ((100, 100, 140, 120), 0.002, "The gap in decode is within noise."),
        ((100, 80, 81, 79), 0.5, "Decode is 20% slower, which is more than noise."),
    ],
)
def test_the_conclusion(rates, error, said):
    runs = [("f16", rates[0]), *(("q8", rate) for rate in rates[1:])]
    assert conclusion(latest_pair(attempts(*runs, error=error))) == said


def test_a_gap_that_other_work_may_explain_is_not_put_down_to_the_change():
    old, new = attempts(("f16", 50), ("q8", 100))
    shared = replace(old.run.decode, conditions=Conditions(other_processes=1))
    pair = latest_pair([old._replace(run=replace(old.run, decode=shared)), new])
    assert "other work shared the machine with run 1" in conclusion(pair)
    assert figure_rows(pair)[0].is_better is None


def test_the_pooled_interval_is_students():
    # ln(100), and ln(90, 100, 110): s = 0.10038, and t for 2 degrees of freedom is 4.303.
    gap = latest_pair(attempts(("f16", 100), ("q8", 90), ("q8", 100), ("q8", 110))).gap("decode")
    assert gap.noise == pytest.approx(4.303 * 0.10038 * (4 / 3) ** 0.5, rel=1e-3)


def test_single_prefills_have_no_noise_and_each_change_is_named():
    old, new = attempts(("f16", 100), ("q8", 100))
    pair = latest_pair([old, new._replace(settings=Settings(sampling=Sampling(0.0), system="Be\nbrief"))])
    assert [row[:3] for row in change_rows(pair)] == [
        ("cache type", "f16", "q8"), ("temperature", "0.7", "0"), ("system prompt", "none", "Be brief"),
    ]  # fmt: skip
    assert figure_rows(pair)[1].remark.endswith("noise unknown")
    assert "cache type" in pair_text(pair)


def test_a_runs_error_follows_its_scatter():
    chance, t, arrivals = random.Random(1), 0.0, []
    for _ in range(401):
        t += chance.gauss(0.01, 0.002)
        arrivals.append((t, 1))
    assert decode_error(arrivals) == pytest.approx(0.2 / 20, rel=0.6)
    assert decode_error([(n / 100, 1) for n in range(99)]) == pytest.approx(0, abs=1e-9)
    assert decode_error(arrivals[:10]) is None
