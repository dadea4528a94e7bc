"""The four charts. Each dot across is one sample, so charts of one width share a time axis."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate

from rich.text import Text

from gputop_llm.core.folds.history import Point
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.roofline.verdict import Bound
from gputop_llm.core.units import GIB, MISSING, gib, number, rough, whole
from gputop_llm.tui.look import COLOURS, LETTERS, MUTED, TEXT, TRACK, Spans, muted
from gputop_llm.tui.panels.columns import filled
from gputop_llm.tui.panels.plot import paint
from gputop_llm.tui.widgets.panel import Drawing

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
    return paint(
        "".join([LETTERS[bound] for bound in bounds]),
        [COLOURS[bound] if bound else TRACK for bound in bounds],
    )


def _chart(
    snapshot: Snapshot, size: tuple[int, int], title: Text, value: Callable[[Point], float | None],
    top: float | None, absent: str, unit: float = 1, coloured: bool = False,
) -> Drawing:  # fmt: skip
    width, height = size
    # A verdict on another machine's work says nothing of this one's readings.
    coloured = coloured or not snapshot.scope.unrelated
    gutter = _GUTTER if width >= _WIDE else 0
    columns = max(2, width - gutter)
    points = snapshot.points[-2 * columns :]
    first_dot = 2 * columns - len(points)
    values = [value(point) for point in points]
    known = [reading for reading in values if reading is not None and math.isfinite(reading)]
    if not known:
        return Drawing([*[Text()] * ((height - 1) // 2), muted(absent.center(width))], title)
    top = top or round_up(max(known))

    bounds: list[Bound | None] = [None] * columns
    for dot, point in enumerate(points if coloured else (), first_dot):
        bounds[dot // 2] = bounds[dot // 2] or point.bound
    rows = filled([None] * first_dot + values, max(1, height - 1), top)
    runs = [
        (len(text), colour) for text, colour in paint(" " * columns, [COLOURS[bound] for bound in bounds])
    ]
    ends = list(accumulate(length for length, _ in runs))
    labels = {len(rows) - 1: "0", 0: f"{top / unit:,.0f}" if top / unit >= 10 else f"{top / unit:.2g}"}
    lines: list[Spans] = [
        [(f"{labels.get(row, ''):>5} "[-gutter:] if gutter else "", MUTED)]
        + [(marks[end - length : end], colour) for end, (length, colour) in zip(ends, runs, strict=True)]
        for row, marks in enumerate(rows)
    ]
    lines.append([(" " * gutter, ""), *band(bounds)])
    step = (points[-1].t - points[0].t) / (len(points) - 1) if len(points) > 1 else None
    return Drawing(lines, title, f"last {rough(2 * columns * step)} s" if step else "")


def _title(name: str, reading: str, snapshot: Snapshot, width: int, scoped: bool = True) -> Text:
    devices = snapshot.scope.devices
    where = f"  {devices}" if scoped and width >= _WIDE and devices.startswith("GPU") else ""
    name = f"local {name}" if scoped and snapshot.scope.unrelated else name
    if scoped and len(name) + len(reading) + 3 > width:
        name = name.partition(" ")[0]  # A figure must never be cut; its unit tells the rest.
    return Text.assemble((f"{name} ", MUTED), (reading, f"bold {TEXT}"), (where, MUTED))


def _now(snapshot: Snapshot) -> Point:
    return snapshot.points[-1] if snapshot.points else Point(0, None, None, None, None, None)


def speed(snapshot: Snapshot, width: int, height: int) -> Drawing:
    title = _title("tok/s", number(_now(snapshot).tok_s), snapshot, width, scoped=False)
    return _chart(
        snapshot,
        (width, height),
        title,
        lambda point: point.tok_s,
        None,
        "not exposed" if snapshot.model else "no model",
        coloured=True,
    )


def use(snapshot: Snapshot, width: int, height: int) -> Drawing:
    title = _title(snapshot.scope.use_name, whole(_now(snapshot).use_pct, "%"), snapshot, width)
    return _chart(snapshot, (width, height), title, lambda point: point.use_pct, 100, "no reading")


def memory(snapshot: Snapshot, width: int, height: int) -> Drawing:
    scope, used = snapshot.scope, _now(snapshot).memory_bytes
    reading = MISSING if used is None else f"{'≥' * scope.memory_partial}{gib(used)} GiB"
    title = _title(scope.memory_name, reading, snapshot, width)
    return _chart(
        snapshot,
        (width, height),
        title,
        lambda point: point.memory_bytes,
        scope.memory_total_bytes,
        "no reading",
        GIB,
    )


def power(snapshot: Snapshot, width: int, height: int) -> Drawing:
    watts = _now(snapshot).power_w
    at_least = "≥" if snapshot.scope.power_partial and watts is not None else ""
    title = _title("power", at_least + whole(watts, " W"), snapshot, width)
    return _chart(
        snapshot,
        (width, height),
        title,
        lambda point: point.power_w,
        snapshot.scope.power_limit_w,
        "no power sensor",
    )
