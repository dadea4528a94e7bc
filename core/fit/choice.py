"""A prediction with what a buyer's question adds to it."""

from typing import Any, Literal, NamedTuple

from msgspec import Struct
from msgspec.structs import asdict

from gputop_llm.core.fit.predicted import Prediction

Basis = Literal["fitted", "roofline only"]


class BatchRate(NamedTuple):
    streams: int
    total_tok_s: float

    @property
    def stream_tok_s(self) -> float:
        return self.total_tok_s / self.streams


class Serving(Struct, frozen=True):
    """What vLLM or SGLang would make of the cards."""

    most_streams: int
    """How many streams of the whole context its cache holds."""
    cache_bytes: int
    share: float
    """Of each card's memory, what the engine may take."""
    basis: Basis
    flags: str
    by_batch: tuple[BatchRate, ...] = ()


class Choice(Prediction, frozen=True, kw_only=True):
    model: str | None = None
    """Only where a report is about several."""
    serving: Serving | None = None
    replicas: int = 1
    """Copies of the model, each on its own share of the cards and of the streams."""

    @property
    def stream_tok_s(self) -> float | None:
        return self.decode.tok_s / self.job.batch if self.decode else None


def as_choice(row: Prediction, **changes: Any) -> Choice:
    return row if isinstance(row, Choice) and not changes else Choice(**asdict(row) | changes)
