"""One streamed reply, chunk by chunk, in any of the servers' dialects."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import Struct

from gputop_llm.core.errors import Problem
from gputop_llm.core.events import Counted
from gputop_llm.core.trial import Stream
from gputop_llm.sensors.http import objects, part

# Chunks closer than this were not generated one by one.
_BURST_GAP_S = 150e-6
_BURST_SHARE = 0.9
_MOST_COUNT = 2**24


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    tool_calls: Any = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Any = None
    timings: Any = None
    metrics: Any = None
    error: Any = None


class _OllamaChunk(Struct, gc=False):
    message: _Delta | None = None
    response: str | None = None
    thinking: str | None = None
    done: bool = False
    done_reason: str | None = None
    error: Any = None


_decode, _decode_ollama = msgspec.json.Decoder(_Chunk).decode, msgspec.json.Decoder(_OllamaChunk).decode

Output = Callable[[float, str, int, bool], None]
"""Gets a chunk's time, its text, its tokens, and whether it is reasoning."""


def _count(value: object) -> int | None:
    return value if type(value) is int and 0 <= value <= _MOST_COUNT else None


def _positive(value: object, scale: float = 1) -> float | None:
    """TabbyAPI writes "Indeterminate" for a rate."""
    return value * scale if isinstance(value, int | float) and 0 < value < 1e15 else None


