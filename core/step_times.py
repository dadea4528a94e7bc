"""What timing a decode step part by part gives."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

PartName = Literal["attention", "cache", "feed_forward", "layers", "head", "sampling", "host"]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]


class Merged(Struct, frozen=True, omit_defaults=True):
    """The layers whose time is in the part `layers`, because the engine shows no boundary inside them."""

    mixers: tuple[int, ...] = ()
    """All but their feed-forward block: attention with its cache, or a recurrence with its state."""
    whole: tuple[int, ...] = ()


class StepTimes(Struct, frozen=True, omit_defaults=True):
    parts: tuple[tuple[PartName, Seconds], ...] = ()
    plain_s: Seconds = 0
    """A step that nothing interrupted, timed in turns with the others."""
    steps: int = 0
    merged: Merged = Merged()
    missing: str | None = None
    """Why there are no parts."""
