"""The processes on AMD and Intel cards: from each open file's DRM statistics, and from ROCm's own list."""

import contextlib
import math
import os
import time
from collections import Counter, defaultdict
from pathlib import Path

from gputop_llm.core.readings import GpuProcess
from gputop_llm.sensors.processes import REFRESH_S
from gputop_llm.sensors.sysfs import read_count, read_pairs, sysfs_root

PROC = Path("/proc")
# Looking through every process's open files is the costly part.
_RESCAN_S = 10.0
_UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_OWN_MEMORY = ("drm-memory-vram", "drm-total-vram", "drm-total-vram0", "drm-total-local0")
_SHARED_MEMORY = ("drm-memory-gtt", "drm-total-gtt", "drm-total-system0")
_DRAWING, _COMPUTING = ("gfx", "render", "rcs"), ("compute", "ccs")
_DESKTOP_CLIENT_BYTES = 256 * 2**20
_ONLY_OURS = "other users' processes are listed only for root"


def _amount(statistics: dict[str, str], *names: str) -> int | None:
    """The first of these that is there, from text such as `4096 KiB` or `120 ns`."""
    for name in names:
        number, _, unit = statistics.get(name, "").partition(" ")
        if number.isdecimal():
            return int(number) * _UNITS.get(unit, 1)
    return None


class _Use:
    """One process's running totals on one card, summed over its clients."""

    def __init__(self) -> None:
        self.own_bytes: int | None = None
        self.shared_bytes = 0
        self.work: Counter[str] = Counter()
        self.clocks: dict[str, float] = {}
        """Per engine, the total that `work` would have reached had it never rested."""
        self.is_rocm = False
        self.share_pct: float | None = None

    def add_client(self, statistics: dict[str, str], now: float) -> None:
        own = _amount(statistics, *_OWN_MEMORY)
        if own is not None:
            self.own_bytes = (self.own_bytes or 0) + own
        self.shared_bytes += _amount(statistics, *_SHARED_MEMORY) or 0
        for engine in (*_DRAWING, *_COMPUTING):
            work = _amount(statistics, f"drm-engine-{engine}", f"drm-cycles-{engine}")
            if work is not None:
                clock = _amount(statistics, f"drm-total-cycles-{engine}") or now * 1e9
                self.work[engine] += work
                self.clocks[engine] = clock * (_amount(statistics, f"drm-engine-capacity-{engine}") or 1)

    def compare_with(self, earlier: "_Use") -> None:
        """Its share is that of its busiest engine. A total that fell has lost a client, and says nothing."""
        shares = [
            100 * (self.work[engine] - earlier.work[engine]) / (clock - earlier.clocks[engine])
            for engine, clock in self.clocks.items()
            if clock > earlier.clocks.get(engine, math.inf)
        ]
        self.share_pct = round(max(shares), 1) if shares and min(shares) >= 0 else None

    def as_process(self, pid: int, unified: bool) -> GpuProcess:
        memory = (self.own_bytes or 0) + self.shared_bytes if unified else self.own_bytes
        drawn, computed = (sum(self.work[name] for name in names) for names in (_DRAWING, _COMPUTING))
        is_small_and_idle = not computed and (memory or 0) < _DESKTOP_CLIENT_BYTES
        graphics = not self.is_rocm and (drawn > computed or is_small_and_idle)
        # ROCm's work bypasses the engine counters.
        return GpuProcess(pid, None, None, memory, graphics, gpu_pct=None if self.is_rocm else self.share_pct)


def _rocm_slots() -> dict[int, str]:
    """The PCI address of each GPU, by ROCm's id for it."""
    slots = {}
    for node in (sysfs_root() / "class/kfd/kfd/topology/nodes").glob("*"):
        gpu_id, properties = read_count(node / "gpu_id"), read_pairs(node / "properties", " ")
        location, domain = _amount(properties, "location_id"), _amount(properties, "domain") or 0
        if gpu_id and location is not None:
            # The function is left out: the partitions of an MI300 count up in it.
            slots[gpu_id] = f"{domain:04x}:{location >> 8:02x}:{location >> 3 & 31:02x}.0"
    return slots


class Clients:
    """Shared by a source's cards, so that the processes are looked through once for all."""

    def __init__(self) -> None:
        self._files: list[tuple[int, Path]] = []
        self._rocm_slots: dict[int, str] = {}
        self._uses: dict[tuple[str, int], _Use] = {}
        self._scanned_t = self._read_t = -math.inf
        self._some_denied = False

    def on_card(self, slot: str, unified: bool) -> tuple[tuple[GpuProcess, ...], str | None]:
        """The processes on a card, and why there may be more."""
        now = time.monotonic()
        if now - self._scanned_t >= _RESCAN_S:
            self._scan()
            self._scanned_t = now
        if now - self._read_t >= REFRESH_S:
            self._read(now)
            self._read_t = now
        processes = (use.as_process(pid, unified) for (at, pid), use in self._uses.items() if at == slot)
        return tuple(processes), _ONLY_OURS if self._some_denied else None

    def _scan(self) -> None:
        self._files, self._some_denied, self._rocm_slots = [], False, _rocm_slots()
        for folder in PROC.glob("[0-9]*"):
            try:
                self._files += ((int(folder.name), folder / "fdinfo" / fd) for fd in _drm_files(folder))
            except PermissionError:
                self._some_denied = True
            except OSError:
                continue  # It has ended.

    def _read(self, now: float) -> None:
        uses: defaultdict[tuple[str, int], _Use] = defaultdict(_Use)
        seen = set()
        for pid, file in self._files:
            statistics = read_pairs(file, ":")
            slot, client = statistics.get("drm-pdev"), statistics.get("drm-client-id")
            # A duplicated or inherited descriptor repeats its client.
            if slot and (slot, client) not in seen:
                seen.add((slot, client))
                uses[slot, pid].add_client(statistics, now)
        for key in uses.keys() & self._uses.keys():
            uses[key].compare_with(self._uses[key])
        for (slot, pid), held in self._rocm_bytes().items():
            use = uses[slot, pid]
            use.is_rocm, use.own_bytes = True, max(held, use.own_bytes or 0)
        self._uses = dict(uses)

    def _rocm_bytes(self) -> Counter[tuple[str, int]]:
        held: Counter[tuple[str, int]] = Counter()
        with contextlib.suppress(OSError):
            for folder in (sysfs_root() / "class/kfd/kfd/proc").glob("[0-9]*"):
                for gpu_id, slot in self._rocm_slots.items():
                    held[slot, int(folder.name)] += read_count(folder / f"vram_{gpu_id}") or 0
        return +held  # ROCm lists a process under every GPU, with 0 for those that it leaves alone.


def _drm_files(process_folder: Path) -> list[str]:
    """The numbers of the descriptors with which a process holds a GPU open."""
    numbers = []
    with os.scandir(process_folder / "fd") as entries:
        for entry in entries:
            with contextlib.suppress(FileNotFoundError):
                if os.readlink(entry).startswith("/dev/dri/"):  # noqa: PTH115
                    numbers.append(entry.name)
    return numbers
