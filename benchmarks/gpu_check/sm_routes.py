"""SM activity through DCGM and through CUPTI, against NVML's counters under two known loads."""

import os
import shutil
import time
from collections.abc import Callable

from benchmarks.gpu_check.bench import Bench, torch_process, wait_until
from benchmarks.gpu_check.report import Report
from gputop_llm.core.readings import Gpu
from gputop_llm.core.units import whole
from gputop_llm.engines.local.roofs import find_gpu
from gputop_llm.sensors.nvidia.cupti import cupti_program
from gputop_llm.sensors.nvidia.dcgmi import dcgm_program
from gputop_llm.sensors.nvidia.feed import Program, shared_feed
from gputop_llm.sensors.nvidia.nvml import Nvml
from gputop_llm.sensors.nvidia.sm_reasons import DCGMI_VARIABLE, FIXES

_START_TIMEOUT_S = 20
_SLACK_POINTS = 10
# Each load, and the unit that it must keep at least this busy. A GeForce sums in FP32 at half rate.
_LOADS = {"copy": ("dram_pct", 50), "matmul": ("tensor_pct", 30)}


def compare(report: Report, route: str, load: str, activity: dict[str, float], nvml: Gpu) -> None:
    """With GPM the two must agree. Without it, NVML has only shares of time, which are upper bounds."""
    has_gpm = nvml.sm_source == "GPM"
    if has_gpm:
        references = {"sm_pct": nvml.sm_pct, "dram_pct": nvml.dram_pct, "tensor_pct": nvml.tensor_pct}
    else:
        references = {"sm_pct": nvml.busy_pct, "dram_pct": nvml.memory_busy_pct}
    for field, theirs in references.items():
        ours = activity.get(field)
        excess = None if ours is None or theirs is None else ours - theirs
        passed = excess is not None and (abs(excess) if has_gpm else excess) <= _SLACK_POINTS
        claim = "agrees with GPM" if has_gpm else "is at most NVML's share of time"
        report.check(f"{route}, {load}: {field} {claim}", passed, f"{whole(ours)} and {whole(theirs)}")
    field, least = _LOADS[load]
    loaded = activity.get(field)
    detail = f"{whole(loaded)}; utilization.memory {whole(nvml.memory_busy_pct)}"
    report.check(f"{route}, {load}: {field} is at least {least}", (loaded or 0) >= least, detail, speed=True)


def _check_route(bench: Bench, program: Program, uuid: str, start_load: Callable[[str], None]) -> None:
    with shared_feed(program) as feed, Nvml() as nvml:
        wait_until(lambda: feed.has_reported(uuid) or feed.failure(uuid), _START_TIMEOUT_S)
        failure = feed.failure(uuid)
        if failure in FIXES:
            bench.report.note(f"{feed.name} is not compared", f"{failure}. {FIXES[failure]}")
            return
        if not feed.has_reported(uuid):
            bench.report.check(f"{feed.name} gives readings", False, failure or "it stayed silent")
            return
        # NVML's shares of time look back by up to a second.
        settling_s = 0.2 if bench.toy else 1.5
        for load in _LOADS:
            start_load(load)
            time.sleep(settling_s)
            nvml.read()
            time.sleep(settling_s)
            gpu = next(gpu for gpu in nvml.read() if gpu.uuid == uuid)
            compare(bench.report, feed.name, load, feed.activity(uuid), gpu)


def check(bench: Bench) -> None:
    """A route that this machine lacks or forbids is noted with its fix. Any other trouble fails."""
    with torch_process() as call:
        with Nvml() as nvml:
            gpu = find_gpu(call("with_torch.first_uuid"), nvml.read())
        if gpu is None or gpu.uuid is None or gpu.mig_enabled or gpu.mig_slice is not None:
            bench.report.note("no route is compared", "that needs a whole card that NVML lists")
            return
        programs = [cupti_program([gpu.uuid])]
        dcgmi = shutil.which(os.environ.get(DCGMI_VARIABLE, "dcgmi"))
        if dcgmi:
            # Last, since its host engine may keep the profiler for a while after dcgmi ends.
            programs.append(dcgm_program(dcgmi, [gpu.uuid]))
        else:
            bench.report.note("DCGM is not compared", "dcgmi is not installed")
        for program in programs:
            _check_route(bench, program, gpu.uuid, lambda load: call("with_torch.keep_busy", load, bench.toy))
        call("with_torch.keep_busy", None, bench.toy)
