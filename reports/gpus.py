"""This machine's readings as JSON and as text."""

from typing import TYPE_CHECKING

import msgspec

from gputop_llm.core.events import Sample
from gputop_llm.core.readings import Gpu
from gputop_llm.core.text import one_line, printable
from gputop_llm.core.units import binary, counted, duration, whole
from gputop_llm.reports.formats import Json, aligned, labelled
from gputop_llm.reports.words.devices import gpu_details, gpu_name, memory_text, power_text

if TYPE_CHECKING:
    from gputop_llm.core.folds.usage import Usage


def gpu_json(gpu: Gpu) -> Json:
    fields: Json = msgspec.to_builtins(msgspec.structs.asdict(gpu))
    del fields["nominal"]
    verdict = gpu.counter_verdict
    return fields | {
        "nominal_bandwidth_bytes_s": gpu.nominal.bandwidth,
        "nominal_flops_s": gpu.nominal.compute,
        "bound": verdict.bound,
        "ceiling_fraction": verdict.ceiling_fraction,
    }


def sample_json(sample: Sample | None) -> Json:
    return {
        "gpus": [gpu_json(gpu) for gpu in sample.gpus] if sample else [],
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
    lines.append(
        f"Host   {host.name}, {counted(host.cores, 'CPU')}  use {whole(host.cpu_pct, '%')}  "
        f"RAM {memory_text(host.memory_used_bytes, host.memory_total_bytes)}  "
        f"power {whole(host.power_w, ' W')}"
    )
    return printable("\n".join(lines))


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
