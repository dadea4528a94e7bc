"""The target for `--breakdown`: on a CPU, its parts add up to a plain step."""

import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks.contenders import PROMPT, flags, model_file, run_json
from benchmarks.ratios import Result
from benchmarks.verdict_speed import LONG_CONTEXT, SMALL_MODEL

_TOLERANCE = 0.1
_TOKENS = 48


def _adds_up(name: str, runs: list[Any]) -> Result:
    """By the sum as it was timed, before any scaling."""
    taken = [run["breakdown"] for run in runs]
    ratio = statistics.median(
        one["timed_seconds_per_token"] / one["plain_seconds_per_token"] for one in taken
    )
    own = statistics.median(
        run["breakdown"]["timed_seconds_per_token"] / run["time_per_token"]["median_s"] for run in runs
    )
    measured = f"{ratio:.3f} ({own:.2f} of the run's own median step)"
    return Result(f"{name}: the parts / a plain step", measured, "0.9 to 1.1", abs(ratio - 1) <= _TOLERANCE)


def _finds_the_cache(run: Any) -> Result:
    parts = {part["name"]: part for part in run["breakdown"]["parts"]}
    byte_share = parts["cache"]["bytes_per_token"] / sum(part["bytes_per_token"] for part in parts.values())
    named = "kv_cache" in (cause["kind"] for cause in run["decode"]["causes"])
    measured = f"{byte_share:.0%} of the bytes and {parts['cache']['share']:.0%} of the time"
    return Result(f"the cache at {LONG_CONTEXT:,} tokens", measured, "named as a cause", named)


def breakdown(threads: int, _: int) -> Iterator[Result]:
    def run(quant: str, prompt: str) -> Any:
        return run_json(model_file(SMALL_MODEL, quant), "-p", prompt, *flags(threads, _TOKENS), "--breakdown")

    for quant in ("F16", "Q4_0"):
        yield _adds_up(quant, [run(quant, PROMPT) for _ in range(3)])
    long = run("F16", " the" * LONG_CONTEXT)
    yield _adds_up(f"F16 at {LONG_CONTEXT:,} tokens", [long])
    yield _finds_the_cache(long)
