"""Whether this process gets the cores that it asks for, and how busy the others keep them."""

import math
import os
import time
from pathlib import Path

import psutil

from gputop_llm.sensors.sysfs import read_text

_TASKS = Path("/proc/self/task")


def usable_cores() -> int:
    """The logical CPUs that affinity and a cgroup's quota allow."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota, _, period = read_text(Path("/sys/fs/cgroup/cpu.max")).partition(" ")
    if quota.isdigit() and period.isdigit():
        cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def _waited_s() -> dict[str, float]:
    """By thread, the seconds that it has spent on a run queue. Empty where the kernel does not say."""
    waited = {}
    for task in _TASKS.glob("*"):
        fields = read_text(task / "schedstat").split()
        if len(fields) == 3 and fields[1].isdigit():
            waited[task.name] = int(fields[1]) / 1e9
    return waited


def _machine_busy_s() -> float:
    times = psutil.cpu_times()
    kinds = ("user", "nice", "system", "irq", "softirq", "steal")
    return sum(float(getattr(times, kind, 0)) for kind in kinds)


class CoreWait:
    """Watches the time from its creation on."""

    def __init__(self) -> None:
        self._waited = _waited_s()
        self._wall, self._cpu = time.perf_counter(), time.process_time()

    def share(self) -> float | None:
        """How much of the time the worst-served thread waited for a core: the rest wait for that one."""
        waited, wall = _waited_s(), time.perf_counter() - self._wall
        if not waited or wall <= 0:
            return None
        worst = max(seconds - self._waited.get(thread, 0) for thread, seconds in waited.items())
        return min(1.0, max(0.0, worst / wall))

    def lost(self, threads: int) -> float:
        """`share`, or where the kernel does not give it, the CPU time that busy threads did not get."""
        had = (time.process_time() - self._cpu) / (time.perf_counter() - self._wall)
        share = self.share()
        return max(0.0, 1 - had / threads) if share is None else share


class OtherLoad:
    """Watches the time from its creation on."""

    def __init__(self) -> None:
        self._wall, self._others = time.perf_counter(), _machine_busy_s() - time.process_time()

    def cores(self) -> float:
        """How many cores other processes kept busy, on average."""
        others = _machine_busy_s() - time.process_time() - self._others
        return max(0.0, others / (time.perf_counter() - self._wall))
