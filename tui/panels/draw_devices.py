"""A row per GPU, the host, and what fills their memory."""

from rich.cells import cell_len
from rich.text import Text

from gputop_llm.core.folds.memory import MemoryUse, memory_use
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.model import CPU
from gputop_llm.core.readings import Gpu, Host
from gputop_llm.core.roofline.verdict import Bound
from gputop_llm.core.text import one_line
from gputop_llm.core.units import binary, whole
from gputop_llm.reports.words.devices import (
    gpu_details,
    gpu_name,
    memory_text,
    power_text,
    process_text,
    sm_missing_text,
    worker_text,
)
from gputop_llm.tui import look
from gputop_llm.tui.drawing import Drawing
from gputop_llm.tui.look import GOOD, MUTED, TRACK, Spans, cell, muted

# Each part has a mark of its own, so the bar reads without colour.
_PARTS = (
    ("weights", "weights", "█", GOOD),
    ("kv_used", "KV used", "▓", look.WARM),
    ("kv_reserved", "KV reserved", "░", look.WARM),
    ("ours_other", "our other", "▒", look.ACCENT),
    ("others", "others", "▚", MUTED),
    ("free", "free", "─", TRACK),
)


def bound_mark(gpu: Gpu, snapshot: Snapshot) -> tuple[Bound, bool]:
    """The counters' verdict, or else the memory controller's; and whether it is that mere hint."""
    bound = snapshot.gpu_bounds.get(gpu.label, "unknown")
    return (bound, False) if bound != "unknown" else (gpu.bound_hint, True)


def _fitted(parts: list[Spans], width: int) -> Spans:
    """As many of the parts, in order, as the width holds whole."""
    line, used = parts[0], sum(cell_len(text) for text, _ in parts[0])
    for part in parts[1:]:
        used += 2 + sum([len(text) for text, _ in part])
        if used > width:
            break
        line += [("  ", ""), *part]
    return line


def _reading(name: str, value: str, width: int = 4) -> Spans:
    return [(f"{name} ", MUTED), (value.rjust(width), "")]


def _gpu_row(
    gpu: Gpu, snapshot: Snapshot, width: int, label_width: int, name_width: int, counters: bool
) -> Spans:
    ours = snapshot.model is not None and gpu.uuid in snapshot.model.gpus
    label = f"{gpu.label:>{label_width}}{'*' if ours else ' '}"
    name: Spans = [(label + look.padded(gpu_name(gpu), name_width), f"bold {GOOD}" if ours else "")]
    left = width - len(label) - name_width
    if gpu.fault:
        return [*name, (look.padded(f"  {one_line(gpu.fault)}", left), look.BAD)]
    wide, narrow = width >= 130, width < 70
    bar_width, share = (
        14 if wide else min(10, left - 65),
        look.share(gpu.memory_used_bytes, gpu.memory_total_bytes),
    )
    fill: Spans = (
        [*look.bar_spans(share, bar_width, look.load_colour(share), "━"), (" ", "")] if bar_width >= 3 else []
    )
    memory = f"{memory_text(gpu.memory_used_bytes, gpu.memory_total_bytes):>12}"
    parts: list[Spans] = [
        name,
        [("" if narrow else "VRAM ", MUTED), *fill, (memory, "")],
        _reading("busy", whole(gpu.busy_pct, "%")),
        _reading("SM", whole(gpu.sm_pct, "%")),
        [
            (f"{power_text(gpu):>9}", ""),
            ("!" if gpu.throttle else " ", f"bold {look.BAD}"),
            (f"{whole(gpu.temperature_c, ' C'):>5}", ""),
        ],
    ]
    bound, is_hint = bound_mark(gpu, snapshot)
    tilde = "~" if is_hint else ""
    if not wide:
        letter: Spans = [(tilde + look.LETTERS[bound], f"bold {look.COLOURS[bound]}")]
        return _fitted(parts if bound == "unknown" else [*parts, letter], width)
    parts.append(_reading("mem", whole(gpu.memory_busy_pct, "%")))
    if counters:
        parts += [_reading("tensor", whole(gpu.tensor_pct, "%")), _reading("DRAM", whole(gpu.dram_pct, "%"))]
    parts.append([(f"{'' if bound == 'unknown' else tilde + bound:<8}", look.COLOURS[bound])])
    line = _fitted([*parts, [(f"{whole(gpu.sm_clock_mhz, ' MHz'):>9}", "")]], width)
    room = width - sum([len(text) for text, _ in line[1:]]) - len(label) - name_width
    notes = (
        [f"throttled: {', '.join(gpu.throttle)}"]
        if gpu.throttle
        else list(map(process_text, gpu.processes or ()))
    )
    return [
        *line,
        (
            look.padded(f"  {one_line(', '.join(notes))}", room) if room > 4 else "",
            look.BAD if gpu.throttle else MUTED,
        ),
    ]


