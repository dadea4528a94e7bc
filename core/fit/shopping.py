"""Searching the cards: for the fewest that serve some users, and for what a sum of money buys."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from gputop_llm.core.fit.cards import Card
from gputop_llm.core.fit.choice import BatchRate, Choice
from gputop_llm.core.fit.footprint import MOST_CARDS, Footprint
from gputop_llm.core.fit.ranges import Rate

CARDS_IN_A_MACHINE = 8
# More cards are listed beside the fewest only if they gain this much.
_WORTH_LISTING = 1.1


class Estimator(Protocol):
    """One format of a model on one engine, at any batch."""

    def predict(self, card: Card, count: int, batch: int) -> Choice: ...

    def stream_tok_s(self, card: Card, count: int, batch: int) -> float | None:
        """The rate of each stream; None if they do not fit."""


class Need(NamedTuple):
    users: int
    min_tok_s: float = 0


def _times(rate: Rate | None, factor: float) -> Rate | None:
    if rate is None:
        return None
    return replace(rate, tok_s=factor * rate.tok_s, low=factor * rate.low, high=factor * rate.high)


def replicated(one: Choice, replicas: int, users: int) -> Choice:
    """So many copies of a prediction for the busiest one's share of the users."""
    streams, use, serving = users / one.job.batch, one.footprint, one.serving
    if serving:
        serving = replace(
            serving,
            most_streams=replicas * serving.most_streams,
            cache_bytes=replicas * serving.cache_bytes,
            by_batch=tuple(BatchRate(replicas * n, replicas * total) for n, total in serving.by_batch),
        )
    return replace(
        one,
        count=replicas * one.count,
        job=replace(one.job, batch=users),
        footprint=Footprint(replicas * use.weights, round(streams * use.kv), replicas * use.buffers),
        decode=_times(one.decode, streams),
        prefill=_times(one.prefill, streams),
        fewest_cards=replicas * one.count,
        serving=serving,
        replicas=replicas,
    )


def _fewest_replicas(estimator: Estimator, card: Card, group: int, most: int, need: Need) -> int | None:
    def serves(replicas: int) -> bool:
        rate = estimator.stream_tok_s(card, group, math.ceil(need.users / replicas))
        return rate is not None and rate >= need.min_tok_s

    most = min(most, need.users)
    return bisect_left(range(1, most), True, key=serves) + 1 if most and serves(most) else None


def fewest_that_serve(estimator: Estimator, card: Card, most_cards: int, need: Need) -> Choice | None:
    """Copies of the model, each on up to one machine's cards. Of equal sets, the smaller copies win."""
    best = None
    for group in range(1, CARDS_IN_A_MACHINE + 1):
        if replicas := _fewest_replicas(estimator, card, group, most_cards // group, need):
            best, most_cards = (group, replicas), group * replicas - 1
    if best is None:
        return None
    group, replicas = best
    return replicated(estimator.predict(card, group, math.ceil(need.users / replicas)), replicas, need.users)


def fewest_with_ram(estimator: Estimator, card: Card, counts: Sequence[int], need: Need) -> Choice | None:
    """The first of these numbers of the card that meets the need with a part of the model in RAM."""
    for count in counts:
        row = estimator.predict(card, count, need.users)
        if row.fits:
            break
        if row.offload and row.offload.decode.tok_s >= need.users * need.min_tok_s:
            return row
    return None


def affordable(card: Card, budget: float | None) -> int:
    """How many of the card the budget buys. One with no price cannot be bought."""
    if budget is None or card.price_usd == 0:
        return MOST_CARDS
    return 0 if card.price_usd is None else min(MOST_CARDS, int(budget // card.price_usd))


def worth_buying(estimator: Estimator, card: Card, counts: Sequence[int], batch: int) -> Iterator[Choice]:
    """Of these numbers of the card, the fewest that fit, and then each that is clearly faster."""
    fastest = 0.0
    for count in counts:
        rate = estimator.stream_tok_s(card, count, batch)
        if rate and rate > _WORTH_LISTING * fastest:
            fastest = rate
            yield estimator.predict(card, count, batch)


class Search(NamedTuple):
    """What a buyer asks for, beyond the model and the job."""

    budget_usd: float | None = None
    need: Need | None = None
    may_offload: bool = False

    def choices(self, estimator: Estimator, card: Card, count: int | None, batch: int) -> list[Choice]:
        """The rows for one kind of card. With no `count`, the search chooses how many of it."""
        most = min(affordable(card, self.budget_usd), count or MOST_CARDS)
        in_one_machine = range(1, min(most, count or CARDS_IN_A_MACHINE) + 1)
        if self.need and not card.members:
            return self._serving(estimator, card, most, in_one_machine, self.need)
        counts = [n for n in in_one_machine if count in (None, n)]
        if self.need:
            return self._serving_as_one(estimator, card, counts, self.need)
        rows = list(worth_buying(estimator, card, counts, batch))
        if rows or not counts or not self.may_offload:
            return rows
        offloaded = estimator.predict(card, counts[-1], batch)
        return [offloaded] if offloaded.offload else []

    def _serving(
        self, estimator: Estimator, card: Card, most: int, counts: Sequence[int], need: Need
    ) -> list[Choice]:
        partly = fewest_with_ram(estimator, card, counts, need) if self.may_offload else None
        wholly = fewest_that_serve(estimator, card, most, need)
        return [row for row in (partly, wholly) if row]

    def _serving_as_one(
        self, estimator: Estimator, card: Card, counts: list[int], need: Need
    ) -> list[Choice]:
        """A mixed set is neither divided nor copied."""
        rows = worth_buying(estimator, card, counts, need.users)
        partly = fewest_with_ram(estimator, card, counts, need) if self.may_offload else None
        return [partly] if partly else [row for row in rows if (row.stream_tok_s or 0) >= need.min_tok_s]
