"""`gputop-llm gpus`: one report."""

import argparse
import sys

import msgspec

from gputop_llm.cli import options
from gputop_llm.cli.output import print_json, print_rows, say
from gputop_llm.cli.server_options import add_fleet, fleet_sources
from gputop_llm.core.device_text import gpu_details, gpu_name, memory_text, power_text
from gputop_llm.core.events import Sample
from gputop_llm.core.readings import Gpu
from gputop_llm.core.units import counted, whole

_EPILOG = (
    '"busy" is the time with any kernel running. "SM" is true SM activity, which Hopper and newer report.'
)


def main(argv: list[str]) -> int:
    parser = options.Parser("gputop-llm gpus", "Print one report of every GPU and the host.", _EPILOG)
    options.add_json(parser)
    add_fleet(parser, ca_file=True)
    return report(parser.parse_args(argv))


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


def report(args: argparse.Namespace) -> int:
    if sources := fleet_sources(args):
        from gputop_llm.cli.fleet_report import report_fleet

        return report_fleet(sources, args.json)
    from gputop_llm.sensors.sampler import sample_once

    sample = sample_once()
    if args.json:
        print_json(sample_json(sample))
    else:
        print_sample(sample)
    return 0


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
