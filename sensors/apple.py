"""The GPU of an Apple silicon Mac, from what `ioreg` prints. Apple documents none of these keys."""

import math
import shutil
import time
from typing import Any

import psutil
from msgspec.structs import replace

from gputop_llm.core.model import Rates
from gputop_llm.core.readings import Gpu
from gputop_llm.core.text import one_line
from gputop_llm.sensors.catalogue import card_named
from gputop_llm.sensors.source import GpuDevice, GpuSource

_IOREG = ("ioreg", "-r", "-d", "1", "-c", "IOAccelerator", "-a")
_TIMEOUT_S = 5
# Each reading starts a process.
_SHORTEST_GAP_S = 1.0


def _read_accelerator() -> dict[str, Any]:
    """Empty on a Mac with another maker's GPU, and if ioreg fails."""
    import plistlib
    import subprocess
    from xml.parsers.expat import ExpatError

    try:
        printed = subprocess.run(_IOREG, stdin=subprocess.DEVNULL, capture_output=True, timeout=_TIMEOUT_S)
        entries = plistlib.loads(printed.stdout)
    except (OSError, ValueError, ExpatError, subprocess.TimeoutExpired):
        return {}
    return next((entry for entry in entries if str(entry.get("model")).startswith("Apple")), {})


def _count(entry: dict[str, Any], key: str, most: float = math.inf) -> int | None:
    value = entry.get(key)
    return value if isinstance(value, int) and 0 <= value <= most else None


class AppleGpu(GpuDevice):
    def __init__(self, entry: dict[str, Any]) -> None:
        cores = _count(entry, "gpu-core-count")
        name = one_line(f"{entry['model']} {cores}-core" if cores else entry["model"])
        card = card_named(name.removeprefix("Apple "))
        identity = Gpu(
            0,
            "APPLE-0",
            name,
            memory_total_bytes=psutil.virtual_memory().total,
            unified_memory=True,
            nominal=card.rates if card else Rates(),
            vendor="Apple",
            sm_missing="macOS does not report it",
        )
        super().__init__(identity)
        self._entry, self._read_t = entry, time.monotonic()

    def read(self) -> list[Gpu]:
        if time.monotonic() - self._read_t >= _SHORTEST_GAP_S:
            self._entry, self._read_t = _read_accelerator(), time.monotonic()
        statistics = self._entry.get("PerformanceStatistics", {})
        reading = replace(
            self._identity,
            busy_pct=_count(statistics, "Device Utilization %", most=100),
            memory_used_bytes=_count(statistics, "In use system memory"),
            memory_free_bytes=psutil.virtual_memory().available,
        )
        return [reading]


class AppleIoreg(GpuSource):
    vendor = "Apple"

    def find_devices(self) -> list[AppleGpu] | str:
        if not shutil.which("ioreg"):
            return ""
        entry = _read_accelerator()
        return [AppleGpu(entry)] if entry else "ioreg lists no Apple GPU"
