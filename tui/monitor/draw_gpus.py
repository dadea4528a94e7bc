"""The table of GPUs: a row for each, or two to a row when there are many."""

import re
from collections.abc import Sequence
from functools import lru_cache

from rich.cells import cell_len
from rich.text import Text

from gputop_llm.core.folds.history import Point
from gputop_llm.core.gpu_choice import freest_first
from gputop_llm.core.readings import Gpu
from gputop_llm.core.text import one_line
from gputop_llm.core.units import MISSING, gib, whole
from gputop_llm.reports.words.devices import (
    driver_fault_text,
    gpu_name,
    memory_text,
    power_text,
    sm_missing_text,
)
from gputop_llm.tui import look
from gputop_llm.tui.drawing import Drawing
from gputop_llm.tui.look import BAD, COLOURS, GOOD, LETTERS, MUTED, SELECTED, TRACK, Spans, load_colour, share
from gputop_llm.tui.monitor.draw_processes import invitation
from gputop_llm.tui.monitor.table import Column, fitted, heads
from gputop_llm.tui.monitor.view import Picture, window
from gputop_llm.tui.panels.columns import trace
from gputop_llm.tui.panels.draw_devices import bound_mark

SAMPLES_PER_MARK = 10
PAIRED_FROM = 76
"""The width from which two GPUs can share a row."""
_WIDE = 130
_BETWEEN_PAIRS = 2
_ROWS_BEFORE_NOTES = 4
_FIRST_TO_GO = ("clock", "tensor", "DRAM", "bar", "VRAM", "name", "mem", "power", "trace", "SM", "temp")
_HINT_NOTE = "~ marks a hint from the memory controller's load."
_SHORT_HINT_NOTE = "~ is a hint."


@lru_cache(maxsize=8)
def _columns(width: int, label_width: int, name_width: int, has_sm: bool, paired: bool) -> list[Column]:
    """Where no card can give SM, the note says so, and there is no column of dashes."""
    label = Column("label", label_width + 2, False, head=" " * label_width + "#")
    if paired and width < 60:
        tight = [
            Column("free", 4),
            Column("busy", 4),
            Column("trace", 3, False, 12, head=""),
            Column("SM" if has_sm else "mem", 4),
            Column("watts", 4, head="pwr"),
            Column("degrees", 4, head="temp"),
            Column("flags", 3, False, head=""),
        ]
        return fitted([label, *tight], width, 1, ("trace",))
    wide = width >= _WIDE
    limits = Column("limits", 20 if wide else 12 + (not has_sm), False)
    columns = [
        label,
        Column("name", min(name_width, 14 if wide else 8), False, min(name_width, 28 if wide else 14)),
        Column("bar", 8 if wide else 4, False, 20, head="VRAM"),
        Column("VRAM", 13 if wide else 4, head="used"),
        Column("free", 5),
        Column("busy", 4),
        Column("trace", 8 if wide else 5, False, 30 if wide else 20, head=""),
        *([Column("SM", 4)] if has_sm else []),
        *([Column("tensor", 6), Column("DRAM", 4)] if has_sm and wide else []),
        Column("mem", 4),
        Column("power", 11 if wide else 9),
        Column("temp", 5),
        *([Column("clock", 9)] if wide else []),
        limits if width >= 70 else Column("flags", 3, False, head=""),
    ]
    return fitted(columns, width, 2 if wide else 1, _FIRST_TO_GO)


def _busy_means(points: Sequence[Point], marks: int) -> list[float | None]:
    """A mean for each finished group of samples. Groups are fixed, so a trace seldom needs repainting."""
    if not points:
        return []
    end = len(points) - (points[-1].number + 1) % SAMPLES_PER_MARK
    if end <= 0:
        return [points[0].use_pct]
    means: list[float | None] = []
    for stop in range(end, max(0, end - marks * SAMPLES_PER_MARK), -SAMPLES_PER_MARK):
        group = points[max(0, stop - SAMPLES_PER_MARK) : stop]
        known = [point.use_pct for point in group if point.use_pct is not None]
        means.append(sum(known) / len(known) if known else None)
    return means[::-1]


