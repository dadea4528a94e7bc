"""Speculative decoding: a pass reads the weights once, computes 1 + drafted tokens and keeps 1 + accepted."""

from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from gputop_llm.core.sweep import Count

Drafter = Literal["ngram", "model", "unknown"]
"""Where drafts come from. N-grams cost next to nothing; `model` includes a model's own draft heads."""


class Speculation(Struct, frozen=True, omit_defaults=True):
    """The totals of one answer. The first token comes from the prefill, and belongs to no pass."""

    passes: Count
    """Of the main model, with a draft or without."""
    accepted: Count
    drafted: Count | None = None
    drafter: Drafter = "unknown"
    estimated: bool = False
    """A server gave no counts, so each arrival of tokens stands for a pass."""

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
