"""Several cards as one choice, whether they are of one kind or mixed."""

import statistics
from collections import Counter
from collections.abc import Sequence

from msgspec.structs import replace

from gputop_llm.core.fit.cards import Card

_RATES = ("bandwidth", "fp32", "fp16", "fp16_fp32_accumulate")
_COSTS = ("tdp_w", "price_usd", "hourly_usd")


def _in_turn(cards: Sequence[Card], rates: Sequence[float | None]) -> float | None:
    """The rate of cards that take turns, each with a share of the layers in proportion to its memory."""
    known = [rate for rate in rates if rate]
    shares = [card.usable_bytes for card in cards]
    return statistics.harmonic_mean(known, shares) if len(known) == len(cards) else None


def _mean(figures: Sequence[float | None]) -> float | None:
    known = [figure for figure in figures if figure is not None]
    return statistics.fmean(known) if len(known) == len(figures) else None


def pooled(cards: Sequence[Card]) -> tuple[Card, int]:
    """One card that stands for each of them, and their number. Mixed kinds become its `members`."""
    kinds = Counter(card.name for card in cards)
    if len(kinds) == 1:
        return cards[0], len(cards)
    figures = {name: _in_turn(cards, [getattr(card, name) for card in cards]) for name in _RATES}
    figures["int8"] = _in_turn(cards, [max(card.int8 or 0, card.fp16 or 0) for card in cards])
    figures |= {name: _mean([getattr(card, name) for card in cards]) for name in _COSTS}
    mixed = Card(
        " + ".join(f"{count}x {name}" if count > 1 else name for name, count in kinds.items()),
        statistics.fmean(card.memory_bytes for card in cards),
        None,
        vendor=next((card.vendor for card in cards if card.vendor != "NVIDIA"), "NVIDIA"),
        memory=next((card.memory for card in cards if card.shares_ram or card.memory == "HBM"), "GDDR"),
        price_year=min((card.price_year for card in cards if card.price_year), default=None),
        reported_bytes=_mean([card.reported_bytes for card in cards]),
        members=tuple(cards),
    )
    return replace(mixed, **figures), len(cards)


def _each_unit(card: Card) -> list[Card]:
    return [replace(card, units=(unit,)) for unit in card.units] or [card]


def local_choices(own: Sequence[Card]) -> list[tuple[Card, int]]:
    """All of this machine's cards of one vendor, then all of each kind, then one of each kind."""
    choices = []
    for vendor in dict.fromkeys(card.vendor for card in own):
        kinds = [card for card in own if card.vendor == vendor and not card.shares_ram]
        if len(kinds) > 1:
            units = [unit for card in kinds for unit in _each_unit(card)]
            choices.append(pooled(sorted(units, key=lambda card: card.units)))
        choices += [(card, len(card.units)) for card in kinds if len(card.units) > 1]
    return choices + [(card, 1) for card in own]


def free_bytes(card: Card, count: int) -> int | None:
    """What is free now on this many of the machine's cards, the emptiest first. None if that is not known."""
    free = [unit.free_bytes for each in card.members or (card,) for unit in each.units]
    known = sorted((size for size in free if size is not None), reverse=True)
    return sum(known[:count]) if len(known) >= count else None
