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
    longest_usual_s: float = 0
    """Where tokens come several at once: the longest gap that is no stall."""

    @property
    def stall_s(self) -> float:
        return max(_stall_threshold(self.median_s), self.longest_usual_s)

    @property
    def summary(self) -> str:
        return (
            f"median {duration(self.median_s)}, p99 {duration(self.p99_s)}, {counted(self.stalls, 'stall')}"
        )


def _stall_threshold(usual: float) -> float:
    return max(STALL_FACTOR * usual, usual + STALL_EXTRA_S)


class Gaps:
    """Holds one gap per pass of one run, so the context length bounds it.

    A pass that gives several tokens shares its wait among them. It is a stall only if both the wait and
    the share are long: a long draft makes the first so, and a pass with no draft the second.
    """

    def __init__(self) -> None:
        self._gaps: list[float] = []
        self._timeline: list[tuple[float, float]] = []
        self._per_slot = 1
        self._passes: list[tuple[float, float]] = []
        """Each pass's wait and gap, once one has given several tokens."""
        self._latest = (0.0, 0.0, 0)
        self._slot_before: tuple[float, float] | None = None

    def add(self, elapsed: float, gap: float, tokens: int = 1) -> None:
        """`gap` is the whole wait for `tokens` tokens."""
        wait, gap = gap, gap / tokens
        self._latest = (elapsed, wait, tokens)
        if tokens > 1 or self._passes:
            self._passes = self._passes or [(each, each) for each in self._gaps]
            self._passes.append((wait, gap))
        self._slot_before = self._timeline[-1] if len(self._gaps) % self._per_slot else None
        if self._slot_before:
            self._timeline[-1] = _longer(self._slot_before, (elapsed, gap))
        else:
            if len(self._timeline) == TIMELINE_SLOTS:
                self._timeline = list(map(_longer, self._timeline[::2], self._timeline[1::2]))
                self._per_slot *= 2
            self._timeline.append((elapsed, gap))
        self._gaps.append(gap)

    def extend(self, gap: float, tokens: int) -> None:
        """Add to the latest pass `tokens` more, which came `gap` after its others."""
        elapsed, wait, earlier = self._latest
        if not earlier:
            return
        if self._passes:
            self._passes.pop()
        # It is still last, unless a look at the spread has sorted them since.
        self._gaps.pop(-1 if self._gaps[-1] == wait / earlier else self._gaps.index(wait / earlier))
        if self._slot_before:
            self._timeline[-1] = self._slot_before
        else:
            self._timeline.pop()
        self.add(elapsed, wait + gap, earlier + tokens)

    def spread(self) -> Spread | None:
        # Sorted only when asked, and then nearly in order already: a replay stays linear in its length.
        self._gaps.sort()
        gaps, count = self._gaps, len(self._gaps)
        if not gaps:
            return None
        middle = (gaps[count // 2] + gaps[(count - 1) // 2]) / 2
        long_gap = _stall_threshold(middle)
        stalls, longest_usual = count - bisect_right(gaps, long_gap), 0.0
        if self._passes and stalls:
            from statistics import median  # A monitor starts sooner without it.

            long_wait = _stall_threshold(median(wait for wait, _ in self._passes))
            usual = [gap for wait, gap in self._passes if gap <= long_gap or wait <= long_wait]
            stalls, longest_usual = count - len(usual), max(usual, default=0)
        p99 = gaps[math.ceil(0.99 * count) - 1]
        return Spread(middle, p99, gaps[-1], stalls, tuple(self._timeline), longest_usual)


def _longer(first: tuple[float, float], second: tuple[float, float]) -> tuple[float, float]:
    return first if first[1] >= second[1] else second
