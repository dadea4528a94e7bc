"""From successive counters to rates."""

from collections import deque
from typing import NamedTuple

from gputop_llm.core.events import Traffic
from gputop_llm.core.server_settings import ENOUGH_DRAFTS
from gputop_llm.engines.servers.counters import Counters, Slot

# Latencies, and counters that move only when a request ends, are averaged over this long.
SLOW_WINDOW_S = 30.0
# A prompt is counted all at once, however long it took to read.
PROMPT_WINDOW_S = 5.0
# With more of the prompts than this served from the cache, streams may well share its blocks.
_SHARED_PROMPTS = 0.1
_TOTALS = ("decoded", "ttft_sum", "ttft_count", "itl_sum", "itl_count", "passes")
_OLDEST, _PREVIOUS = 0, -2


class _Look(NamedTuple):
    t: float
    counters: Counters


class _Rates(NamedTuple):
    decode: float | None = None
    prefill: float | None = None
    batch: float | None = None


def _gained(old: Slot | None, new: Slot, count: str) -> int:
    """An idle slot still shows its last task, and a new task counts from zero."""
    before = getattr(old, count) or 0 if old and old.task == new.task else 0
    return max(0, (getattr(new, count) or 0) - before)


def _kept_decoding(old: Slot | None, new: Slot) -> bool:
    """A slot that changed its task in between may have idled, or finished tokens that were not seen."""
    return bool(old and old.busy and old.decoded and new.busy and old.task == new.task)


