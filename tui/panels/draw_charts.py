"""The four charts. Each dot across is one sample, so charts of one width share a time axis."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace
from rich.text import Text

from gputop_llm.core.folds.history import Point, card_scope
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.readings import Gpu
from gputop_llm.core.roofline.verdict import Bound
from gputop_llm.core.units import GIB, MISSING, gib, number, rough, whole
from gputop_llm.tui.drawing import Drawing
from gputop_llm.tui.look import COLOURS, MUTED, TEXT, Spans, muted
from gputop_llm.tui.panels.bands import bands
from gputop_llm.tui.panels.columns import filled, filled_blocks
from gputop_llm.tui.panels.plot import paint

_GUTTER = 6
_WIDE = 30


def round_up(value: float) -> float:
    """A round number at or above the value, so that an axis does not change with every sample."""
    if not 0 < value < math.inf:
        return 1
    scale = 10.0 ** math.floor(math.log10(value))
    return next(
        step * scale for step in (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 8, 10, 12) if step * scale >= value
    )


def band(bounds: Sequence[Bound | None]) -> Spans:
    return bands([(None, bound) for bound in bounds])


class Plot(NamedTuple):
    value: Callable[[Point], float | None]
    top: float | None
    """None to follow the values."""
    unit: float = 1
    blocks: bool = False
    colour: str = MUTED
    """For a chart without any verdict, whose colours it could be mistaken for."""
    verdicts: bool = True


def _gutter(width: int) -> int:
    return _GUTTER if width >= _WIDE else 0


def time_span(points: Sequence[Point], width: int) -> str:
    """How far back a chart of this width reaches."""
    if len(points) < 2:
        return ""
    step = (points[-1].t - points[0].t) / (len(points) - 1)
    return f"last {rough(2 * max(2, width - _gutter(width)) * step)} s" if step else ""


def chart_lines(points: Sequence[Point], plot: Plot, width: int, height: int) -> list[Spans] | None:
    """Columns over a band of verdicts; None if there is no value to show."""
    gutter = _gutter(width)
    columns = max(2, width - gutter)
    # A sample keeps its half of a cell, so the chart moves only every second one: half as much to send.
    unfilled = 1 - points[-1].number % 2 if points else 0
    points = points[-2 * columns + unfilled :]
    first_dot = 2 * columns - unfilled - len(points)
    values = [plot.value(point) for point in points]
    known = [reading for reading in values if reading is not None and math.isfinite(reading)]
    if not known:
        return None
    top = plot.top or round_up(max(known))
    dots = [None] * first_dot + values + [None] * unfilled
    rows = (filled_blocks if plot.blocks else filled)(dots, max(1, height - 1), top)

    cells: list[Point | None] = [None] * columns
    # What came before the series began, as under another model, is not about it.
    start = values.index(known[0]) if plot.verdicts else len(points)
    for dot, point in enumerate(points[start:], first_dot + start):
        if point.bound and (cells[dot // 2] is None or point.phase == "prefill"):
            cells[dot // 2] = point
    bounds = [cell.bound if cell else None for cell in cells]
    plain = MUTED if any(bounds) else plot.colour
    colours = [COLOURS[bound] if bound else plain for bound in bounds]
    runs = [(len(text), colour) for text, colour in paint(" " * columns, colours)]
    ends = list(accumulate(length for length, _ in runs))
    highest = top / plot.unit
    labels = {len(rows) - 1: "0", 0: f"{highest:,.0f}" if highest >= 10 else f"{highest:.2g}"}
    lines: list[Spans] = [
        [(f"{labels.get(row, ''):>5} "[-gutter:] if gutter else "", MUTED)]
        + [(marks[end - length : end], colour) for end, (length, colour) in zip(ends, runs, strict=True)]
        for row, marks in enumerate(rows)
    ]
    spans = bands([(cell.phase, cell.bound) if cell else (None, None) for cell in cells])
    return [*lines, [(" " * gutter, ""), *spans]]


def _chart(snapshot: Snapshot, size: tuple[int, int], title: Text, plot: Plot, absent: str) -> Drawing:
    width, height = size
    lines = chart_lines(snapshot.points, plot, width, height)
    if lines is None:
        return Drawing([*[Text()] * ((height - 1) // 2), muted(absent.center(width))], title)
    return Drawing(lines, title, time_span(snapshot.points[-2 * width :], width))


def _device_chart(snapshot: Snapshot, size: tuple[int, int], title: Text, plot: Plot, absent: str) -> Drawing:
    # A verdict on another machine's work says nothing of this one's readings.
    return _chart(snapshot, size, title, plot._replace(verdicts=not snapshot.scope.unrelated), absent)


def _title(name: str, reading: str, snapshot: Snapshot, width: int, of_several: str = "total") -> Text:
    """A figure of several GPUs says so first. A figure is never cut; its unit tells what the name would."""
    devices, is_wide = snapshot.scope.devices, width >= _WIDE
    words = [name]
    if "," in devices:
        words.insert(0, of_several)
    elif of_several == "mean" and not is_wide and len(snapshot.cards) > 1 and devices.startswith("GPU"):
        words.insert(0, devices)
    if snapshot.scope.unrelated:
        words.insert(1 if "," in devices else 0, "local")
    while len(words) > 1 and len(" ".join(words)) + len(reading) + 3 > width:
        words.pop()
    where = f"  {devices}" if is_wide and devices.startswith("GPU") else ""
    return Text.assemble((" ".join(words) + " ", MUTED), (reading, f"bold {TEXT}"), (where, MUTED))


def _now(snapshot: Snapshot) -> Point:
    return snapshot.points[-1] if snapshot.points else Point(0, None, None, None, None, None)


def on_card(snapshot: Snapshot, gpu: Gpu) -> Snapshot:
    """The snapshot with one GPU's series in place of those of the model's devices."""
    scope = replace(card_scope(gpu), unrelated=snapshot.scope.unrelated)
    return replace(snapshot, points=snapshot.cards.get(gpu.label, ()), scope=scope)


def speed(snapshot: Snapshot, width: int, height: int, blocks: bool = False) -> Drawing:
    title = Text.assemble(("tok/s ", MUTED), (number(_now(snapshot).tok_s), f"bold {TEXT}"))
    plot = Plot(attrgetter("tok_s"), None, blocks=blocks)
    return _chart(snapshot, (width, height), title, plot, "not exposed" if snapshot.model else "no model")


def use(snapshot: Snapshot, width: int, height: int, blocks: bool = False) -> Drawing:
    name = snapshot.scope.use_name
    plot = Plot(attrgetter("sm_pct" if name == "SM" else "use_pct"), 100, blocks=blocks)
    title = _title(name, whole(plot.value(_now(snapshot)), "%"), snapshot, width, of_several="mean")
    return _device_chart(snapshot, (width, height), title, plot, "no reading")


def memory(snapshot: Snapshot, width: int, height: int, blocks: bool = False) -> Drawing:
    scope, used = snapshot.scope, _now(snapshot).memory_bytes
    reading = MISSING if used is None else f"{'≥' * scope.memory_partial}{gib(used)} GiB"
    title = _title(scope.memory_name, reading, snapshot, width)
    plot = Plot(attrgetter("memory_bytes"), scope.memory_total_bytes, GIB, blocks)
    return _device_chart(snapshot, (width, height), title, plot, "no reading")


def power(snapshot: Snapshot, width: int, height: int, blocks: bool = False) -> Drawing:
    watts = _now(snapshot).power_w
    at_least = "≥" if snapshot.scope.power_partial and watts is not None else ""
    title = _title("power", at_least + whole(watts, " W"), snapshot, width)
    plot = Plot(attrgetter("power_w"), snapshot.scope.power_limit_w, blocks=blocks)
    return _device_chart(snapshot, (width, height), title, plot, "no power sensor")
