"""The cards that `fit` is asked about, with the user's own devices and prices."""

import re

from msgspec.structs import replace

from gputop_llm.core.errors import BadInput
from gputop_llm.core.fit.card_sets import local_choices, pooled
from gputop_llm.core.fit.cards import Card, find_by_name
from gputop_llm.core.fit.footprint import MOST_CARDS
from gputop_llm.requests.base import items
from gputop_llm.requests.common import name_list
from gputop_llm.requests.fit import FitQuestion, Prices
from gputop_llm.requests.values import read_price
from gputop_llm.sensors.catalogue import cards
from gputop_llm.store.settings import config_dir

_COUNT_AND_NAME = re.compile(r"\s*(\d{1,2})\s*[x\u00d7*]\s*(.+)", re.IGNORECASE)


def _with_prices(known: list[Card], prices: Prices, field: str, **also: None) -> list[Card]:
    # A price for one card beats a price for all, whichever comes first.
    for name, dollars in sorted(map(read_price, items(prices)), key=lambda price: bool(price[0])):
        named = find_by_name(name, known) if name else None
        known = [
            replace(card, **also, **{field: dollars}) if named in (None, card) else card for card in known
        ]
    return known


def _known_cards(question: FitQuestion, own: dict[str, Card]) -> list[Card]:
    by_name = {card.name: card for card in (*cards(), *own.values())}
    known, lists = list(by_name.values()), name_list(question.devices)
    usual_list = config_dir() / "devices.csv"
    if usual_list.is_file():
        lists.insert(0, str(usual_list))
    for name in lists:
        from gputop_llm.store.device_files import with_devices

        known = with_devices(known, name)
    known = _with_prices(known, question.price, "price_usd", hourly_usd=None, price_year=None)
    return _with_prices(known, question.hourly, "hourly_usd")


def chosen_cards(question: FitQuestion, own: dict[str, Card]) -> list[tuple[Card, int]]:
    """Each choice as a card and how many of it."""
    known = _known_cards(question, own)
    if not question.gpu:
        return [(card, question.count) for card in known if question.count == 1 or not card.shares_ram]
    chosen = []
    for typed in question.gpu:
        if typed.lower() == "local" and question.count == 1:
            chosen += local_choices([card for card in known if card.is_local])
        elif "+" in typed and all(card.name.lower() != typed.lower() for card in known):
            chosen.append(_mixed_set(typed, known))
        else:
            chosen += _of_one_kind(typed, known, question.count)
    return list(dict.fromkeys(chosen))


def _of_one_kind(typed: str, known: list[Card], usual_count: int) -> list[tuple[Card, int]]:
    match = _COUNT_AND_NAME.fullmatch(typed)
    name, count = (match[2], int(match[1])) if match else (typed, usual_count)
    if not 1 <= count <= MOST_CARDS:
        raise BadInput(f"'{typed}' asks for {count} cards. Give from 1 to {MOST_CARDS}.")
    local = [card for card in known if card.is_local] if name.lower() == "local" else None
    return [(card, count) for card in local or [find_by_name(name, known)]]


def _mixed_set(typed: str, known: list[Card]) -> tuple[Card, int]:
    """Cards joined by a plus, as in `4090 + 2x 3090`."""
    kinds = [kind for part in typed.split("+") for kind in _of_one_kind(part.strip(), known, 1)]
    members = [card for card, count in kinds for _ in range(count)]
    if len(members) > MOST_CARDS or any(card.shares_ram for card in members):
        raise BadInput(
            f"'{typed}' cannot be one set. Join at most {MOST_CARDS} cards with memory of their own."
        )
    return pooled(members)
