"""Where a replay stands."""

from msgspec import Struct

from gputop_llm.core.folds.replay import View


class Playback(Struct, frozen=True):
    date: str
    view: View
    position_s: float
    length_s: float
    speed: float
    paused: bool
    seeking: bool
    notes: tuple[str, ...]
