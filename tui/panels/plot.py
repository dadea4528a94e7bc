"""The only caller of plotext. A NaN or a far-off point makes its C++ core abort the whole process."""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

from rich.text import Text

from gputop_llm.tui.look import MUTED, Spans

Limits = tuple[float, float]
Points = tuple[tuple[float, float | None], ...]
_BLANK = " \u2800"


def _unit(value: float | None, limits: Limits) -> float | None:
    """Where a value lies between the limits, clipped to 0..1; None if it is no number."""
    low, high = limits
    if value is None or not high > low:
        return None
    position = (value - low) / (high - low)
    return min(1.0, max(0.0, position)) if math.isfinite(position) else None


@lru_cache(maxsize=32)
def plot(points: Points, width: int, height: int, x: Limits, y: Limits) -> list[str]:
    """A braille line as `height` rows of `width` characters. A missing value is a break in it."""
    xs: list[float] = []
    ys, breaks, broken = [], [], False
    for point in points:
        across, up = _unit(point[0], x), _unit(point[1], y)
        if across is None or up is None:
            broken = True
            continue
        if broken:
            breaks.append(len(xs))
        xs.append(across)
        ys.append(up)
        broken = False
    if not xs or width < 2 or height < 1:
        return [" " * width] * height

    import plotext  # Not before it is needed: a monitor draws no curve.

    figure = plotext.figure
    figure.clear()
    plotext.terminal.limit(False, False)
    figure.plot_size(width, height)
    figure.theme("colorless")
    figure.axes(False)
    for axis in "xy":
        ruler = figure.ruler(axis)
        ruler.frequency(0)
        ruler.alignment(lim="edge")
        # A point exactly on an edge would fall outside the last dot.
        ruler.lim(-1e-6, 1 + 1e-6)
    signal = figure.signal(xs, ys, marker="braille")
    signal.lines()
    for index in breaks:
        signal.line(index, False)
    figure.draw(signal)
    rows: list[str] = figure.build().string(colorless=True).split("\n")
    return [row.ljust(width)[:width] for row in rows[:height]]


def paint(row: str, colours: Sequence[str]) -> Spans:
    """One colour per column, as few spans as that allows."""
    line: Spans = []
    start = 0
    for colour, run in groupby(colours):
        end = start + len(list(run))
        line.append((row[start:end], colour))
        start = end
    return line


class LogCanvas:
    """Lines and marks in several colours, on log-log axes with labels."""

    GUTTER = 7

    def __init__(self, width: int, height: int, x: Limits, y: Limits) -> None:
        self._width, self._height = max(2, width - self.GUTTER), max(1, height - 1)
        self._x, self._y = ((math.log10(low), math.log10(high)) for low, high in (x, y))
        self._marks = [[" "] * self._width for _ in range(self._height)]
        self._colours = [[MUTED] * self._width for _ in range(self._height)]

    def line(self, points: Sequence[tuple[float, float]], colour: str) -> None:
        logs = tuple((math.log10(x), math.log10(y)) for x, y in points if x > 0 and y > 0)
        for row, marks in enumerate(plot(logs, self._width, self._height, self._x, self._y)):
            for column, mark in enumerate(marks):
                if mark not in _BLANK:
                    self._marks[row][column], self._colours[row][column] = mark, colour

    def mark(self, x: float, y: float, text: str, colour: str) -> None:
        """Text that starts at a point, or ends at the edge if it would pass it."""
        row, column = self._row(y), min(self._column(x), max(0, self._width - len(text)))
        for offset, mark in enumerate(text[: self._width]):
            self._marks[row][column + offset], self._colours[row][column + offset] = mark, colour

    def lines(self, x_ticks: dict[float, str], y_ticks: dict[float, str]) -> list[Text | Spans]:
        labels = {self._row(value): name for value, name in y_ticks.items()}
        rows: list[Spans] = [
            [(f"{labels[row]:>6}┤" if row in labels else "      │", MUTED), *paint("".join(marks), colours)]
            for row, (marks, colours) in enumerate(zip(self._marks, self._colours, strict=True))
        ]
        axis = ""
        for value, name in sorted(x_ticks.items()):
            start = self.GUTTER + min(self._column(value), self._width - len(name))
            if start > len(axis):
                axis = axis.ljust(start) + name
        return [*rows, Text(axis, MUTED)]

    @staticmethod
    def _cell(value: float, limits: Limits, cells: int) -> int:
        position = _unit(math.log10(value), limits) if value > 0 else None
        return min(cells - 1, int((position or 0) * cells))

    def _column(self, x: float) -> int:
        return self._cell(x, self._x, self._width)

    def _row(self, y: float) -> int:
        return self._height - 1 - self._cell(y, self._y, self._height)


def decades(low: float, high: float) -> list[float]:
    return [10.0**power for power in range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)]
