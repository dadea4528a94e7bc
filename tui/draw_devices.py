"""A row per GPU, the host, and what fills their memory."""

from rich.text import Text

from gputop_llm.core.device_text import (
    gpu_details,
    gpu_name,
    memory_text,
    power_text,
    process_text,
    worker_text,
)
from gputop_llm.core.memory import MemoryUse, memory_use
from gputop_llm.core.model import CPU
from gputop_llm.core.readings import Gpu, Host
from gputop_llm.core.state import Snapshot
from gputop_llm.core.text import one_line
from gputop_llm.core.units import binary, whole
from gputop_llm.tui import look
from gputop_llm.tui.look import GOOD, MUTED, TRACK, cell, muted
from gputop_llm.tui.panel import Drawing

# Each part has a mark of its own, so the bar reads without colour.
_PARTS = (
    ("weights", "weights", "█", GOOD),
    ("kv_used", "KV used", "▓", "#fb923c"),
    ("kv_reserved", "KV reserved", "░", "#fb923c"),
    ("ours_other", "our other", "▒", look.ACCENT),
    ("others", "others", "▚", MUTED),
    ("free", "free", "─", TRACK),
)


def _share(used: int | None, total: int | None) -> float | None:
    return used / total if used is not None and total else None


def _reading(name: str, value: str, width: int) -> Text:
    return Text.assemble(muted(f"{name} "), f"{value:>{width}}")


def _gpu_row(gpu: Gpu, snapshot: Snapshot, width: int, label_width: int, name_width: int) -> Text:
    ours = snapshot.model is not None and gpu.uuid in snapshot.model.gpus
    style = f"bold {GOOD}" if ours else ""
    label = Text(f"{gpu.label:>{label_width}}{'*' if ours else ' '}", style)
    name = Text.assemble(label, cell(Text(gpu_name(gpu), style), name_width))
    if gpu.fault:
        return cell(Text.assemble(name, "  ", (gpu.fault, look.BAD)), width)
    wide = width >= 130
    bar_width = 14 if wide else min(10, width - name.cell_len - 64)
    fill = look.bar(
        _share(gpu.memory_used_bytes, gpu.memory_total_bytes), max(1, bar_width), GOOD if ours else MUTED, "━"
    )
    memory = f"{memory_text(gpu.memory_used_bytes, gpu.memory_total_bytes):>12}"
    hot = Text("!", f"bold {look.BAD}") if gpu.throttle else Text(" ")
    parts = [
        name,
        Text.assemble(muted("VRAM "), *((fill, " ") if bar_width >= 3 else ()), memory),
        _reading("busy", whole(gpu.busy_pct, "%"), 4),
        _reading("SM", whole(gpu.sm_pct, "%"), 4),
        Text.assemble(f"{power_text(gpu):>9}", hot, f"{whole(gpu.temperature_c, ' C'):>5}"),
    ]
    bound = snapshot.gpu_bounds.get(gpu.label, "unknown")
    has_counters = (
        any(other.sm_pct is not None for other in snapshot.sample.gpus) if snapshot.sample else False
    )
    if not wide:
        letter = [Text(look.LETTERS[bound], f"bold {look.COLOURS[bound]}")] if bound != "unknown" else []
        return look.fit([*parts, *letter], width, "  ")
    if has_counters:
        parts += [
            _reading("tensor", whole(gpu.tensor_pct, "%"), 4),
            _reading("DRAM", whole(gpu.dram_pct, "%"), 4),
        ]
        parts.append(cell(look.word(bound) if bound != "unknown" else "", 8))
    parts.append(Text(f"{whole(gpu.sm_clock_mhz, ' MHz'):>9}"))
    notes = [Text(f"throttled: {', '.join(gpu.throttle)}", look.BAD)] if gpu.throttle else []
    notes += [muted(process_text(process)) for process in gpu.processes or ()]
    return cell(Text("  ").join([*parts, Text(", ").join(notes)]), width)


def _host_row(host: Host, snapshot: Snapshot, width: int) -> Text:
    ours = snapshot.model is not None and any(place.device == CPU for place in snapshot.model.placements)
    style = f"bold {GOOD}" if ours else ""
    name = Text(f"CPU{'*' if ours else ' '}", style)
    if width >= 100:
        name.append(f" {one_line(host.name)}", style)
    memory = _reading("RAM", memory_text(host.memory_used_bytes, host.memory_total_bytes), 0)
    parts = [name, _reading("use", whole(host.cpu_pct, "%"), 4), memory]
    if host.power_w is not None:
        parts.append(Text(whole(host.power_w, " W")))
    return look.fit(
        [
            *parts,
            muted(
                worker_text(host, "server" if snapshot.model and snapshot.model.server else "worker") or ""
            ),
        ],
        width,
        "  ",
    )


def _rows(snapshot: Snapshot, gpus: list[Gpu], width: int) -> list[Text]:
    label_width = max((len(gpu.label) for gpu in gpus), default=1)
    name_width = min(
        max((len(gpu_name(gpu)) for gpu in gpus), default=1), max(6, min(28, width - 63 - label_width))
    )
    return [_gpu_row(gpu, snapshot, width, label_width, name_width) for gpu in gpus]


def devices(snapshot: Snapshot, width: int, height: int) -> Drawing:
    """Never more than `height` lines: our GPUs and the faulty ones keep their rows longest."""
    sample = snapshot.sample
    if sample is None:
        return Drawing([muted("Reading the sensors")], "Devices")
    host = _host_row(sample.host, snapshot, width)
    apart = " of this machine, not the server's" if snapshot.model and snapshot.model.elsewhere else ""
    if not sample.gpus:
        return Drawing([host, cell(muted(f"No GPU: {sample.no_gpu_reason}."), width)], f"Devices{apart}")
    ours = snapshot.model.gpus if snapshot.model else ()
    ranked = sorted(sample.gpus, key=lambda gpu: (gpu.uuid not in ours, not gpu.fault))
    kept = ranked[: max(1, height - 1)]
    shown = [gpu for gpu in sample.gpus if gpu in kept]
    title = "GPUs" if len(shown) == len(ranked) else f"{len(shown)} of {len(ranked)} GPUs"
    return Drawing(
        [*_rows(snapshot, shown, width), host],
        title + apart + ("  * the model" if ours else "") + "  F8 for more",
    )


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
    lines = []
    for gpu, row in zip(sample.gpus, _rows(snapshot, list(sample.gpus), min(width, 129)), strict=True):
        lines += [
            row,
            *(Text.assemble("  ", line) for line in look.named_rows(gpu_details(gpu), width - 2)),
            Text(),
        ]
    return Drawing([*lines, _host_row(sample.host, snapshot, width)], "Devices")
