"""The CPU, the RAM and the worker's share of both."""

import math
import os
import platform
import re
import time
from functools import cache
from pathlib import Path

import psutil

from gputop_llm.core.readings import Host
from gputop_llm.core.text import one_line
from gputop_llm.sensors.sysfs import read_text, sysfs_root

POWERCAP = Path("/sys/class/powercap")
# Past this, more threads only queue for the same memory.
_MOST_THREADS = 32


@cache
def _mac_setting(name: str) -> str:
    """A value from macOS's `sysctl`; empty on any other system."""
    if platform.system() != "Darwin":
        return ""
    import subprocess

    try:
        return subprocess.run(["sysctl", "-n", name], capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""


def cpu_name() -> str:
    match = re.search(r"^model name\s*:\s*(.+)$", read_text(Path("/proc/cpuinfo")), re.MULTILINE)
    name = match[1] if match else _mac_setting("machdep.cpu.brand_string") or platform.machine() or "CPU"
    return " ".join(re.sub(r"\((R|TM)\)|\bCPU\b|\d+-Core|Processor|@.*", "", name).split()) or name


def default_threads() -> int:
    """The physical cores this process may use, less one for the interface."""
    logical = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else logical
    cores = math.ceil(allowed * (psutil.cpu_count(logical=False) or logical) / logical)
    fast_cores = _mac_setting("hw.perflevel0.physicalcpu")
    if fast_cores.isdigit():
        cores = int(fast_cores)  # Every step would wait for the efficiency cores.
    quota, _, period = read_text(Path("/sys/fs/cgroup/cpu.max")).partition(" ")
    if quota.isdigit() and period.isdigit():
        cores = min(cores, int(quota) // int(period))
    return max(1, min(cores - 1, _MOST_THREADS))


class PackagePower:
    """CPU package watts from RAPL, which most kernels let only root read."""

    def __init__(self, root: Path = POWERCAP) -> None:
        zones = (
            zone
            for zone in sorted(root.glob("intel-rapl:*"))
            if read_text(zone / "name").startswith("package")
        )
        self._counters = [zone / "energy_uj" for zone in zones if read_text(zone / "energy_uj")]
        self._last: tuple[float, list[int]] | None = None

    @property
    def is_readable(self) -> bool:
        return bool(self._counters)

    def read(self, now: float) -> float | None:
        texts = [read_text(counter) for counter in self._counters]
        if not texts or not all(map(str.isdigit, texts)):
            return None
        last, self._last = self._last, (now, [int(text) for text in texts])
        if last is None or now <= last[0]:
            return None
        used = [after - before for before, after in zip(last[1], self._last[1], strict=True)]
        return sum(used) / 1e6 / (now - last[0]) if min(used) >= 0 else None


class HostSensor:
    def __init__(self, primed: bool = False) -> None:
        """With `primed`, this thread has called `psutil.cpu_percent` already."""
        self._name = cpu_name()
        self._hostname = one_line(platform.node()) or None
        self._power = PackagePower(sysfs_root() / "class/powercap")
        self._worker: psutil.Process | None = None
        self._primed = primed

    @property
    def reads_power(self) -> bool:
        return self._power.is_readable

    def read(self, worker_pid: int | None) -> Host:
        memory, cpu = psutil.virtual_memory(), psutil.cpu_percent()
        # A share of CPU time needs two readings; psutil gives 0 for the first.
        primed, self._primed = self._primed, True
        worker_cpu, worker_memory, mapped = self._read_worker(worker_pid)
        return Host(
            name=self._name,
            cores=os.cpu_count() or 1,
            cpu_pct=cpu if primed else None,
            # The kernel counts mapped weights as available, though the model cannot do without them.
            memory_used_bytes=min(memory.total, memory.total - memory.available + mapped),
            memory_total_bytes=memory.total,
            power_w=self._power.read(time.monotonic()),
            worker_cpu_pct=worker_cpu,
            worker_memory_bytes=worker_memory,
            hostname=self._hostname,
        )

    def _read_worker(self, pid: int | None) -> tuple[float | None, int | None, int]:
        """Its CPU share, its resident bytes, and how many of those are mapped files."""
        if pid is None:
            return None, None, 0
        try:
            is_new = self._worker is None or self._worker.pid != pid
            if self._worker is None or is_new:
                self._worker = psutil.Process(pid)
            cpu, memory = self._worker.cpu_percent(), self._worker.memory_info()
            return None if is_new else cpu, memory.rss, getattr(memory, "shared", 0)
        except psutil.Error:
            return None, None, 0
