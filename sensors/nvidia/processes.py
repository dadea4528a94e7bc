"""The processes on a GPU. Names come from psutil, because NVML's can be garbled."""

from functools import lru_cache

import psutil

from gputop_llm.core.readings import GpuProcess
from gputop_llm.sensors.nvidia.calls import Calls


@lru_cache(maxsize=1024)
def _describe(process: psutil.Process) -> tuple[str, str]:
    """A Process hashes by its PID and start time, so a reused PID is looked up afresh."""
    return process.name(), process.username()


def _name_and_user(pid: int) -> tuple[str | None, str | None]:
    try:
        return _describe(psutil.Process(pid))
    except (psutil.Error, OverflowError, ValueError):
        return None, None  # A host PID seen from a container, or garbage from the driver.


def read_processes(call: Calls, handle: object) -> tuple[GpuProcess, ...] | None:
    found: dict[int, GpuProcess] = {}
    for kind in ("Compute", "MPSCompute", "Graphics"):
        function = f"DeviceGet{kind}RunningProcesses"
        entries = call.newest(function, f"{function}_v2", handle)
        if entries is None and kind == "Compute":
            return None
        for entry in entries or ():
            if entry.pid not in found:
                name, user = _name_and_user(entry.pid)
                found[entry.pid] = GpuProcess(entry.pid, name, user, entry.usedGpuMemory, kind == "Graphics")
    return tuple(found.values())
