"""The processes that the NVIDIA driver lists on a GPU, and each one's share of it."""

import math
import time
from collections import defaultdict

from msgspec.structs import replace

from gputop_llm.core.readings import Gpu, GpuProcess
from gputop_llm.sensors.nvidia.calls import Calls
from gputop_llm.sensors.processes import REFRESH_S, ProcessTable


def list_processes(call: Calls, handle: object) -> tuple[GpuProcess, ...] | None:
    """None if the driver will not say. Names are left to the system, since NVML's can be garbled."""
    found: dict[int, GpuProcess] = {}
    for kind in ("Compute", "MPSCompute", "Graphics"):
        function = f"DeviceGet{kind}RunningProcesses"
        entries = call.newest(function, f"{function}_v2", handle)
        if entries is None and kind == "Compute":
            return None
        for entry in entries or ():
            if entry.pid not in found:
                found[entry.pid] = GpuProcess(entry.pid, None, None, entry.usedGpuMemory, kind == "Graphics")
    return tuple(found.values())


def read_processes(call: Calls, handle: object) -> tuple[GpuProcess, ...] | None:
    """One look at a GPU's processes, with what the system knows of each."""
    return ProcessTable().describe([Gpu(0, processes=list_processes(call, handle))])[0].processes


class ProcessShares:
    """The share of the time in which a card ran each process's kernels."""

    def __init__(self, call: Calls, handle: object) -> None:
        self._call, self._handle = call, handle
        self._shares: dict[int, float] = {}
        self._read_t = -math.inf

    def add_to(self, processes: tuple[GpuProcess, ...] | None) -> tuple[GpuProcess, ...] | None:
        if not processes:
            return processes
        if time.monotonic() - self._read_t >= REFRESH_S:
            self._read_t, self._shares = time.monotonic(), self._read([each.pid for each in processes])
        return tuple(replace(each, gpu_pct=self._shares.get(each.pid)) for each in processes)

    def _read(self, pids: list[int]) -> dict[int, float]:
        """The driver leaves out a process that ran nothing. With no samples at all, nothing is known."""
        since_us = int((time.time() - REFRESH_S) * 1e6)
        samples = defaultdict(list)
        for sample in self._call("DeviceGetProcessUtilization", self._handle, since_us) or ():
            if sample.pid and sample.smUtil <= 100:
                samples[sample.pid].append(sample.smUtil)
        means = {pid: sum(values) / len(values) for pid, values in samples.items()}
        return dict.fromkeys(pids, 0.0) | means if means else {}
