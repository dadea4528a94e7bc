"""This machine's readings as JSON and as text."""

import textwrap
from typing import TYPE_CHECKING

import msgspec

from gputop_llm.core.readings import Gpu, GpuProcess
from gputop_llm.core.sample import Sample
from gputop_llm.core.text import one_line, printable
from gputop_llm.core.units import MISSING, binary, counted, duration, gib, whole
from gputop_llm.reports.formats import Json, aligned, labelled
from gputop_llm.reports.words.devices import (
    bound_text,
    driver_fault_text,
    gpu_details,
    gpu_name,
    memory_text,
    power_text,
    sm_missing_text,
)

if TYPE_CHECKING:
    from gputop_llm.core.folds.usage import Usage

_COLUMNS = ["GPU", "name", "VRAM GiB", "free", "busy", "SM", "mem", "power W", "temp", "procs", "bound"]
_SHORTEST_NAME = 8


def _process_json(process: GpuProcess) -> Json:
    fields: Json = msgspec.to_builtins(msgspec.structs.asdict(process))
    del fields["start_mark"]
    return fields


def gpu_json(gpu: Gpu, commands: bool = False) -> Json:
    """Command lines are left out unless asked for, since results are stored and passed on."""
    if not commands:
        gpu = gpu.without_commands()
    fields: Json = msgspec.to_builtins(msgspec.structs.asdict(gpu))
    del fields["nominal"]
    verdict = gpu.counter_verdict
    return fields | {
        "processes": None if gpu.processes is None else list(map(_process_json, gpu.processes)),
        "memory_free_bytes": gpu.free_bytes,
        "bound_hint": None if gpu.bound_hint == "unknown" else gpu.bound_hint,
        "nominal_bandwidth_bytes_s": gpu.nominal.bandwidth,
        "nominal_flops_s": gpu.nominal.compute,
        "bound": verdict.bound,
        "ceiling_fraction": verdict.ceiling_fraction,
    }


def sample_json(sample: Sample | None, commands: bool = False) -> Json:
    return {
        "gpus": [gpu_json(gpu, commands) for gpu in sample.gpus] if sample else [],
        "host": sample and msgspec.to_builtins(sample.host),
        "no_gpu_reason": sample and sample.no_gpu_reason,
    }


def _summary(gpu: Gpu) -> str:
    return gpu.fault or (
        f"VRAM {memory_text(gpu.memory_used_bytes, gpu.memory_total_bytes)}  "
        f"busy {whole(gpu.busy_pct, '%')}  SM {whole(gpu.sm_pct, '%')}  "
        f"power {power_text(gpu)}  temp {whole(gpu.temperature_c, ' C')}"
    )


def sample_text(sample: Sample, width: int) -> str:
    host, lines = sample.host, []
    for gpu in sample.gpus:
        lines.append(f"GPU {gpu.label}  {gpu_name(gpu)}")
        lines += labelled([("now", _summary(gpu)), *gpu_details(gpu)], width, indent="  ")
    if sample.no_gpu_reason:
        lines.append(f"No GPU: {sample.no_gpu_reason}.")
    lines += filter(None, [driver_fault_text(sample.host)])
    lines.append(
        f"Host   {host.name}, {counted(host.cores, 'CPU')}  use {whole(host.cpu_pct, '%')}  "
        f"RAM {memory_text(host.memory_used_bytes, host.memory_total_bytes)}  "
        f"power {whole(host.power_w, ' W')}"
    )
    return printable("\n".join(lines))


def _table_row(gpu: Gpu) -> list[str]:
    if gpu.fault:
        return [gpu.label, gpu_name(gpu), *[""] * (len(_COLUMNS) - 2)]
    return [
        gpu.label,
        gpu_name(gpu),
        memory_text(gpu.memory_used_bytes, gpu.memory_total_bytes).removesuffix(" GiB"),
        gib(gpu.free_bytes),
        *(whole(pct, "%") for pct in (gpu.busy_pct, gpu.sm_pct, gpu.memory_busy_pct)),
        power_text(gpu).removesuffix(" W"),
        whole(gpu.temperature_c, " C"),
        str(len(gpu.processes))
        if gpu.processes or (gpu.processes == () and not gpu.processes_note)
        else MISSING,
        bound_text(gpu),
    ]


def _table_notes(sample: Sample) -> list[str]:
    gpus = sample.gpus
    throttled: dict[str, list[str]] = {}
    for gpu in gpus:
        if gpu.throttle:
            throttled.setdefault(" and ".join(gpu.throttle), []).append(gpu.label)
    notes = [f"Throttled by {reason}: GPU {', '.join(labels)}." for reason, labels in throttled.items()]
    if any(gpu.bound_hint != "unknown" for gpu in gpus):
        notes.append("~ marks a hint, from the memory controller's load (mem).")
    return [*notes, *filter(None, [sm_missing_text(gpus), driver_fault_text(sample.host)])]


def sample_table(sample: Sample, width: int) -> str:
    """A line for each GPU, under one for the host. Names are cut to fit the width."""
    if not sample.gpus:
        return sample_text(sample, width)
    rows = [list(_COLUMNS), *map(_table_row, sample.gpus)]
    excess = max(map(len, aligned(rows, left=2))) - width
    name_width = max(_SHORTEST_NAME, max(len(row[1]) for row in rows) - max(0, excess))
    for row in rows:
        row[1] = row[1][:name_width]
    header, *lines = aligned(rows, left=2)
    lines = [
        f"{line}  {gpu.fault}" if gpu.fault else line for gpu, line in zip(sample.gpus, lines, strict=True)
    ]
    host = sample.host
    facts = [
        host.hostname,
        host.driver_version and f"driver {host.driver_version}",
        host.cuda_version and f"CUDA {host.cuda_version}",
        f"CPU {whole(host.cpu_pct, '%')}",
        f"RAM {memory_text(host.memory_used_bytes, host.memory_total_bytes)}",
    ]
    notes = [textwrap.fill(note, width) for note in _table_notes(sample)]
    return printable("\n".join(["  ".join(filter(None, facts)), header, *lines, *notes]))


def usage_json(usage: "Usage") -> Json:
    fields: Json = msgspec.to_builtins(usage)
    return fields


def usage_text(usage: "Usage") -> str:
    if not usage.gpus:
        return f"No GPU: {usage.no_gpu_reason}."
    rows = [
        [f"over {duration(usage.seconds)}", "energy", "mean power", "peak power", "peak memory", "mean SM"]
    ]
    for gpu in usage.gpus:
        power = (whole(watts, " W") for watts in (gpu.mean_power_w, gpu.peak_power_w))
        name = one_line(f"{gpu.index} {gpu.name or 'GPU'}")
        energy, sm = whole(gpu.energy_j, " J"), whole(gpu.mean_sm_pct, "%")
        rows.append([name, energy, *power, binary(gpu.peak_memory_bytes), sm])
    return "\n".join(aligned(rows))