def _host_row(host: Host, snapshot: Snapshot, width: int) -> Spans:
    model = snapshot.model
    ours = model is not None and any(place.device == CPU for place in model.placements)
    name = f"CPU{'*' if ours else ' '}" + (f" {one_line(host.name)}" if width >= 100 else "")
    parts: list[Spans] = [[(name, f"bold {GOOD}" if ours else "")], _reading("use", whole(host.cpu_pct, "%"))]
    parts.append(_reading("RAM", memory_text(host.memory_used_bytes, host.memory_total_bytes)))
    if host.power_w is not None:
        parts.append([(whole(host.power_w, " W"), "")])
    return _fitted(
        [*parts, [(worker_text(host, "server" if model and model.server else "worker") or "", MUTED)]], width
    )


def _rows(snapshot: Snapshot, gpus: list[Gpu], width: int) -> list[Spans]:
    label_width = max((len(gpu.label) for gpu in gpus), default=1)
    name_width = min(
        max((len(gpu_name(gpu)) for gpu in gpus), default=1), max(6, min(28, width - 64 - label_width))
    )
    counters = any(gpu.sm_pct is not None for gpu in gpus)
    return [_gpu_row(gpu, snapshot, width, label_width, name_width, counters) for gpu in gpus]


def devices(snapshot: Snapshot, width: int, height: int) -> Drawing:
    """Never more than `height` lines: our GPUs and the faulty ones keep their rows longest."""
    sample = snapshot.sample
    if sample is None:
        return Drawing([muted("Reading the sensors")], "Devices")
    host = _host_row(sample.host, snapshot, width)
    apart = " of this machine, not the server's" if snapshot.model and snapshot.model.elsewhere else ""
    if not sample.gpus:
        lines: list[Text | Spans] = [host, cell(muted(f"No GPU: {sample.no_gpu_reason}."), width)]
        return Drawing(lines[:height], f"Devices{apart}")
    ours = snapshot.model.gpus if snapshot.model else ()
    ranked = sorted(sample.gpus, key=lambda gpu: (gpu.uuid not in ours, not gpu.fault))
    kept = ranked[: max(1, height - 1)]
    shown = sorted(kept, key=lambda gpu: (gpu.index, gpu.mig_slice is not None, gpu.mig_slice))
    title = "GPUs" if len(shown) == len(ranked) else f"{len(shown)} of {len(ranked)} GPUs"
    title += apart + ("  * the model" if ours else "")
    reason = sm_missing_text(sample.gpus)
    if reason:
        title += f"  {reason}" if len(title) + len(reason) + 4 <= width else "  F8 says why there is no SM"
    return Drawing([*_rows(snapshot, shown, width), host][:height], title)


def _stacked_bar(use: MemoryUse, width: int) -> Text:
    sizes = [getattr(use, field) or 0 for field, *_ in _PARTS]
    # Whatever exists gets a cell; the largest part pays for the rounding.
    cells = [max(round(width * size / (sum(sizes) or 1)), size > 0) for size in sizes]
    cells[cells.index(max(cells))] += width - sum(cells)
    return Text.assemble(
        *((mark * count, colour) for (*_, mark, colour), count in zip(_PARTS, cells, strict=True))
    )


def memory(snapshot: Snapshot, width: int, height: int) -> Drawing:
    uses = memory_use(snapshot)
    if not uses:
        served = snapshot.model and snapshot.model.server
        return Drawing(
            [
                muted(
                    "A server does not say what fills its memory."
                    if served
                    else "Shown once a model is loaded."
                )
            ],
            "Memory",
        )
    name_width = min(12, max(len(use.name) for use in uses)) + 1
    lines = [
        Text.assemble(cell(use.name, name_width - 1), " ", _stacked_bar(use, width - name_width))
        for use in uses
    ]
    entries = []
    for field, name, mark, colour in _PARTS:
        sizes = [getattr(use, field) for use in uses]
        total = None if None in sizes else sum(sizes)
        entries.append(Text.assemble((mark, colour), muted(f" {name} "), binary(total)))
    per_line = max(1, min(3, width // 23))
    for start in range(0, len(entries), per_line):
        lines.append(
            Text.assemble(*(cell(entry, width // per_line) for entry in entries[start : start + per_line]))
        )
    return Drawing(lines, Text.assemble("Memory", muted("  weights and KV are counted")))


def device_details(snapshot: Snapshot, width: int, height: int) -> Drawing:
    sample = snapshot.sample
    if sample is None or not sample.gpus:
        return devices(snapshot, width, height)
    lines: list[Text | Spans] = []
    for gpu, row in zip(sample.gpus, _rows(snapshot, list(sample.gpus), min(width, 129)), strict=True):
        lines += [
            row,
            *(Text.assemble("  ", line) for line in look.named_rows(gpu_details(gpu), width - 2)),
            Text(),
        ]
    reason = sm_missing_text(sample.gpus)
    notes = look.wrap(reason, width, MUTED) if reason else []
    return Drawing([*notes, *lines, _host_row(sample.host, snapshot, width)], "Devices")