def _limits(gpu: Gpu, shown: Picture, width: int) -> Spans:
    """What holds the card back: the bound or its hint, and the reason for a throttle."""
    bound, is_hint = bound_mark(gpu, shown.snapshot)
    throttle = "!" + one_line(", ".join(gpu.throttle)) if gpu.throttle else ""
    if bound == "unknown":
        return [(look.padded(throttle if width > 3 else throttle[:1], width), BAD)]
    word = "~" * is_hint + bound
    if len(word) + len(throttle) >= width:
        word = "~" * is_hint + LETTERS[bound]
    rest = f" {throttle}" if width > 3 else throttle[:1]
    return [(word, COLOURS[bound]), (look.padded(rest, width - len(word)), BAD)]


def _figure(gpu: Gpu, column: Column) -> tuple[str, str]:
    """The text and colour of a column that holds one reading."""
    match column.name:
        case "VRAM" if column.width > 5:
            return memory_text(gpu.memory_used_bytes, gpu.memory_total_bytes), ""
        case "VRAM":
            return _gib_within(gpu.memory_used_bytes, column.width), ""
        case "free":
            return _gib_within(gpu.free_bytes, column.width), ""
        case "busy":
            return whole(gpu.busy_pct, "%"), load_colour(share(gpu.busy_pct, 100))
        case "power":
            text = power_text(gpu).replace(",", "")
            return text if len(text) <= column.width else whole(gpu.power_w, " W"), ""
        case "watts":
            return f"{whole(gpu.power_w, 'W').replace(',', ''):.4}", ""
        case "temp" | "degrees":
            is_hot = "heat" in (gpu.throttle or ())
            return whole(gpu.temperature_c, " C" if column.name == "temp" else "C"), BAD if is_hot else ""
        case "clock":
            return whole(gpu.sm_clock_mhz, " MHz"), ""
    percents = {"SM": gpu.sm_pct, "tensor": gpu.tensor_pct, "DRAM": gpu.dram_pct, "mem": gpu.memory_busy_pct}
    return whole(percents[column.name], "%"), ""


def _gib_within(size: int | None, width: int) -> str:
    text = gib(size)
    return text if len(text) <= width else text.partition(".")[0]


def _cell(gpu: Gpu, column: Column, shown: Picture) -> Spans:
    match column.name:
        case "bar":
            used = share(gpu.memory_used_bytes, gpu.memory_total_bytes)
            return look.bar_spans(used, column.width, load_colour(used), "━")
        case "trace":
            means = _busy_means(shown.snapshot.cards.get(gpu.label, ()), column.width)
            colour = load_colour(share(means[-1], 100)) if means else MUTED
            return [("·" * (column.width - len(means)), TRACK), (trace(means, 100), colour)]
        case "limits" | "flags":
            return _limits(gpu, shown, column.width)
    text, colour = _figure(gpu, column)
    return [(text.rjust(column.width), MUTED if text == MISSING else colour)]


@lru_cache(maxsize=64)
def _name(name: str, width: int) -> str:
    """Whole words as long as they hold the model's number: `H100` says more than `H100 80G…`."""
    if cell_len(name) > width:
        name = name.removeprefix("MIG ")
    start = re.split(r"[ -](?=[^ -]*$)", name[: width + 1])[0]
    has_number = any(mark.isdigit() for mark in start)
    return look.padded(start if cell_len(name) > width and has_number else name, width)


def _row(gpu: Gpu, columns: list[Column], gap: int, shown: Picture) -> Spans:
    model = shown.snapshot.model
    is_ours, is_selected = model is not None and gpu.uuid in model.gpus, gpu is shown.gpu
    label, *rest = columns
    text = f"{'>' if is_selected else ' '}{gpu.label:>{label.width - 2}}{'*' if is_ours else ' '}"
    if rest and rest[0].name == "name":
        text += " " * gap + _name(gpu_name(gpu), rest.pop(0).width)
    style = f"bold {GOOD}" if is_ours else ""
    if is_selected:
        style = SELECTED if shown.cursor is None else f"bold {look.ACCENT}"
    line: Spans = [(text, style)]
    if gpu.fault:
        room = sum(column.width + gap for column in rest)
        return [*line, (look.padded(" " * gap + one_line(gpu.fault), room), BAD)]
    space = (" " * gap, "")
    for column in rest:
        line += (space, *_cell(gpu, column, shown))
    return line


