"""Speculative decoding: a pass reads the weights once, computes 1 + drafted tokens and keeps 1 + accepted."""

from collections.abc import Sequence
from typing import Annotated, Literal

from msgspec import Meta, Struct

from gputop_llm.core.sweep import Count

Drafter = Literal["ngram", "model", "unknown"]
"""Where drafts come from. N-grams cost next to nothing; `model` includes a model's own draft heads."""
NGRAM = "ngram"
"""The value of `--draft` that names no model."""
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Spans = tuple[tuple[int, int], ...]
"""Ranges of characters in an answer."""


class PassTimes(Struct, frozen=True):
    """What a local engine measured during one answer."""

    plain_passes: Count
    plain_s: Annotated[float, Meta(ge=1e-9, le=1e9)]
    """The lower median of the passes that had no draft."""
    verifying_s: Seconds
    """All the other passes together."""
    drafting_s: Seconds
    """Making every draft."""


class CloseCall(Struct, frozen=True):
    """A greedy choice that other rounding could have turned."""

    token: Count
    """Its place in the answer, from 0."""
    margin: Annotated[float, Meta(ge=0, le=1e9)]
    """Between the two highest logits."""


class Speculation(Struct, frozen=True, omit_defaults=True):
    """The totals of one answer. The first token comes from the prefill, and belongs to no pass."""

    passes: Count
    """Of the main model, with a draft or without."""
    accepted: Count
    drafted: Count | None = None
    drafter: Drafter = "unknown"
    estimated: bool = False
    """A server gave no counts, so each arrival of tokens stands for a pass."""
    draft_passes: Count | None = None
    """Of a draft model, if they were counted."""
    draft_positions: Count = 0
    """The tokens that those passes computed."""
    times: PassTimes | None = None
    close_calls: tuple[CloseCall, ...] | None = None
    """The closest first. Only the last totals of a greedy answer have them."""

    @property
    def speedup(self) -> float | None:
        """An estimate: the time of these tokens at one plain pass each, over the time that they took."""
        times = self.times
        if times is None:
            return None
        spent = times.plain_passes * times.plain_s + times.verifying_s + times.drafting_s
        return (self.passes + self.accepted) * times.plain_s / spent if spent else None

    @property
    def tokens_per_pass(self) -> float | None:
        return 1 + self.accepted / self.passes if self.passes else None

    @property
    def acceptance(self) -> float | None:
        return self.accepted / self.drafted if self.drafted else None

    @property
    def positions(self) -> float:
        """The tokens that a pass computes. Rejected ones are left out if their number is unknown."""
        return 1 + max(self.drafted or 0, self.accepted) / self.passes if self.passes else 1


def summed(parts: Sequence[Speculation]) -> Speculation:
    drafted = [part.drafted for part in parts if part.drafted is not None]
    return Speculation(
        sum(part.passes for part in parts),
        sum(part.accepted for part in parts),
        sum(drafted) if len(drafted) == len(parts) else None,
        next((part.drafter for part in parts if part.drafter != "unknown"), "unknown"),
        any(part.estimated for part in parts),
    )


def llama_server_flags(draft: str | None, tokens: int | None) -> dict[str, object]:
    """As build 9222 spells them. `draft` is `ngram` or a GGUF file."""
    if draft is None:
        return {}
    if draft != NGRAM:
        return {"--spec-type": "draft-simple", "--spec-draft-model": draft, "--spec-draft-n-max": tokens or 3}
    length = tokens or 7
    return {
        "--spec-type": "ngram-simple",
        # It makes no draft that is shorter than its match.
        "--spec-ngram-simple-size-n": min(4, length),
        "--spec-ngram-simple-size-m": length,
    }
