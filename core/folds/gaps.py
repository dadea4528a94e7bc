"""The time between tokens: its spread, and where in the run the slow ones fell."""

import math
from bisect import bisect_right

from msgspec import Struct

from gputop_llm.core.units import counted, duration

# A stall is both much slower than usual and long enough to see.
STALL_FACTOR = 3
STALL_EXTRA_S = 0.02
TIMELINE_SLOTS = 256


class Spread(Struct, frozen=True):
    median_s: float
    p99_s: float
    worst_s: float
    stalls: int
    timeline: tuple[tuple[float, float], ...]
    """Seconds since the request, and the longest gap around then."""

    @property
    def stall_s(self) -> float:
        return _stall_threshold(self.median_s)

    @property
    def summary(self) -> str:
        return (
            f"median {duration(self.median_s)}, p99 {duration(self.p99_s)}, {counted(self.stalls, 'stall')}"
        )


def _stall_threshold(median: float) -> float:
    return max(STALL_FACTOR * median, median + STALL_EXTRA_S)


class Gaps:
    """Holds one float per token of one run, so the context length bounds it."""

    def __init__(self) -> None:
        self._gaps: list[float] = []
        self._timeline: list[tuple[float, float]] = []
        self._per_slot = 1

    def add(self, elapsed: float, gap: float) -> None:
        if len(self._gaps) % self._per_slot:
            self._timeline[-1] = _longer(self._timeline[-1], (elapsed, gap))
        else:
            if len(self._timeline) == TIMELINE_SLOTS:
                self._timeline = list(map(_longer, self._timeline[::2], self._timeline[1::2]))
                self._per_slot *= 2
            self._timeline.append((elapsed, gap))
        self._gaps.append(gap)

    def spread(self) -> Spread | None:
        # Sorted only when asked, and then nearly in order already: a replay stays linear in its length.
        self._gaps.sort()
        gaps, count = self._gaps, len(self._gaps)
        if not gaps:
            return None
        median = (gaps[count // 2] + gaps[(count - 1) // 2]) / 2
        stalls = count - bisect_right(gaps, _stall_threshold(median))
        return Spread(median, gaps[math.ceil(0.99 * count) - 1], gaps[-1], stalls, tuple(self._timeline))


def _longer(first: tuple[float, float], second: tuple[float, float]) -> tuple[float, float]:
    return first if first[1] >= second[1] else second
