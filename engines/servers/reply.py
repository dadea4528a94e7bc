"""One streamed reply, chunk by chunk, in any of the servers' dialects."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import msgspec
from msgspec import Struct

from gputop_llm.core.errors import Problem
from gputop_llm.core.events import Counted
from gputop_llm.core.speculation import Drafter, Speculation
from gputop_llm.core.trial import Stream
from gputop_llm.engines.servers.account import Account
from gputop_llm.sensors.http import objects, part

# Chunks closer than this were not generated one by one.
_BURST_GAP_S = 150e-6
_BURST_SHARE = 0.9
# No pass is this short, so a speculating server's chunks that are closer came from the same one.
_SAME_PASS_S = 500e-6
# Held-back parts of characters alone do not put this many tokens in the average chunk.
_LONG_CHUNK_TOKENS = 1.25
# How llama-swap's report of loading a model begins.
_LOADING_OPENINGS = ("━━━", "llama-swap loading")


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking: str | None = None
    tool_calls: Any = None


class _Choice(Struct, gc=False):
    index: Any = None
    delta: _Delta | None = None
    message: _Delta | None = None
    text: str | None = None
    finish_reason: str | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Any = None
    timings: Any = None
    metrics: Any = None
    sglext: Any = None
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


def _called(delta: _Delta) -> str:
    calls = objects(delta.tool_calls)
    pieces = (part(call, "function", key) for call in calls for key in ("name", "arguments"))
    return "".join(str(piece) for piece in pieces if piece)


class Reply:
    def __init__(
        self, quoted: Callable[[object], str], output: Output | None = None, drafter: Drafter | None = None
    ) -> None:
        """Give `drafter` for a server that is known to speculate."""
        self._quoted, self._output, self._drafter = quoted, output, drafter
        self.stamps: dict[str, float] = {}
        self.arrivals: list[float] = []
        self.finish: str | None = None
        self.counts_live = False
        """The server counts the tokens of every chunk."""
        self.same_pass = False
        """The latest chunk came from the same pass as the one before it."""
        self._said = Account()
        self._arrived = self._first_count = self._passes = 0
        self._characters = self._first_characters = 0
        self._last_clock: float | None = None
        self._reasoned = self._after_load = False

    @property
    def prompt_tokens(self) -> int | None:
        return self._said.prompt_tokens

    @property
    def cached(self) -> int | None:
        return self._said.cached

    def feed(self, data: str | bytes, t: float) -> None:
        chunk, said = self._parsed(_decode, data), self._said
        if isinstance(chunk.usage, dict):
            said.read_usage(chunk.usage)
        if isinstance(chunk.timings, dict):
            said.read_timings(chunk.timings)
        if isinstance(chunk.metrics, dict):
            said.read_metrics(chunk.metrics)
        if chunk.sglext and (drafts := part(chunk.sglext, "spec_tokens_details")):
            said.read_sglang_drafts(drafts)
        if chunk.choices and not self._reports_loading(chunk.choices[0]):
            choice, total = chunk.choices[0], said.generated if chunk.usage or chunk.timings else None
            self._arrive(choice.delta or choice.message, choice.text, None, t, total)
            self.finish = choice.finish_reason or self.finish

    def feed_ollama(self, line: bytes, t: float) -> None:
        chunk = self._parsed(_decode_ollama, line)
        self._arrive(chunk.message, chunk.response, chunk.thinking, t, None)
        if chunk.done:
            self.finish = chunk.done_reason or "stop"
            self._said.read_ollama(msgspec.json.decode(line))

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

    def _reports_loading(self, choice: _Choice) -> bool:
        """llama-swap sends its progress as reasoning. Unlike a model's chunks, these have no index."""
        if self.arrivals or choice.index is not None or not (choice.delta and choice.delta.reasoning_content):
            return False
        self._after_load = self._after_load or choice.delta.reasoning_content.startswith(_LOADING_OPENINGS)
        return self._after_load

    def _arrive(
        self, delta: _Delta | None, text: str | None, thought: str | None, t: float, total: int | None
    ) -> None:
        if delta:
            text, thought = delta.content, delta.reasoning_content or delta.reasoning or delta.thinking
            if delta.tool_calls:
                text = (text or "") + _called(delta)
        if not (text or thought or (delta and delta.tool_calls)):
            return  # A role, a progress report or a summary: not a token.
        # A total on the very last chunk alone is no running count.
        self.counts_live = total is not None and (self.counts_live or not self.arrivals)
        count = max(0, total - self._arrived) if total is not None and self.counts_live else 1
        self._note_pass(t)
        self._arrived += count
        self._first_count = self._first_count or count
        self._characters += len(text or "") + len(thought or "")
        self._first_characters = self._first_characters or self._characters
        self._reasoned = self._reasoned or bool(thought)
        self.arrivals.append(t)
        if self._output:
            if thought:
                self._output(t, thought, count, True)
            if text or not thought:
                self._output(t, text or "", 0 if thought else count, False)

    def _note_pass(self, t: float) -> None:
        """llama-server sends a chunk per token, and stamps those of one pass alike."""
        clock = self._said.decode_s
        if self.arrivals:
            if self.counts_live:
                self.same_pass = bool(self._said.drafted) and clock is not None and clock == self._last_clock
            else:
                self.same_pass = self._drafter is not None and t - self.arrivals[-1] < _SAME_PASS_S
            self._passes += not self.same_pass
        self._last_clock = clock

    @property
    def generated(self) -> int:
        return self._said.generated or self._arrived

    @property
    def _hidden(self) -> int:
        """Reasoning that was counted and never streamed."""
        if self._reasoned or self.counts_live:
            return 0
        return min(self._said.reasoning or 0, max(0, self.generated - self._arrived))

    @property
    def timed_tokens(self) -> int:
        """Those from the first arrival to the last. A stop token is counted, but brings no chunk."""
        sent = self.generated - self._hidden
        unseen_stop = self.finish == "stop" and sent == self._arrived + 1
        return self._arrived if self.counts_live or unseen_stop else sent

    @property
    def _estimated_first(self) -> int | None:
        """The first chunk's tokens, by its share of the text, if chunks held several and were not counted."""
        chunks, tokens = len(self.arrivals), self.timed_tokens
        if self.counts_live or not self._characters or tokens < _LONG_CHUNK_TOKENS * chunks:
            return None
        return min(max(1, round(tokens * self._first_characters / self._characters)), tokens - chunks + 1)

    @property
    def speculation(self) -> Speculation | None:
        said, drafter = self._said, self._drafter or "unknown"
        if said.accepted is None and said.verified is None:
            if self._drafter is None or said.tells_drafts:
                return None
            steps = self.timed_tokens - (self._estimated_first or self._first_count)
            if not 0 < self._passes <= steps:
                return None
            return Speculation(self._passes, steps - self._passes, None, drafter, estimated=True)
        steps = self.generated - 1
        # A server's count of accepted tokens includes those that the end of the answer cut off.
        stamped = self._passes if self.counts_live and said.tells_drafts else 0
        by_tokens = 0 if said.accepted is None else steps - said.accepted
        passes = max(by_tokens, said.verified or 0, stamped, 1)
        return Speculation(passes, max(0, steps - passes), said.drafted, drafter) if steps > 0 else None

    @property
    def buffered(self) -> bool:
        gaps = [after - before for before, after in pairwise(self.arrivals)]
        if not gaps:
            return self.timed_tokens > 4
        speculation = self.speculation
        expected = min(len(gaps), speculation.passes) if speculation else len(gaps)
        return expected - sum(gap >= _BURST_GAP_S for gap in gaps) >= _BURST_SHARE * expected

    def counted(self, t: float, cold: bool, caches: bool) -> Counted:
        """`cold`: nothing can have been cached. `caches`: something may well have been."""
        said = self._said
        cached = 0 if said.cached is None and cold else said.cached
        return Counted(
            t,
            prompt_tokens=said.prompt_tokens,
            cached=cached,
            generated=said.generated,
            timed=self.timed_tokens,
            maybe_cached=caches and cached is None,
            buffered=self.buffered,
            prefill_s=said.prefill_s,
            prefill_tok_s=said.prefill_tok_s,
            decode_tok_s=said.decode_tok_s,
            ttft_s=said.ttft_s,
            first=self._estimated_first,
            hidden=self._hidden,
            after_load=self._after_load,
        )

    def stream(self, depth: int, error: str | None = None) -> Stream:
        """For a bench, whose prompts are new: only their depth can have been cached."""
        cached = 0 if self.cached is None and not depth else self.cached
        # The wait for the first chunk is a prefill's time only if nothing else happened in it.
        known = cached is not None and self.prompt_tokens is not None
        known = known and not self._hidden and not self._after_load
        # The tokens with no arrival of their own are reckoned to the first, which keeps them out of the rate.
        untimed = (self._estimated_first or self._first_count) + max(0, self.generated - self.timed_tokens)
        speculation, arrivals = self.speculation, self.arrivals
        if speculation:
            starts = (after for before, after in pairwise(arrivals) if after - before >= _SAME_PASS_S)
            arrivals = [*arrivals[:1], *starts]
        return Stream(
            self.stamps["sent"],
            max(0, (self.prompt_tokens or 0) - (cached or 0)) if known else None,
            cached or 0,
            self.generated,
            tuple(arrivals),
            min(untimed, self.generated),
            self._said.generated is None,
            self.buffered,
            self._said.decode_tok_s,
            error,
            speculation,
        )
