"""The two gates: `compare --fail-below`, and `bench --check`."""

import math
import random
import statistics

import pytest

import gputop_llm
from benchmarks.load_speed import paced_server
from gputop_llm.core.comparison import Entry, Figure, Result, gate, setup_changes
from gputop_llm.core.errors import BadInput
from gputop_llm.reports.compare import compare_json, compare_text
from tests.support import cli


def result(*figures):
    return Result({}, {f"cell {n}": Entry({"decode": each}) for n, each in enumerate(figures)})


OLD = Figure(100, 1, 3)


@pytest.mark.parametrize(
    ("new", "least", "outcome", "words"),
    [
        (Figure(95, 40, 3), 0.9, "passed", "PASS"),
        (Figure(90, 1, 3), 0.9, "passed", "PASS"),
        (Figure(40, 20, 3), 0.9, "inconclusive", "4 repeats would decide"),
        (Figure(89.99, 30, 3), 0.9, "inconclusive", "Not even 1,000"),
        (Figure(99, 0, 3), 0.999, "inconclusive", "drifts"),
        (Figure(40, 1, 3), 0.9, "failed", "FAIL: 1 figure"),
        (Figure(80), 0.9, "failed", "0.8x"),
        (Figure(), 0.9, "failed", "no rate"),
    ],
)
def test_three_outcomes(new, least, outcome, words):
    fields = compare_json(result(OLD), result(new), least)
    assert fields["outcome"] == fields["rows"][0]["outcome"] == outcome
    assert fields["passed"] is (outcome == "passed")
    assert words in compare_text(result(OLD), result(new), least)


def test_a_failure_outweighs_a_doubt():
    assert gate(result(OLD, OLD), result(Figure(40, 20, 3), Figure(40, 1, 3)), 0.9).outcome == "failed"


def test_the_repeats_that_are_named_are_the_fewest_that_decide():
    def with_repeats(count):
        return gate(result(Figure(100, old_spread, count)), result(Figure(new, new_spread, count)), 0.9)

    draw, checked = random.Random(1), 0
    for _ in range(100):
        new, old_spread, new_spread = draw.uniform(40, 88), draw.uniform(0, 20), draw.uniform(0, 20)
        if needed := with_repeats(3).repeats_needed:
            assert [with_repeats(n).outcome for n in (needed - 1, needed)] == ["inconclusive", "failed"]
            checked += 1
    assert checked > 40


def test_a_rate_at_the_limit_is_seldom_called_a_failure():
    def measured(mean):
        samples = [mean * math.exp(draw.gauss(0, 0.1)) for _ in range(4)]
        return result(Figure(statistics.fmean(samples), statistics.stdev(samples), 4))

    draw = random.Random(2)
    outcomes = [gate(measured(100), measured(90), 0.9).outcome for _ in range(200)]
    assert outcomes.count("failed") <= 10 and outcomes.count("inconclusive") > 60


def test_a_check_needs_a_limit():
    with pytest.raises(BadInput, match="--min-tok-s"):
        gputop_llm.bench("model.gguf", check=True)


@pytest.mark.slow
def test_a_bench_is_checked_without_a_baseline():
    sweep = ["--gen-tokens", 40, "--repeat", 1]
    with paced_server(100) as url:
        slow = cli("bench", url, *sweep, "--min-tok-s", 10**8, "--max-ttft", 100, "--check")
        unchecked = cli("bench", url, *sweep, "--min-tok-s", 10**8)
        fine = cli("bench", url, *sweep, "--max-ttft", 100, "--check")
        late = gputop_llm.bench(url, gen_tokens=[40], repeat=1, max_ttft=0.001, check=True)
    assert (slow.returncode, unchecked.returncode, fine.returncode) == (1, 0, 0)
    assert "is under --min-tok-s" in slow.stdout and "is over" not in slow.stdout
    assert "PASS" in fine.stdout and "FAIL" not in unchecked.stdout
    assert late.passed is False and "is over --max-ttft 0.001" in late.misses[0] and "FAIL" in str(late)


def test_what_an_older_result_lacks_is_a_change_only_if_it_was_set():
    old, added = Result({"threads": 1}, {}), {"threads": 1, "cpu_moe": 4, "tensor_parallel": False}
    assert setup_changes(old, Result(added, {})) == {}
    assert setup_changes(old, Result(added, {}, holds_settings=True)) == {"cpu_moe": (None, 4)}
