"""Filled braille columns, two to a cell. plotext would take longer for one such chart than a frame may."""

import math
from collections.abc import Sequence
from functools import lru_cache

# The dots of a cell's left and right halves, by how many are lit from the bottom.
_LEFT, _RIGHT = (0, 0x40, 0x44, 0x46, 0x47), (0, 0x80, 0xA0, 0xB0, 0xB8)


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
