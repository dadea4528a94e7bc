"""Timing a kernel to find a roof."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

from gputop_llm.core.model import Rates


class Timing(NamedTuple):
    """The rates of the fastest and of the median repeat."""

    best: float
    usual: float


class TimedRates(Rates, frozen=True):
    """Roofs, with the median repeats beside them."""

    usual: Rates = Rates()

    @classmethod
    def of(cls, bandwidth: Timing, compute: Timing) -> "TimedRates":
        return cls(bandwidth.best, compute.best, Rates(bandwidth.usual, compute.usual))


def time_rate(amount: float, work: Callable[[], object], seconds: float = 0.6) -> Timing:
    """`amount` per second over repeated runs; `work` must wait for its device."""
    work()
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < deadline:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return Timing(amount / min(times), amount / statistics.median(times))


def best_rate(amount: float, work: Callable[[], object], seconds: float = 0.6) -> float:
    return time_rate(amount, work, seconds).best
