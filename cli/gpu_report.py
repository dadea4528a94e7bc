"""One reading of this machine, as JSON and as text."""

import sys

import msgspec

from gputop_llm.cli.output import print_rows, say
from gputop_llm.core.events import Sample
from gputop_llm.core.readings import Gpu
from gputop_llm.core.units import counted, whole
from gputop_llm.reports.words.devices import gpu_details, gpu_name, memory_text, power_text


def gpu_json(gpu: Gpu) -> dict[str, object]:
    fields: dict[str, object] = msgspec.to_builtins(msgspec.structs.asdict(gpu))
    del fields["nominal"]
    verdict = gpu.counter_verdict
    return fields | {
        "nominal_bandwidth_bytes_s": gpu.nominal.bandwidth,
        "nominal_flops_s": gpu.nominal.compute,
        "bound": verdict.bound,
        "ceiling_fraction": verdict.ceiling_fraction,
    }


def _row(gpu: Gpu) -> str:
    return gpu.fault or (
        f"VRAM {memory_text(gpu.memory_used_bytes, gpu.memory_total_bytes)}  busy "
        f"{whole(gpu.busy_pct, '%')}  "
        f"SM {whole(gpu.sm_pct, '%')}  power {power_text(gpu)}  temp {whole(gpu.temperature_c, ' C')}"
    )


def sample_json(sample: Sample | None) -> dict[str, object]:
    return {
        "gpus": [gpu_json(gpu) for gpu in sample.gpus] if sample else [],
        "host": sample and msgspec.to_builtins(sample.host),
        "no_gpu_reason": sample and sample.no_gpu_reason,
    }


def print_sample(sample: Sample) -> None:
    host = sample.host
    for gpu in sample.gpus:
        say(f"GPU {gpu.label}  {gpu_name(gpu)}", sys.stdout)
        print_rows([("now", _row(gpu)), *gpu_details(gpu)], sys.stdout, indent="  ")
    if sample.no_gpu_reason:
        say(f"No GPU: {sample.no_gpu_reason}.", sys.stdout)
    say(
        f"Host   {host.name}, {counted(host.cores, 'CPU')}  use {whole(host.cpu_pct, '%')}  "
        f"RAM {memory_text(host.memory_used_bytes, host.memory_total_bytes)}  power "
        f"{whole(host.power_w, ' W')}",
        sys.stdout,
    )