class Reply:
    def __init__(self, quoted: Callable[[object], str], output: Output | None = None) -> None:
        self._quoted, self._output = quoted, output
        self.stamps: dict[str, float] = {}
        self.arrivals: list[float] = []
        self.finish: str | None = None
        self.prompt_tokens: int | None = None
        self.cached: int | None = None
        self.counts_live = False
        """The server counts the tokens of every chunk."""
        self._total: int | None = None
        self._arrived = self._first_count = 0
        self._prefill_s: float | None = None
        self._prefill_tok_s: float | None = None
        self._decode_tok_s: float | None = None
        self._ttft_s: float | None = None

    def feed(self, data: str | bytes, t: float) -> None:
        chunk = self._parsed(_decode, data)
        total = self._read_counts(chunk) if chunk.usage or chunk.timings else None
        for choice in chunk.choices or ():
            self._said(choice.delta or choice.message, choice.text, None, t, total)
            self.finish = choice.finish_reason or self.finish
            break

    def feed_ollama(self, line: bytes, t: float) -> None:
        chunk = self._parsed(_decode_ollama, line)
        self._said(chunk.message, chunk.response, chunk.thinking, t, None)
        if chunk.done:
            last = msgspec.json.decode(line)
            # Zeros are left out, and times are in nanoseconds.
            self.finish, self._total = chunk.done_reason or "stop", _count(last.get("eval_count"))
            self.prompt_tokens = _count(last.get("prompt_eval_count"))
            self._prefill_s = _positive(last.get("prompt_eval_duration"), 1e-9)
            self._timed_decode(_positive(last.get("eval_duration"), 1e-9))

    def _timed_decode(self, seconds: float | None) -> None:
        """These clocks start at the first token, so n tokens are n - 1 steps, though some builds divide n."""
        self._decode_tok_s = (
            (self._total - 1) / seconds if seconds and self._total and self._total > 1 else None
        )

    def _parsed(self, decode: Callable[[Any], Any], data: str | bytes) -> Any:
        try:
            chunk = decode(data)
        except (ValueError, RecursionError):
            raise Problem(
                "The server sent something that is not a completion chunk. Check the address."
            ) from None
        if chunk.error:
            said = self._quoted(chunk.error)
            raise Problem(f"The server failed the request: {said}. See its log.", said)
        return chunk

    def _said(
        self, delta: _Delta | None, text: str | None, thought: str | None, t: float, total: int | None
    ) -> None:
        called = False
        if delta:
            text, thought = delta.content, delta.reasoning_content or delta.reasoning or delta.thinking
            if called := bool(delta.tool_calls):
                calls = (
                    part(call, "function", key)
                    for call in objects(delta.tool_calls)
                    for key in ("name", "arguments")
                )
                text = (text or "") + "".join(str(piece) for piece in calls if piece)
        if not (text or thought or called):
            return  # A role, a progress report or a summary: not a token.
        # A total on the very last chunk alone is no running count.
        self.counts_live = total is not None and (self.counts_live or not self.arrivals)
        count = max(0, total - self._arrived) if total is not None and self.counts_live else 1
        self._arrived += count
        self._first_count = self._first_count or count
        self.arrivals.append(t)
        if self._output:
            if thought:
                self._output(t, thought, count, True)
            if text or not thought:
                self._output(t, text or "", 0 if thought else count, False)

    def _read_counts(self, chunk: _Chunk) -> int | None:
        usage, timings = chunk.usage, chunk.timings
        if isinstance(usage, dict):
            self._total = _count(usage.get("completion_tokens")) or self._total
            self.prompt_tokens = _count(usage.get("prompt_tokens")) or self.prompt_tokens
            if (cached := _count(part(usage, "prompt_tokens_details", "cached_tokens"))) is not None:
                self.cached = cached
            self._prefill_s = _positive(usage.get("prompt_time"))
            self._prefill_tok_s = _positive(usage.get("prompt_tokens_per_sec"))
            self._decode_tok_s = _positive(usage.get("completion_tokens_per_sec"))
            if gap := _positive(part(chunk.metrics, "mean_itl_ms"), 1e-3):
                self._decode_tok_s = 1 / gap
            self._ttft_s = _positive(part(chunk.metrics, "time_to_first_token_ms"), 1e-3)
        if isinstance(timings, dict):
            self._total = _count(timings.get("predicted_n")) or self._total
            fresh, cached = _count(timings.get("prompt_n")), _count(timings.get("cache_n"))
            if fresh is not None and cached is not None:
                self.prompt_tokens, self.cached = _count(fresh + cached), cached
            self._prefill_s = _positive(timings.get("prompt_ms"), 1e-3)
            self._prefill_tok_s = _positive(timings.get("prompt_per_second"))
            self._timed_decode(_positive(timings.get("predicted_ms"), 1e-3))
        return self._total

    @property
    def generated(self) -> int:
        return self._total or self._arrived

    @property
    def timed_tokens(self) -> int:
        """Those up to the last arrival. A stop token is counted by the server, but brings no chunk."""
        unseen_stop = self.finish == "stop" and self.generated == self._arrived + 1
        return self._arrived if self.counts_live or unseen_stop else self.generated

    @property
    def buffered(self) -> bool:
        gaps = [after - before for before, after in pairwise(self.arrivals)]
        if not gaps:
            return self.timed_tokens > 4
        return sum(gap < _BURST_GAP_S for gap in gaps) >= _BURST_SHARE * len(gaps)

    def counted(self, t: float, cold: bool, caches: bool) -> Counted:
        """`cold`: nothing can have been cached. `caches`: something may well have been."""
        cached = 0 if self.cached is None and cold else self.cached
        own = (self._prefill_s, self._prefill_tok_s, self._decode_tok_s, self._ttft_s)
        counts = (self.prompt_tokens, cached, self._total, self.timed_tokens)
        return Counted(t, *counts, caches and cached is None, self.buffered, *own)

    def stream(self, depth: int, error: str | None = None) -> Stream:
        """For a bench, whose prompts are new: only their depth can have been cached."""
        cached = 0 if self.cached is None and not depth else self.cached
        known = cached is not None and self.prompt_tokens is not None
        # The tokens with no arrival of their own are reckoned to the first, which keeps them out of the rate.
        untimed = self._first_count + max(0, self.generated - self.timed_tokens)
        return Stream(
            self.stamps["sent"],
            max(0, (self.prompt_tokens or 0) - (cached or 0)) if known else None,
            cached or 0,
            self.generated,
            tuple(self.arrivals),
            min(untimed, self.generated),
            self._total is None,
            self.buffered,
            self._decode_tok_s,
            error,
        )
