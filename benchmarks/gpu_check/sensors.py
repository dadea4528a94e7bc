"""Our readings against nvidia-smi's, and the measured roofs against the nominal ones."""

import csv
import subprocess

from benchmarks.gpu_check.bench import Bench, isolated
from gputop_llm.core.units import decimal
from gputop_llm.engines.local.roofs import find_gpu
from gputop_llm.sensors.sampler import sample_once

_MIB = 2**20
# nvidia-smi's name: ours, our units per one of theirs, and how far a reading may move between looks.
_READINGS = {
    "memory.used": ("memory_used_bytes", _MIB, 16),
    "memory.total": ("memory_total_bytes", _MIB, 1),
    "utilization.gpu": ("busy_pct", 1, 10),
    "power.draw": ("power_w", 1, 15),
    "enforced.power.limit": ("power_limit_w", 1, 1),
    "temperature.gpu": ("temperature_c", 1, 2),
    "clocks.sm": ("sm_clock_mhz", 1, 100),
    "clocks.mem": ("memory_clock_mhz", 1, 100),
    "clocks.max.sm": ("sm_clock_max_mhz", 1, 0),
    "clocks.max.mem": ("memory_clock_max_mhz", 1, 0),
}


def _nvidia_smi() -> list[dict[str, str]]:
    columns = ["uuid", "name", *_READINGS]
    command = ["nvidia-smi", f"--query-gpu={','.join(columns)}", "--format=csv,noheader,nounits"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    return list(csv.DictReader(lines, columns, skipinitialspace=True))


def check(bench: Bench) -> None:
    report = bench.report
    before, theirs, after = sample_once(), _nvidia_smi(), sample_once()
    listed = {gpu.uuid for gpu in after.gpus if gpu.mig_slice is None}
    report.check(
        "the same GPUs as nvidia-smi",
        bool(listed) and listed == {row["uuid"] for row in theirs},
        f"{len(listed)} and {len(theirs)}",
    )
    for row in theirs:
        first, last = (
            next(gpu for gpu in sample.gpus if gpu.uuid == row["uuid"]) for sample in (before, after)
        )
        report.check(f"GPU {last.index} name", last.name == row["name"], f"{last.name} and {row['name']}")
        for column, (field, unit, slack) in _READINGS.items():
            ours = [value / unit for gpu in (first, last) if (value := getattr(gpu, field)) is not None]
            if row[column].replace(".", "").isdigit():
                agrees = bool(ours) and min(ours) - slack <= float(row[column]) <= max(ours) + slack
            else:
                agrees = not ours
            shown = " then ".join(f"{value:g}" for value in ours) or "missing"
            report.check(f"GPU {last.index} {column}", agrees, f"ours {shown}, nvidia-smi {row[column]}")
        report.note(f"GPU {last.index} in full", last)

    uuid, measured = isolated("with_torch.roofs")
    gpu = find_gpu(uuid, after.gpus)
    report.check("CUDA's first GPU is found by UUID", gpu is not None, uuid)
    for roof, unit in (("bandwidth", "B/s"), ("compute", "FLOP/s")):
        rate, nominal = getattr(measured, roof), getattr(gpu.nominal, roof) if gpu else None
        detail = f"measured {decimal(rate, unit)}, nominal {decimal(nominal, unit)}"
        if nominal:
            report.check(
                f"{roof} roof is 50 to 120% of nominal", 0.5 <= rate / nominal <= 1.2, detail, speed=True
            )
        else:
            report.note(f"{roof} roof", detail)
