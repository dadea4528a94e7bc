"""A device's data sheet, and finding one by a name as people type it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from gputop_llm.core.errors import BadInput
from gputop_llm.core.model import Rates

_BRANDS = re.compile("nvidia|geforce|tesla|radeon|amd|instinct|apple|generation|rtx|rx")
# Each of these makes another card, so a name without it never means the card with it.
_QUALIFIERS = {"ti", "super", "max", "ultra", "s", "xt", "xtx"}
_ALIASES = {"dgxspark": "gb10"}


class Unit(NamedTuple):
    """One of this machine's cards."""

    number: int
    free_bytes: int | None


class Card(Struct, frozen=True):
    """Rates are per second, and FLOP rates dense."""

    name: str
    memory_bytes: float
    """As advertised."""
    bandwidth: float | None
    fp32: float | None = None
    fp16: float | None = None
    fp16_fp32_accumulate: float | None = None
    int8: float | None = None
    nvml_name: str = ""
    vendor: str = "NVIDIA"
    memory: str = "GDDR"
    """`GDDR`, `GDDR+ECC`, `HBM`, `unified`, or `RAM` for a CPU."""
    sms: int | None = None
    l2_bytes: float | None = None
    tdp_w: float | None = None
    nvlink: float | None = None
    mig_slices: int | None = None
    price_usd: float | None = None
    price_year: int | None = None
    """The year of a launch price; None for a price that the user gave."""
    hourly_usd: float | None = None
    reported_bytes: float | None = None
    """For one of this machine's own: the memory that its driver reports."""
    units: tuple[Unit, ...] = ()
    """This machine's cards of the kind."""
    members: "tuple[Card, ...]" = ()
    """For a set of mixed kinds: every card in it. The figures above are then those of its mean card."""

    @property
    def rates(self) -> Rates:
        return Rates(self.bandwidth, self.fp16)

    @property
    def with_fp32_sums(self) -> "Card":
        """The card as an engine that accumulates in FP32 finds it."""
        return replace(self, fp16=self.fp16_fp32_accumulate or self.fp16)

    @property
    def is_local(self) -> bool:
        return self.reported_bytes is not None

    @property
    def shares_ram(self) -> bool:
        return self.memory in ("unified", "RAM")

    @property
    def usable_bytes(self) -> float:
        """ECC takes a sixteenth of GDDR; macOS lets the GPU wire three quarters of its memory."""
        if self.members:
            return sum(card.usable_bytes for card in self.members) / len(self.members)
        share = {"GDDR+ECC": 15 / 16, "HBM": 0.995, "unified": 0.75 if self.vendor == "Apple" else 0.9}
        return self.reported_bytes or self.memory_bytes * share.get(self.memory, 1)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+|\d+", _BRANDS.sub(" ", name.casefold()))


def name_key(name: str) -> str:
    key = "".join(_words(name))
    return _ALIASES.get(key, key)


def find_by_name(typed: str, cards: Sequence[Card]) -> Card:
    key, words = name_key(typed), set(_words(typed))
    # Of cards that differ only in memory, and share a name in the driver, the usual one is listed first.
    for spelling in ("name", "nvml_name"):
        for card in cards:
            if key and name_key(getattr(card, spelling)) == key:
                return card
    described = [(card, {*_words(card.name), f"{card.memory_bytes / 2**30:.0f}", "gb"}) for card in cards]
    near = [(card, own) for card, own in described if words <= own and any(map(str.isdigit, words))]
    fitting = [card for card, own in near if not (own - words) & _QUALIFIERS]
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        raise BadInput(f"'{typed}' could be any of: {', '.join(card.name for card, _ in near)}. Name one.")
    from difflib import get_close_matches  # Not before a name is mistyped: `gpus` starts sooner.

    by_key = {name_key(card.name): card.name for card in cards}
    close = [card.name for card, _ in near] or [by_key[match] for match in get_close_matches(key, by_key)]
    hint = f" The nearest: {', '.join(close)}." if close else ""
    raise BadInput(
        f"No device is called '{typed}'.{hint} Leave out --gpu to list them all, or add yours with --devices."
    )
