"""The monitor's header, and the charts of the selected GPU."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from gputop_llm.core.folds.history import Point
from gputop_llm.core.readings import Gpu, Host
from gputop_llm.core.text import one_line
from gputop_llm.core.units import GIB, MISSING, number, whole
from gputop_llm.reports.words.devices import gpu_name, memory_text, power_text
from gputop_llm.tui import look
from gputop_llm.tui.drawing import Drawing
from gputop_llm.tui.look import ACCENT, BAD, COLOURS, MUTED, TEXT, Spans
from gputop_llm.tui.monitor.view import Picture
from gputop_llm.tui.panels.draw_charts import Plot, chart_lines, time_span
from gputop_llm.tui.panels.draw_devices import bound_mark

TWO_ROWS_FROM = 18
"""The height from which the charts stand two by two."""
_GAP = 2


class _Chart(NamedTuple):
    name: str
    reading: str
    value: Callable[[Point], float | None]
    top: float | None
    unit: float = 1


def _width(line: Spans) -> int:
    return sum([cell_len(text) for text, _ in line])


def _named(name: str, value: str | None) -> Spans:
    return [(f"{name} ", MUTED), (one_line(value), "")] if value else []


def header(shown: Picture, width: int, height: int) -> Drawing:
    """On a narrow screen the parts on the left give way, from the last."""
    snapshot = shown.snapshot
    host, model = snapshot.sample and snapshot.sample.host, snapshot.model
    parts: list[Spans] = [[("gputop-llm", f"bold {ACCENT}")]]
    if shown.view.paused:
        parts = [[("  PAUSED  ", f"bold reverse {COLOURS['overhead']}")]]
    right: Spans = []
    if host:
        parts.append([(one_line(host.hostname), "bold")] if host.hostname else [])
        parts += [_named("driver", host.driver_version), _named("CUDA", host.cuda_version)]
        right = [("CPU ", MUTED), (whole(host.cpu_pct, "%").rjust(4), ""), ("  ", "")]
        right += _named("RAM", memory_text(host.memory_used_bytes, host.memory_total_bytes))
    if model:
        speed = snapshot.points[-1].tok_s if snapshot.points else None
        parts.append([(one_line(model.name), "bold"), (f" {number(speed)} tok/s" if speed else "", "")])
    room, line = width - _width(right), parts[0]
    for part in filter(None, parts[1:]):
        if _width(line) + _width(part) + 3 <= room:
            line = [*line, ("  ", ""), *part]
    return Drawing([[*line, (" " * max(1, room - _width(line)), ""), *right]])


def _gpu_charts(gpu: Gpu, width: int) -> list[_Chart]:
    """Without SM, the memory controller's load takes its chart."""
    name = "memory controller" if width >= 140 else "mem"
    second = _Chart(name, whole(gpu.memory_busy_pct, "%"), lambda point: point.memory_busy_pct, 100)
    if gpu.sm_pct is not None or gpu.sm_source:
        second = _Chart("SM", whole(gpu.sm_pct, "%"), lambda point: point.sm_pct, 100)
    memory = memory_text(gpu.memory_used_bytes, gpu.memory_total_bytes)
    return [
        _Chart("busy", whole(gpu.busy_pct, "%"), lambda point: point.use_pct, 100),
        second,
        _Chart("VRAM", memory, lambda point: point.memory_bytes, gpu.memory_total_bytes, GIB),
        _Chart("power", power_text(gpu), lambda point: point.power_w, gpu.power_limit_w),
    ]


def _host_charts(host: Host) -> list[_Chart]:
    total_bytes = host.memory_total_bytes
    memory = memory_text(host.memory_used_bytes, total_bytes)
    power = _Chart("power", whole(host.power_w, " W"), lambda point: point.power_w, None)
    return [
        _Chart("CPU", whole(host.cpu_pct, "%"), lambda point: point.use_pct, 100),
        _Chart("RAM", memory, lambda point: point.memory_bytes, total_bytes, GIB),
        *([power] if host.power_w is not None else []),
    ]


def _block(chart: _Chart, points: Sequence[Point], size: tuple[int, int], blocks: bool) -> list[Spans]:
    """Exactly `size`: the name and the reading, over the chart."""
    width, height = size
    plot = Plot(chart.value, chart.top, chart.unit, blocks, ACCENT)
    lines = chart_lines(points, plot, width, height - 1)
    if lines is None:
        lines = [[(" " * width, "")] for _ in range(height - 1)]
        lines[(height - 2) // 2] = [(look.padded("no reading".center(width), width), MUTED)]
    name = f"{chart.name} " if len(chart.name) + len(chart.reading) < width else ""
    style = MUTED if chart.reading == MISSING else f"bold {TEXT}"
    return [[(name, MUTED), (look.padded(chart.reading, width - len(name)), style)], *lines]


def _gpu_title(gpu: Gpu, shown: Picture) -> Text:
    title = Text.assemble((f"GPU {gpu.label}", f"bold {TEXT}"), f"  {gpu_name(gpu)}")
    bound, is_hint = bound_mark(gpu, shown.snapshot)
    if bound != "unknown":
        title.append(f"  {'~' * is_hint}{bound}-bound", COLOURS[bound])
        title.append(" (a hint)" if is_hint else "")
    if gpu.throttle or gpu.fault:
        title.append("  " + one_line(gpu.fault or f"throttled: {', '.join(gpu.throttle or ())}"), BAD)
    return title


def card_charts(shown: Picture, width: int, height: int) -> Drawing:
    """The selected GPU's charts; on a machine without one, the host's."""
    snapshot, gpu = shown.snapshot, shown.gpu
    if gpu:
        points, charts = snapshot.cards.get(gpu.label, ()), _gpu_charts(gpu, width)
        title = _gpu_title(gpu, shown)
    elif snapshot.sample and snapshot.points and snapshot.scope.devices == "CPU":
        points, title = snapshot.points, Text(one_line(snapshot.sample.host.name), f"bold {TEXT}")
        charts = _host_charts(snapshot.sample.host)
    else:
        return Drawing([])
    if height < 3:
        return Drawing([], title)
    across = len(charts)
    if height >= TWO_ROWS_FROM:
        across = 2 if gpu else 1
    down = len(charts) // across
    size = (max(2, (width - _GAP * (across - 1)) // across), height // down)
    drawn = [_block(chart, points, size, shown.view.blocks) for chart in charts]
    lines: list[Spans] = [
        [span for block in drawn[start : start + across] for span in (*block[row], (" " * _GAP, ""))]
        for start in range(0, len(drawn), across)
        for row in range(size[1])
    ]
    return Drawing(lines, title.append(f"  {time_span(points, size[0])}".rstrip()))