@lru_cache(maxsize=4)
def _wrapped_note(reason: str, has_hints: bool, width: int, most_lines: int) -> list[Text]:
    text = reason
    if has_hints:
        text += f" {_HINT_NOTE if len(text) + len(_HINT_NOTE) < width else _SHORT_HINT_NOTE}"
    lines = look.wrap(text, width, MUTED) if text else []
    return lines if len(lines) <= most_lines else [look.cell(look.muted(text), width)][:most_lines]


def note_lines(shown: Picture, width: int, most_lines: int = 2) -> list[Text]:
    """A driver's fault; why SM is missing, said once for all the cards; and what a hint is."""
    gpus, sample = shown.gpus, shown.snapshot.sample
    fault = driver_fault_text(sample.host) if sample else None
    reason = " ".join(filter(None, [fault, sm_missing_text(gpus)]))
    has_hints = any(gpu.sm_missing and gpu.memory_load_pct is not None for gpu in gpus)
    return _wrapped_note(reason, has_hints, width, most_lines)


def _title(shown: Picture, listed: int, has_names: bool) -> Text:
    gpus, model = shown.gpus, shown.snapshot.model
    names = {gpu_name(gpu) for gpu in gpus}
    parts = ["GPUs" if listed == len(gpus) else f"{listed} of {len(gpus)} GPUs"]
    if shown.view.only:
        parts.append(f"only {','.join(map(str, shown.view.only))}")
    if model and model.gpus:
        parts.append("* the model")
    if model and model.elsewhere:
        parts[0] += " of this machine, not the server's"
    title = Text("  ".join(parts))
    ranked = freest_first(gpus)
    if len(ranked) > 1:
        title.append("  most free: ").append(f"GPU {ranked[0].label}", f"bold {GOOD}")
    absent = sorted(set(shown.view.only) - {gpu.index for gpu in gpus})
    if absent:
        title.append(f"  there is no GPU {','.join(map(str, absent))}", BAD)
    if not has_names and len(names) == 1:
        title.append(f"  {len(gpus)} x {names.pop()}")
    return title


def _without_gpus(shown: Picture, width: int) -> Drawing:
    sample = shown.snapshot.sample
    if sample is None:
        return Drawing([look.muted("Reading the sensors")], "Devices")
    if sample.gpus:
        wanted = ",".join(map(str, shown.view.only))
        present = ", ".join(dict.fromkeys(str(gpu.index) for gpu in sample.gpus))
        return Drawing(
            look.wrap(f"--only {wanted} names no GPU here. There are: {present}.", width, BAD), "GPUs"
        )
    lines = look.wrap(f"No GPU: {sample.no_gpu_reason}.", width, MUTED)
    return Drawing([*lines, *invitation(shown, width)], "Devices")


def gpu_table(shown: Picture, width: int, height: int) -> Drawing:
    gpus = shown.gpus
    if not gpus:
        return _without_gpus(shown, width)
    least_rows = min(_ROWS_BEFORE_NOTES, (len(gpus) + 1) // 2 if width >= PAIRED_FROM else len(gpus))
    notes = note_lines(shown, width, min(2, max(0, height - 1 - least_rows)))
    room = max(1, height - 1 - len(notes))
    paired = len(gpus) > room and width >= PAIRED_FROM
    row_width = (width - _BETWEEN_PAIRS) // 2 if paired else width
    columns = _columns(
        row_width,
        max(len(gpu.label) for gpu in gpus),
        max(4, *(cell_len(gpu_name(gpu)) for gpu in gpus)),
        any(gpu.sm_pct is not None or gpu.sm_source for gpu in gpus),
        paired,
    )
    gap = 2 if row_width >= _WIDE else 1
    page = window(len(gpus), room * (1 + paired), gpus.index(shown.gpu) if shown.gpu else 0)
    rows, head = [_row(gpus[at], columns, gap, shown) for at in page], heads(columns, gap)
    if paired:
        half, between = (len(rows) + 1) // 2, (" " * _BETWEEN_PAIRS, "")
        rows = [
            [*left, between, *right] for left, right in zip(rows[:half], [*rows[half:], []], strict=False)
        ]
        head = [*head, (" " * (_BETWEEN_PAIRS - gap), ""), *head]
    has_names = any(column.name == "name" for column in columns)
    return Drawing([head, *rows, *notes], _title(shown, len(page), has_names))
