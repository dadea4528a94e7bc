"""From successive counters to rates."""

from collections import deque
from typing import NamedTuple

from gputop_llm.core.events import Traffic
from gputop_llm.engines.servers.counters import Counters, Slot

# Latencies, and counters that move only when a request ends, are averaged over this long.
SLOW_WINDOW_S = 30.0
# A prompt is counted all at once, however long it took to read.
PROMPT_WINDOW_S = 5.0
_TOTALS = ("decoded", "prompted", "ttft_sum", "ttft_count", "itl_sum", "itl_count")


class _Look(NamedTuple):
    t: float
    counters: Counters


def _gained(old: Slot | None, new: Slot, count: str) -> int:
    """An idle slot still shows its last task, and a new task counts from zero."""
    before = getattr(old, count) or 0 if old and old.task == new.task else 0
    return max(0, (getattr(new, count) or 0) - before)


class Meter:
    def __init__(self) -> None:
        self._looks: deque[_Look] = deque()

    def reset(self) -> None:
        self._looks.clear()

    def restarted(self, now: Counters) -> bool:
        last = self._looks[-1].counters.values if self._looks else {}
        # `prompted` is a difference of two counters, which need not move together.
        return any(
            now.values.get(name, last[name]) < last[name]
            for name in _TOTALS
            if name in last and name != "prompted"
        )

    def _rise(self, since: int, name: str) -> float | None:
        before, after = (self._looks[position].counters.values.get(name) for position in (since, -1))
        return None if before is None or after is None else max(0.0, after - before)

    def _mean(self, name: str) -> float | None:
        total, count = self._rise(0, f"{name}_sum"), self._rise(0, f"{name}_count")
        return total / count if total and count else None

    def read(self, t: float, now: Counters) -> Traffic:
        if self.restarted(now):
            self.reset()
        looks, values = self._looks, now.values
        looks.append(_Look(t, now))
        while len(looks) > 2 and t - looks[0].t > SLOW_WINDOW_S:
            looks.popleft()
        running = _running(now)
        decode = prefill = batch = None
        if len(looks) > 1:
            last, since = looks[-2].counters, 0 if now.lumpy else -2
            seconds = t - looks[since].t
            decoded = self._rise(since, "decoded")
            start = next(
                (n for n, look in enumerate(looks) if t - look.t <= PROMPT_WINDOW_S and n < len(looks) - 1),
                -2,
            )
            prefill = _per_second(self._rise(start, "prompted"), t - looks[start].t)
            before = _running(last)
            if now.slots is not None and last.slots is not None:
                pairs = [(last.slots.get(number), slot) for number, slot in now.slots.items()]
                decoded = sum(_gained(old, new, "decoded") for old, new in pairs)
                if any(new.prompted is not None for _, new in pairs):
                    prefill = sum(_gained(old, new, "prompted") for old, new in pairs) / seconds
                # A slot that changed its task in between may have idled, or finished tokens that were not
                # seen.
                steady = any(
                    old and old.busy and old.decoded and new.busy and old.task == new.task
                    for old, new in pairs
                )
                before = before if steady else None
            elif now.slots is not None:
                decoded = None
            decode = _per_second(decoded, seconds)
            batch = (before + running) / 2 if before and running else None
        return Traffic(
            t,
            decode,
            prefill,
            running,
            _whole(values.get("waiting")),
            values.get("kv"),
            self._mean("ttft"),
            self._mean("itl"),
            batch,
            _context(now, running),
            now.lumpy and decode is not None,
            now.missing,
        )


def _per_second(count: float | None, seconds: float) -> float | None:
    return None if count is None else count / seconds


def _whole(value: float | None) -> int | None:
    return None if value is None else min(round(value), 2**24)


def _running(counters: Counters) -> int | None:
    if counters.slots is not None:
        return sum(slot.busy for slot in counters.slots.values())
    return _whole(counters.values.get("running"))


def _context(counters: Counters, running: int | None) -> float | None:
    tokens = counters.values.get("kv_tokens") or sum(
        s.context or 0 for s in (counters.slots or {}).values() if s.busy
    )
    return tokens / running if tokens and running else None
