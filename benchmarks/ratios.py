"""A target's outcome, and ratios that a drifting machine cannot fake.

A shared machine's speed drifts by far more than the margins, so each contender runs many short turns between
two turns of the baseline, and the median ratio counts.
"""

import random
import statistics
from collections.abc import Callable
from typing import NamedTuple


class Result(NamedTuple):
    name: str
    measured: str
    target: str
    met: bool


def median_ratio(name: str, ratios: list[float], low: float, high: float | None = None) -> Result:
    median, draw = statistics.median(ratios), random.Random(0)
    medians = sorted(statistics.median(draw.choices(ratios, k=len(ratios))) for _ in range(1000))
    measured = f"{median:.3f} (90% interval {medians[50]:.3f} to {medians[949]:.3f})"
    return Result(
        name, measured, f"{low} to {high}" if high else f"at least {low}", low <= median <= (high or median)
    )


def against(baseline: Callable[[], float], contender: Callable[[], float], turns: int) -> list[float]:
    ratios, before = [], baseline()
    for _ in range(turns):
        rate, after = contender(), baseline()
        ratios.append(rate / statistics.mean((before, after)))
        before = after
    return ratios


def at_most(name: str, value: float, limit: float, unit: str = "", detail: str = "") -> Result:
    return Result(
        name,
        f"{value:.3g}{unit}" + (f" ({detail})" if detail else ""),
        f"at most {limit:g}{unit}",
        value <= limit,
    )
