"""Figures placed on axes, in percent: a chart fits any width, and its text keeps its size."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

_MOST_POINTS = 400
_MOST_TICKS = 5


class Bar(NamedTuple):
    label: str
    value: float | None
    """None draws nothing: a missing figure is not a zero."""
    text: str
    tone: str = "accent"
    low: float | None = None
    high: float | None = None


class Bars(NamedTuple):
    title: str
    rows: Sequence[Bar]
    mark: float | None
    note: str


class Stack(NamedTuple):
    title: str
    parts: Sequence[Bar]
    """Each runs from `low` for `value`."""


class Series(NamedTuple):
    name: str
    points: Sequence[tuple[float, float | None]]
    tone: str = "accent"
    style: str = "line"
    """`line`, `dots`, `both`, `dashed` or `stems`."""


class Axis(NamedTuple):
    title: str
    log: bool = False
    ticks: Sequence[float] = ()
    """Round figures are chosen if there are none."""
    top: float = 0
    """A linear axis reaches at least this far."""


class Trace(NamedTuple):
    series: Series
    stretches: list[list[tuple[float, float]]]
    """A missing figure breaks the line."""


class Plot(NamedTuple):
    title: str
    x_title: str
    y_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    traces: list[Trace]
    note: str


class _Scale(NamedTuple):
    place: Callable[[float], float]
    ticks: list[tuple[float, str]]


def _is_drawable(value: float | None, log: bool = False) -> bool:
    return value is not None and math.isfinite(value) and (value > 0 if log else value >= 0)


def bars(
    title: str, rows: Iterable[Bar], *, mark: float | None = None, note: str = "", top: float = 0
) -> Bars | None:
    """Bars from zero, with a line at `mark`. None if no row has a figure."""
    listed = list(rows)
    if not any(_is_drawable(row.value) for row in listed):
        return None
    ends = [top, mark and mark * 1.04, *(end for row in listed for end in (row.value, row.high))]
    full = max(end or 0 for end in ends if _is_drawable(end)) or 1

    def place(value: float | None) -> float | None:
        return None if value is None or not math.isfinite(value) else round(100 * max(0, value) / full, 2)

    placed = [
        row._replace(value=place(row.value), low=place(row.low), high=place(row.high)) for row in listed
    ]
    return Bars(title, placed, place(mark), note)


def stack(title: str, parts: Sequence[Bar]) -> Stack:
    total, start, placed = sum(part.value or 0 for part in parts) or 1, 0.0, []
    for part in parts:
        width = 100 * (part.value or 0) / total
        placed.append(part._replace(low=round(start, 2), value=round(width, 2)))
        start += width
    return Stack(title, placed)


def _tick_text(value: float) -> str:
    for scale, prefix in ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e4, "k")):
        if value >= scale:
            return f"{value / (1e3 if prefix == 'k' else scale):g}{prefix}"
    return f"{value:g}"


def _round_ticks(most: float) -> list[float]:
    unit = 10.0 ** math.floor(math.log10(most / _MOST_TICKS))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * _MOST_TICKS >= most)
    return [step * count for count in range(math.ceil(most / step) + 1)]


def _decades(least: float, most: float) -> list[float]:
    first, last = math.floor(math.log10(least)), math.ceil(math.log10(most))
    step = math.ceil(max(1, last - first) / _MOST_TICKS)
    return [10.0**power for power in range(first, max(last, first + 1) + step, step)]


def _scale(axis: Axis, values: list[float]) -> _Scale:
    ticks = sorted({tick for tick in axis.ticks if _is_drawable(tick, axis.log)})
    if len(ticks) < 2:
        ticks = _decades(min(values), max(values)) if axis.log else _round_ticks(max(*values, axis.top) or 1)
    measure: Callable[[float], float] = math.log if axis.log else float
    start, end = measure(min(*ticks, *values)), measure(max(*ticks, *values))

    def place(value: float) -> float:
        return round(100 * (measure(value) - start) / (end - start), 2)

    shown: list[tuple[float, str]] = []
    for tick in ticks:
        if not shown or place(tick) - shown[-1][0] >= 12:  # Closer labels collide on a phone.
            shown.append((place(tick), _tick_text(tick)))
    return _Scale(place, shown)


def _thinned(points: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """The ends, and the highest of each few points between, so that no peak is lost."""
    if len(points) <= _MOST_POINTS:
        return points
    size = math.ceil(len(points) / _MOST_POINTS)
    groups = (points[start : start + size] for start in range(0, len(points), size))
    return [points[0], *(max(group, key=lambda point: point[1]) for group in groups), points[-1]]


def _stretches(series: Series, x: Axis, y: Axis) -> list[list[tuple[float, float]]]:
    def is_known(point: tuple[float, float | None]) -> bool:
        return _is_drawable(point[0], x.log) and _is_drawable(point[1], y.log)

    groups = (group for known, group in groupby(series.points, is_known) if known)
    return [_thinned([(across, up or 0) for across, up in group]) for group in groups]


def plot(title: str, x: Axis, y: Axis, series: Iterable[Series], note: str = "") -> Plot | None:
    """A linear axis starts at zero. None if there is nothing to draw."""
    traces = [Trace(each, _stretches(each, x, y)) for each in series]
    points = [point for trace in traces for stretch in trace.stretches for point in stretch]
    if not points:
        return None
    across, up = _scale(x, [point[0] for point in points]), _scale(y, [point[1] for point in points])

    def place(stretch: list[tuple[float, float]]) -> list[tuple[float, float]]:
        return [(across.place(left), round(100 - up.place(height), 2)) for left, height in stretch]

    placed = [Trace(each, list(map(place, stretches))) for each, stretches in traces if stretches]
    y_ticks = [(round(100 - position, 2), text) for position, text in up.ticks]
    return Plot(title, x.title, y.title, across.ticks, y_ticks, placed, note)


def series_tone(index: int) -> str:
    return f"s{index % 7}"
