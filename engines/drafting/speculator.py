"""What an engine's decode loop asks before each pass and tells after it, and the totals of an answer."""

import bisect
import heapq
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from gputop_llm.core.commands import Sampling
from gputop_llm.core.speculation import CloseCall, PassTimes, Speculation
from gputop_llm.engines.drafting.drafters import ModelSource, NgramSource, SmallModel, Source
from gputop_llm.engines.drafting.lengths import CPU_TOKEN_COST, GPU_TOKEN_COST, Lengths

# Plain passes are what a draft is measured against, so an answer opens with some and never goes long without.
_OPENING_PLAIN_PASSES = 2
_MOST_DRAFTS_IN_A_ROW = 31
# A model that has stopped drafting learns nothing. It tries again after this many passes, then twice as many.
_FIRST_PAUSE = 16
_RETRY_LENGTH = 3
# With a fixed length nothing weighs a match, and two tokens are wrong too often.
_SHORTEST_UNWEIGHED_MATCH = 3
_CLOSE_MARGIN = 0.5
_KEPT_CLOSE_CALLS = 64


def top_margin(logits: Any) -> float:
    """The gap between the two highest values of a numpy row."""
    best = int(logits.argmax())
    second = max(logits[:best].max(initial=-np.inf), logits[best + 1 :].max(initial=-np.inf))
    return float(logits[best] - second)


class Speculator:
    def __init__(self, source: Source, lengths: Lengths, fixed_length: int | None = None) -> None:
        self._source, self._lengths, self._fixed_length = source, lengths, fixed_length
        self._reset([])

    @property
    def choices(self) -> tuple[int, ...]:
        """The lengths that it drafts, except where an answer has less room."""
        return self._lengths.choices

    def _reset(self, prompt: list[int]) -> None:
        self._tokens, self._prompt_length = list(prompt), len(prompt)
        self._passes = self._drafted = self._accepted = 0
        self._plain_times: list[float] = []
        self._verifying_s = self._drafting_s = 0.0
        self._plain_in_a_row = self._drafts_in_a_row = 0
        self._pause = _FIRST_PAUSE
        self._close_calls: list[CloseCall] | None = None

    def start(self, prompt: list[int], sampling: Sampling, reuse_cache: bool) -> None:
        """A draft model reads the prompt here."""
        self._reset(prompt)
        if sampling.temperature == 0 and sampling.repeat_penalty == 1:
            self._close_calls = []
        self._source.start(prompt, reuse_cache)

    def opened_with(self, token: int) -> None:
        """The first token comes from the prefill, and belongs to no pass."""
        self._tokens.append(token)

    def propose(self, tokens_left: int) -> list[int]:
        """The next pass's draft, which may be empty. With it, the pass gives at most `tokens_left`."""
        started = time.perf_counter()
        chances = self._source.chances(self._tokens, min(max(self.choices), tokens_left - 1))
        length = self._length(chances)
        draft = self._source.draft(self._tokens, length) if length else []
        self._drafting_s += time.perf_counter() - started
        return draft

    def _length(self, chances: list[float]) -> int:
        must_be_plain = self._passes < _OPENING_PLAIN_PASSES or self._drafts_in_a_row >= _MOST_DRAFTS_IN_A_ROW
        if must_be_plain or not chances:
            return 0
        if self._fixed_length:
            return len(chances)
        length = self._lengths.best(chances, self._source.step_s)
        if not length and self._source.kind == "model" and self._plain_in_a_row >= self._pause:
            self._pause *= 2
            return min(_RETRY_LENGTH, len(chances))
        return length

    def passed(self, draft: list[int], kept: list[int], seconds: float, logits: Any) -> None:
        """`kept` is what the pass gave, each token from one row of `logits`, in `seconds` with sampling."""
        self._note_close_calls(logits[: len(kept)])
        self._source.learn(kept)
        self._lengths.timed(len(draft), seconds)
        self._tokens += kept
        self._passes += 1
        self._drafted += len(draft)
        self._accepted += len(kept) - 1
        if draft:
            self._verifying_s += seconds
            self._plain_in_a_row, self._drafts_in_a_row = 0, self._drafts_in_a_row + 1
        else:
            bisect.insort(self._plain_times, seconds)
            self._plain_in_a_row, self._drafts_in_a_row = self._plain_in_a_row + 1, 0

    def _note_close_calls(self, rows: Any) -> None:
        if self._close_calls is None:
            return
        for place, row in enumerate(rows, len(self._tokens) - self._prompt_length):
            margin = top_margin(row)
            if margin < _CLOSE_MARGIN:
                self._close_calls.append(CloseCall(place, margin))

    def totals(self) -> Speculation:
        source, times = self._source, None
        if count := len(self._plain_times):
            # There may be only two, and one slow pass must not make the drafts look good.
            plain_s = self._plain_times[(count - 1) // 2]
            times = PassTimes(count, plain_s, self._verifying_s, self._drafting_s)
        return Speculation(
            self._passes,
            self._accepted,
            self._drafted,
            source.kind,
            draft_passes=source.passes if source.kind == "model" else None,
            draft_positions=source.positions,
            times=times,
        )

    def final_totals(self) -> Speculation:
        if self._close_calls is None:
            return self.totals()
        closest = heapq.nsmallest(_KEPT_CLOSE_CALLS, self._close_calls, key=lambda call: call.margin)
        return replace(self.totals(), close_calls=tuple(closest))


def new_speculator(
    model: SmallModel | None, vocabulary: int, fixed_length: int | None, choices: Sequence[int], on_gpu: bool
) -> Speculator:
    """With n-grams if there is no `model`. `choices` are the lengths that suit the engine's kernels."""
    source: Source
    if model:
        source = ModelSource(model, vocabulary)
    else:
        source = NgramSource(_SHORTEST_UNWEIGHED_MATCH) if fixed_length else NgramSource()
    lengths = Lengths(
        [fixed_length] if fixed_length else choices, GPU_TOKEN_COST if on_gpu else CPU_TOKEN_COST
    )
    return Speculator(source, lengths, fixed_length)
