"""Timing a kernel to find a roof."""

import time
from collections.abc import Callable


def best_rate(amount: float, work: Callable[[], object], seconds: float = 0.6) -> float:
    """`amount` per second at the fastest of repeated runs; `work` must wait for its device."""
    work()
    fastest, runs, deadline = float("inf"), 0, time.perf_counter() + seconds
    while runs < 3 or time.perf_counter() < deadline:
        started = time.perf_counter()
        work()
        fastest, runs = min(fastest, time.perf_counter() - started), runs + 1
    return amount / fastest
