"""How the screens are to look on this terminal."""

from typing import NamedTuple


class Display(NamedTuple):
    ascii: bool = False
    colour: bool = True
    light: bool = False
    low_bandwidth: bool = False

    @property
    def frame_s(self) -> float:
        return 1.0 if self.low_bandwidth else 0.2
