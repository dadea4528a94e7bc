"""The GPUs of other machines, as their exporters last reported them."""

import re
from collections.abc import Callable, Iterable

from msgspec import Struct

from gputop_llm.core.readings import Gpu

# A GPU that has vanished keeps its row, with a growing age, for this long.
FORGET_AFTER_S = 3600
STALE_AFTER_S = 90


class FleetGpu(Struct, frozen=True):
    host: str
    gpu: Gpu
    read_t: float | None
    """When the reading was taken, on our clock; None if the source does not say."""

    def age_s(self, now: float) -> float | None:
        return None if self.read_t is None else max(0.0, now - self.read_t)


class Fleet(Struct, frozen=True):
    gpus: tuple[FleetGpu, ...] = ()
    errors: tuple[str, ...] = ()


class FleetState:
    """The newest reading of every GPU, and the last error of every source."""

    def __init__(self) -> None:
        self._gpus: dict[tuple[str, str | None, str], tuple[float, FleetGpu]] = {}
        self._errors: dict[str, str | None] = {}
        self._view: Fleet | None = None

    def read(self, t: float, source: str, gpus: Iterable[FleetGpu], error: str | None) -> None:
        self._errors[source], self._view = error, None
        for row in gpus:
            # Two sources may report one GPU, under two names for its host.
            key = ("" if row.gpu.uuid else row.host, row.gpu.uuid, row.gpu.label)
            _, known = self._gpus.get(key, (t, row))
            # The energy counter always moves, so the same value is the same reading served again.
            is_repeat = known.gpu == row.gpu and row.gpu.energy_j is not None
            is_older = (known.read_t or 0) > (row.read_t or t)
            self._gpus[key] = (t, known if is_repeat or is_older else row)
        self._gpus = {key: seen for key, seen in self._gpus.items() if t - seen[0] < FORGET_AFTER_S}

    def view(self) -> Fleet | None:
        if self._errors and self._view is None:
            rows = sorted((row for _, row in self._gpus.values()), key=_natural_order)
            self._view = Fleet(tuple(rows), tuple(filter(None, self._errors.values())))
        return self._view


def _natural_order(row: FleetGpu) -> tuple[str, int, int]:
    """A sort key by host, GPU and slice, which puts node2 before node10."""
    padded_host = re.sub(r"\d+", lambda digits: digits[0].zfill(12), row.host)
    return padded_host, row.gpu.index, row.gpu.mig_slice or 0


SORTS: dict[str, Callable[[FleetGpu], float | None]] = {
    "host": lambda row: None,
    "VRAM": lambda row: row.gpu.memory_used_bytes,
    "busy": lambda row: row.gpu.busy_pct,
    "SM": lambda row: row.gpu.sm_pct,
    "tensor": lambda row: row.gpu.tensor_pct,
    "DRAM": lambda row: row.gpu.dram_pct,
    "power": lambda row: row.gpu.power_w,
    "temp": lambda row: row.gpu.temperature_c,
    "age": lambda row: None if row.read_t is None else -row.read_t,
}


def ordered(fleet: Fleet, by: str, reverse: bool = False, grouped: bool = True) -> list[FleetGpu]:
    """Sort by a column, largest first and missing last. `grouped` moves a host's GPUs up to its first."""
    value = SORTS[by]
    rows = list(reversed(fleet.gpus) if reverse and by == "host" else fleet.gpus)
    rows.sort(key=lambda row: (value(row) is None, (value(row) or 0) * (1 if reverse else -1)))
    if grouped:
        ranks = {host: rank for rank, host in enumerate(dict.fromkeys(row.host for row in rows))}
        rows.sort(key=lambda row: ranks[row.host])
    return rows