class Meter:
    def __init__(self) -> None:
        self._looks: deque[_Look] = deque()

    def reset(self) -> None:
        self._looks.clear()

    def restarted(self, now: Counters) -> bool:
        last = self._looks[-1].counters.values if self._looks else {}
        return any(now.values.get(name, last[name]) < last[name] for name in _TOTALS if name in last)

    def read(self, t: float, now: Counters, is_hybrid: bool = False) -> Traffic:
        """`is_hybrid`: the model's layers are known not to cache alike."""
        if self.restarted(now):
            self.reset()
        looks = self._looks
        looks.append(_Look(t, now))
        while len(looks) > 2 and t - looks[0].t > SLOW_WINDOW_S:
            looks.popleft()
        rates = self._rates() if len(looks) > 1 else _Rates()
        context, context_estimated = self._context(is_hybrid)
        kept, drafted = self._per_pass(rates) if now.speculating and rates.decode else (None, None)
        return Traffic(
            t,
            decode_tok_s=rates.decode,
            prefill_tok_s=rates.prefill,
            running=_running(now),
            waiting=_whole(now.values.get("waiting")),
            kv_fraction=now.values.get("kv"),
            ttft_s=self._mean("ttft"),
            itl_s=self._itl_s(),
            batch=rates.batch,
            context=context,
            estimated=now.lumpy and rates.decode is not None,
            missing=now.missing,
            context_estimated=context_estimated,
            speculating=now.speculating,
            tokens_per_pass=kept,
            drafted_per_pass=drafted,
            copies=now.copies,
            shared_layers=now.shared_layers,
            queue_is_steady=self._queue_is_steady(),
            preempted=_whole(self._rise(_OLDEST, "preempted")) if len(looks) > 1 else None,
            prompted=self._rise(_OLDEST, "prompted") if len(looks) > 1 else None,
            acceptance=self._acceptance(),
            longest_context=_longest_context(now),
        )

    def _queue_is_steady(self) -> bool:
        if len(self._looks) < 2:
            return False
        last, now = self._looks[_PREVIOUS].counters, self._now
        return bool(last.values.get("waiting") and now.values.get("waiting")) and _running(last) == _running(
            now
        )

    def _acceptance(self) -> float | None:
        drafted, accepted = self._rise(_OLDEST, "drafted"), self._rise(_OLDEST, "accepted")
        return accepted / drafted if accepted is not None and drafted and drafted >= ENOUGH_DRAFTS else None

    @property
    def _now(self) -> Counters:
        return self._looks[-1].counters

    def _rise(self, since: int, name: str) -> float | None:
        before, after = (self._looks[position].counters.values.get(name) for position in (since, -1))
        return None if before is None or after is None else max(0.0, after - before)

    def _rate(self, since: int, name: str) -> float | None:
        rise = self._rise(since, name)
        return None if rise is None else rise / (self._looks[-1].t - self._looks[since].t)

    def _mean(self, name: str) -> float | None:
        return _ratio(self._rise(_OLDEST, f"{name}_sum"), self._rise(_OLDEST, f"{name}_count"))

    def _rates(self) -> _Rates:
        (then, last), (t, now) = self._looks[_PREVIOUS], self._looks[-1]
        recent = (n for n, look in enumerate(self._looks) if t - look.t <= PROMPT_WINDOW_S)
        prefill = self._rate(min(next(recent), len(self._looks) - 2), "prompted")
        before, running = _running(last), _running(now)
        batch = (before + running) / 2 if before and running else None
        if now.slots is None:
            return _Rates(self._rate(_OLDEST if now.lumpy else _PREVIOUS, "decoded"), prefill, batch)
        if last.slots is None:
            return _Rates(None, prefill, batch)
        pairs = [(last.slots.get(number), slot) for number, slot in now.slots.items()]
        if any(new.prompted is not None for _, new in pairs):
            prefill = sum(_gained(old, new, "prompted") for old, new in pairs) / (t - then)
        decode = sum(_gained(old, new, "decoded") for old, new in pairs) / (t - then)
        return _Rates(decode, prefill, batch if any(_kept_decoding(*pair) for pair in pairs) else None)

    def _stream_passes(self, since: int) -> float | None:
        """Passes times the streams in them."""
        decoded, accepted = self._rise(since, "decoded"), self._rise(since, "accepted")
        if decoded is not None and accepted is not None:
            return max(0.0, decoded - accepted)
        return self._rise(since, "verified")

    def _per_pass(self, rates: _Rates) -> tuple[float | None, float | None]:
        """The tokens that a stream keeps in a pass, and those that are drafted for it."""
        values = self._now.values
        if self._now.slots is not None:
            # The slots count tokens as they come, and the metrics count them only when a request ends.
            kept = _ratio(_ratio(rates.decode, rates.batch), self._rate(_PREVIOUS, "passes"))
            return kept and max(1.0, kept), None
        passes = self._stream_passes(_PREVIOUS)
        kept = _ratio(self._rise(_PREVIOUS, "decoded"), passes) or values.get("tokens_per_pass") or None
        drafted = _ratio(self._rise(_PREVIOUS, "drafted"), passes)
        if drafted is None and values.get("positions", 0) >= 1:
            drafted = values["positions"] - 1
        return kept and max(1.0, kept), drafted

    def _itl_s(self) -> float | None:
        if self._now.speculating and self._now.itl_is_per_pass:
            kept = _ratio(self._rise(_OLDEST, "decoded"), self._stream_passes(_OLDEST))
            return _ratio(self._mean("itl"), kept)
        return self._mean("itl")

    def _context(self, is_hybrid: bool) -> tuple[float | None, bool]:
        """The tokens that a stream attends to, and whether that is estimated from recent requests."""
        now = self._now
        running = _running(now)
        if not running:
            return None, False
        if now.slots is not None:
            return _ratio(sum(slot.context or 0 for slot in now.slots.values() if slot.busy), running), False
        held = now.values.get("kv_tokens") or (None if is_hybrid else now.values.get("block_tokens"))
        stored = _ratio(held, running)
        if stored and not self._shares_prefixes():
            return stored, False
        prompt = self._begun_prompt_length() or self._ended_length("prompt")
        answer = self._ended_length("answer")
        if prompt is None or answer is None:
            return None, False
        # A shared prefix is stored once, so what is stored is the least that a stream attends to.
        return max(prompt + answer / 2, stored or 0), True

    def _shares_prefixes(self) -> bool:
        cached, fresh = self._rise(_OLDEST, "cached") or 0, self._rise(_OLDEST, "prompted") or 0
        if not cached + fresh:
            cached, fresh = self._now.values.get("cached", 0), self._now.values.get("prompted", 0)
        return cached > _SHARED_PROMPTS * (cached + fresh)

    def _begun_prompt_length(self) -> float | None:
        """vLLM counts a prompt with its first token, so this mean takes in the requests in flight."""
        if "block_tokens" not in self._now.values:
            return None
        tokens = sum(self._rise(_OLDEST, name) or 0 for name in ("prompted", "cached"))
        return _ratio(tokens, self._rise(_OLDEST, "ttft_count"))

    def _ended_length(self, name: str) -> float | None:
        """The recent mean, or else that since the server started."""
        values = self._now.values
        return self._mean(name) or _ratio(values.get(f"{name}_sum"), values.get(f"{name}_count"))


def _ratio(amount: float | None, count: float | None) -> float | None:
    return min(amount / count, 1e18) if amount and count else None


def _whole(value: float | None) -> int | None:
    return None if value is None else min(round(value), 2**24)


def _longest_context(counters: Counters) -> int | None:
    slots = (counters.slots or {}).values()
    return max((slot.context for slot in slots if slot.busy and slot.context), default=None)


def _running(counters: Counters) -> int | None:
    if counters.slots is not None:
        return sum(slot.busy for slot in counters.slots.values())
    return _whole(counters.values.get("running"))
