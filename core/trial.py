"""One repeat of a bench cell: when each stream's tokens came, and the rates that follow."""

import math
from collections.abc import Iterable
from itertools import pairwise

from msgspec import Struct

from gputop_llm.core.quality import mean_and_error
from gputop_llm.core.speculation import Speculation
from gputop_llm.core.sweep import Count, Limits


class Stream(Struct, frozen=True, omit_defaults=True):
    sent_t: float
    prefilled: Count | None
    """Prompt tokens that were not cached; None if a server does not say."""
    cached: Count
    generated: Count
    arrivals: tuple[float, ...]
    """One stamp per token, or per chunk of a server's."""
    first_count: Count = 1
    """The tokens of the first arrival."""
    estimated: bool = False
    """A server gave no counts, so chunks stand in for tokens."""
    buffered: bool = False
    """Everything came in one burst, so the arrivals say nothing of the model."""
    server_tok_s: float | None = None
    error: str | None = None
    speculation: Speculation | None = None

    @property
    def steps(self) -> int:
        return self.generated - self.first_count

    @property
    def ttft_s(self) -> float:
        return self.arrivals[0] - self.sent_t

    @property
    def tok_s(self) -> float | None:
        return rate(self.steps, self.arrivals[-1] - self.arrivals[0])

    @property
    def gaps(self) -> list[float]:
        """Per token: a chunk of several shares its wait among them."""
        share = (len(self.arrivals) - 1) / self.steps if self.steps > 0 else 0
        return [(after - before) * share for before, after in pairwise(self.arrivals)] if share else []


def rate(amount: float | None, seconds: float) -> float | None:
    return amount / seconds if amount and amount > 0 and seconds > 1e-9 else None


class Mean(Struct, frozen=True):
    """Over repeats."""

    value: float | None = None
    stdev: float | None = None
    samples: tuple[float, ...] = ()

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Mean":
        known = tuple(value for value in values if value is not None)
        if not known:
            return cls()
        mean, error = mean_and_error(known)
        return cls(mean, error * math.sqrt(len(known)) if len(known) > 1 else None, known)

    @property
    def spread(self) -> float | None:
        return self.stdev / self.value if self.stdev is not None and self.value else None


class Percentiles(Struct, frozen=True):
    median_s: float | None = None
    p95_s: float | None = None
    p99_s: float | None = None
    count: int = 0

    @classmethod
    def of(cls, values: Iterable[float]) -> "Percentiles":
        ranked = sorted(values)
        if not ranked:
            return cls()
        p95, p99 = (ranked[math.ceil(share * len(ranked)) - 1] for share in (0.95, 0.99))
        return cls((ranked[len(ranked) // 2] + ranked[(len(ranked) - 1) // 2]) / 2, p95, p99, len(ranked))


class Trial:
    """Needs at least one good stream. Failed ones count in nothing but the time that they took."""

    def __init__(self, streams: Iterable[Stream]) -> None:
        self.all = tuple(streams)
        self.good = [stream for stream in self.all if stream.arrivals and not stream.error]
        self.timed = [stream for stream in self.good if not stream.buffered]
        self.started_t = min(stream.sent_t for stream in self.all)
        self.ended_t = max(stream.arrivals[-1] for stream in self.good)
        firsts = [stream.arrivals[0] for stream in self.good]
        self.first_token_t, self.prefilled_t = min(firsts), max(firsts)

    @property
    def prefill_tok_s(self) -> float | None:
        counts = [stream.prefilled for stream in self.timed if stream.prefilled is not None]
        whole = len(counts) == len(self.good)
        return rate(sum(counts), self.prefilled_t - self.started_t) if whole else None

    @property
    def stream_prefill_tok_s(self) -> float | None:
        return Mean.of(rate(stream.prefilled, stream.ttft_s) for stream in self.timed).value

    @property
    def decode_tok_s(self) -> float | None:
        if len(self.timed) < len(self.good):
            return None
        steps = sum(stream.steps for stream in self.timed if stream.tok_s)
        return rate(steps, self.ended_t - self.first_token_t)

    @property
    def stream_tok_s(self) -> float | None:
        return Mean.of(stream.tok_s for stream in self.timed).value

    @property
    def requests_per_s(self) -> float | None:
        return rate(len(self.good), self.ended_t - self.started_t)

    def goodput(self, limits: Limits) -> float | None:
        if limits == Limits() or not self.timed or not self.requests_per_s:
            return None
        met = sum(limits.met_by(stream.ttft_s, stream.tok_s) for stream in self.timed)
        return met / (self.ended_t - self.started_t)
