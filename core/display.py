"""How the screens are to look on this terminal."""

from typing import NamedTuple


class Display(NamedTuple):
    ascii: bool = False
    colour: bool = True
    light: bool = False
    low_bandwidth: bool = False
    blocks: bool = False
    """Charts of block characters, for a font without braille."""

    @property
    def frame_s(self) -> float:
        return 1.0 if self.low_bandwidth else 0.2
