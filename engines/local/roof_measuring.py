"""When a device's roofs are measured, and which measurement is kept."""

import datetime
import os
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from gputop_llm.core.commands import Load
from gputop_llm.core.model import Rates, RoofConditions, Roofs
from gputop_llm.engines.local.roof_cache import FORMAT_VERSION, StoredRoofs, higher_rates, recall, remember
from gputop_llm.models.storage import Report
from gputop_llm.sensors.core_wait import OtherLoad
from gputop_llm.sensors.timing import TimedRates

_LOOK_S = 0.1
_DISTURBED = "measured while other work ran, so they may be low"
_OCCUPIED = "not measured: another process may be using this device; --measure-roofs always does it anyway"


def busy_from() -> float:
    """From this many busy cores on, other work takes a share of the memory's bandwidth that matters."""
    return max(0.5, 0.1 * (os.cpu_count() or 1))


def other_load_now() -> float:
    load = OtherLoad()
    time.sleep(_LOOK_S)
    return load.cores()


def _stored(key: str, rates: Rates, other_cores: float | None, disturbed: bool) -> StoredRoofs:
    usual = rates.usual if isinstance(rates, TimedRates) else Rates()
    conditions = RoofConditions(key, usual, other_cores, disturbed, datetime.date.today().isoformat())
    return StoredRoofs(FORMAT_VERSION, key, Rates(rates.bandwidth, rates.compute), conditions)


class CpuBench(NamedTuple):
    key: str
    name: str
    shared: bool
    """Someone else's work is there, which a measurement would burden."""
    threads: int

    def measure(self) -> StoredRoofs:
        from gputop_llm.sensors.cpu_roofs import measure_cpu_roofs

        load = OtherLoad()
        rates, had_its_cores = measure_cpu_roofs(self.threads)
        others = load.cores()
        return _stored(self.key, rates, round(others, 2), not had_its_cores or others >= busy_from())


class GpuBench(NamedTuple):
    key: str
    name: str
    shared: bool
    rates: Callable[[], Rates]

    def measure(self) -> StoredRoofs:
        return _stored(self.key, self.rates(), None, self.shared)


def _is_disturbed(stored: StoredRoofs) -> bool:
    return bool(stored.conditions and stored.conditions.disturbed)


def _is_outdated(stored: StoredRoofs) -> bool:
    """Whether a run has passed these roofs, or they are disturbed and the machine is now clearly quieter."""
    if stored.exceeded or stored.conditions is None or not stored.conditions.disturbed:
        return stored.exceeded
    return other_load_now() < max(busy_from(), (stored.conditions.other_cores or 0) / 2)


def _combined(old: StoredRoofs, new: StoredRoofs) -> StoredRoofs:
    """Other work only ever lowers a roof, so the higher one stands, with the better conditions."""
    conditions = old.conditions if _is_disturbed(new) and not _is_disturbed(old) else new.conditions
    rates = higher_rates(old.rates, new.rates)
    return replace(new, rates=rates, conditions=conditions, fastest_run=old.fastest_run)


def _roofs(stored: StoredRoofs) -> Roofs:
    conditions = stored.conditions or RoofConditions(stored.device)
    return Roofs(
        measured=stored.rates, note=_DISTURBED if conditions.disturbed else None, conditions=conditions
    )


def measured_roofs(bench: CpuBench | GpuBench, load: Load, report: Report) -> Roofs:
    if load.measure == "never":
        return Roofs(note="not measured: --measure-roofs never")
    old, unasked = recall(StoredRoofs, bench.key), load.measure == "auto"
    if load.measure == "cached":
        return _roofs(old) if old else Roofs(note="not measured: the demo was prepared without them")
    if unasked and old and (bench.shared or not _is_outdated(old)):
        return _roofs(old)
    if unasked and bench.shared:
        return Roofs(note=_OCCUPIED)
    report(f"Measuring the roofs of {bench.name}")
    try:
        new = bench.measure()
    except (RuntimeError, MemoryError) as error:
        traceback.print_exc()
        why = str(error).partition(".")[0][:80] or "too little free memory"
        return _roofs(old) if unasked and old else Roofs(note=f"not measured: {why}")
    if unasked and old:
        new = _combined(old, new)
    # A GPU's nominal roofs serve later runs better than disturbed ones; a CPU has none.
    has_better = isinstance(bench, GpuBench) or (old is not None and not _is_disturbed(old))
    if not (_is_disturbed(new) and has_better):
        remember(new)
    return _roofs(new)
