"""Filled columns, in braille or blocks. plotext would take longer for one such chart than a frame may."""

import math
from collections.abc import Sequence
from functools import lru_cache

from gputop_llm.core.readings import mean_of_known

# The dots of a cell's left and right halves, by how many are lit from the bottom.
_LEFT, _RIGHT = (0, 0x40, 0x44, 0x46, 0x47), (0, 0x80, 0xA0, 0xB0, 0xB8)
_EIGHTHS = " ▁▂▃▄▅▆▇█"
_UPPER_DOTS, _LOWER_DOTS = 0x1B, 0xE4
_HALF_BLOCKS = {
    0x2800 + dots: " ▀▄█"[bool(dots & _UPPER_DOTS) + 2 * bool(dots & _LOWER_DOTS)] for dots in range(256)
}


@lru_cache(maxsize=1024)
def _column(left: int, right: int, height: int) -> str:
    codes = (
        _LEFT[min(4, max(0, left - 4 * row))] | _RIGHT[min(4, max(0, right - 4 * row))]
        for row in range(height)
    )
    return "".join(chr(0x2800 + code) if code else " " for code in codes)[::-1]


def _lit_steps(value: float | None, top: float, most: int) -> int:
    if value is None or not math.isfinite(value):
        return 0
    return most if value >= top else 1 + int(max(0, value) / top * most)


def filled(values: Sequence[float | None], height: int, top: float) -> list[str]:
    """Rows for an even number of values. Zero is one dot, and a missing value none."""
    most = 4 * height
    dots = [_lit_steps(value, top, most) for value in values]
    cells = "".join([_column(left, right, height) for left, right in zip(dots[::2], dots[1::2], strict=True)])
    return [cells[row::height] for row in range(height)]


@lru_cache(maxsize=1024)
def _block_column(eighths: int, height: int) -> str:
    return "".join(_EIGHTHS[min(8, max(0, eighths - 8 * row))] for row in range(height))[::-1]


def filled_blocks(values: Sequence[float | None], height: int, top: float) -> list[str]:
    """As `filled`, with the mean of two values in each cell."""
    pairs = zip(values[::2], values[1::2], strict=True)
    steps = [_lit_steps(mean_of_known(pair), top, 8 * height) for pair in pairs]
    cells = "".join([_block_column(eighths, height) for eighths in steps])
    return [cells[row::height] for row in range(height)]


def trace(values: Sequence[float | None], top: float) -> str:
    """A cell for each value. None is full, so that the traces of two rows do not run together."""
    return "".join([_EIGHTHS[_lit_steps(value, top, 7)] for value in values])


def without_braille(text: str) -> str:
    return text if text.isascii() else text.translate(_HALF_BLOCKS)
