"""Giving each device of a loaded model its identity and its roofs."""

import contextlib
import hashlib
import os
import traceback
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from gputop_llm.core.commands import Load
from gputop_llm.core.model import CPU, Placement, Rates, Roofs, accumulates_in_fp32
from gputop_llm.core.readings import Gpu
from gputop_llm.engines.setup.installing import install_command
from gputop_llm.models.storage import Report, cache_dir, locked, writing
from gputop_llm.sensors.catalogue import nominal_rates
from gputop_llm.sensors.host import cpu_name
from gputop_llm.sensors.nvidia.nvml import Nvml

if TYPE_CHECKING:
    from gputop_llm.engines.engine import Engine

FORMAT_VERSION = 1
_IDLE_BUSY_PCT = 10
# Less than a CUDA context with a model in it.
_EMPTY_BYTES = 700 * 2**20
_DISTURBED = "measured while other work used the CPU, so they may be low; not cached"
_OCCUPIED = "not measured: another process may be using this device; --measure-roofs always does it anyway"


class StoredRoofs(msgspec.Struct):
    version: int
    device: str
    rates: Rates


def _cache_file(key: str) -> Path:
    return cache_dir() / "roofs" / f"{hashlib.sha256(key.encode()).hexdigest()[:16]}.json"


def _recall(key: str) -> Rates | None:
    with contextlib.suppress(OSError, ValueError):
        stored = msgspec.json.decode(_cache_file(key).read_bytes(), type=StoredRoofs)
        if (stored.version, stored.device) == (FORMAT_VERSION, key):
            return stored.rates
    return None


def _remember(key: str, rates: Rates, report: Report) -> None:
    file = _cache_file(key)
    # A read-only home costs only a new measurement next time.
    with contextlib.suppress(OSError), locked(file, report), writing(file) as partial_file:
        partial_file.write_bytes(msgspec.json.encode(StoredRoofs(FORMAT_VERSION, key, rates)))


def find_gpu(device: str, gpus: tuple[Gpu, ...]) -> Gpu | None:
    """The reading of the GPU that an engine names by UUID or PCI address; under MIG, of our slice."""

    def bare(uuid: str | None) -> str:
        return (uuid or "").lower().removeprefix("gpu-").removeprefix("mig-")

    gpu = next((g for g in gpus if bare(g.uuid) == bare(device) or g.pci == device.partition(".")[0]), None)
    if gpu is None or not gpu.mig_enabled:
        return gpu
    slices = [part for part in gpus if part.index == gpu.index and part.mig_slice is not None]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")[0]
    ours = (
        [part for part in slices if any(process.pid == os.getpid() for process in part.processes or ())]
        or [part for part in slices if visible.startswith("MIG-") and (part.uuid or "").startswith(visible)]
        or slices
    )
    # The whole card's roofs are never right for a slice.
    return ours[0] if len(ours) == 1 else replace(gpu, nominal=Rates())


def _has_company(now: Gpu | None, before: Gpu | None) -> bool:
    """True unless the driver shows that we are alone on it. `before` was read before our model loaded."""
    if now is None or before is None or (before.busy_pct or 0) > _IDLE_BUSY_PCT:
        return True
    if any(not process.graphics for process in now.processes or ()):
        return bool(now.split_processes(os.getpid())[1])
    # Not even we are listed, as in some containers: only memory can tell.
    return before.memory_used_bytes is None or before.memory_used_bytes > _EMPTY_BYTES


def _measure_cpu(threads: int) -> tuple[Rates, str | None]:
    from gputop_llm.sensors.cpu_roofs import measure_cpu_roofs

    rates, undisturbed = measure_cpu_roofs(threads)
    return rates, None if undisturbed else _DISTURBED


def _measured(
    key: str,
    name: str,
    measure: Callable[[], tuple[Rates, str | None]],
    shared: bool,
    load: Load,
    report: Report,
) -> Roofs:
    if load.measure == "never":
        return Roofs(note="not measured: --measure-roofs never")
    if load.measure == "auto" and (rates := _recall(key)):
        return Roofs(measured=rates)
    if load.measure == "auto" and shared:
        return Roofs(note=_OCCUPIED)
    report(f"Measuring the roofs of {name}")
    try:
        rates, doubt = measure()
    except (RuntimeError, MemoryError) as error:
        traceback.print_exc()
        return Roofs(note=f"not measured: {str(error).partition('.')[0][:80] or 'too little free memory'}")
    doubt = doubt or ("measured beside another process; not cached" if shared else None)
    if doubt is None:
        _remember(key, rates, report)
    return Roofs(measured=rates, note=doubt)


def _cpu_roofs(threads: int, load: Load, report: Report, shared: bool = False) -> Roofs:
    key = f"{cpu_name()}, {threads} threads, numpy {version('numpy')}"
    return _measured(key, cpu_name(), partial(_measure_cpu, threads), shared, load, report)


def server_cpu_roofs(threads: int, load: Load, may_measure: bool, report: Report) -> Roofs:
    """Merely watching a server never burdens its CPU with a measurement."""
    if not (find_spec("numpy") and find_spec("threadpoolctl")):
        install = install_command("numpy", "threadpoolctl")
        return Roofs(given=load.roofs, note=f"not measured: it takes `{install}`")
    return replace(_cpu_roofs(threads, load, report, shared=not may_measure), given=load.roofs)


def with_roofs(
    engine: "Engine", load: Load, gpus_before: tuple[Gpu, ...], report: Report
) -> tuple[Placement, ...]:
    info = engine.info
    fp32_sums = info.fp32_sums or accumulates_in_fp32(info.engine, info.format)
    with Nvml() as nvml:
        gpus, driver = nvml.read(), nvml.driver_version()

    def complete(place: Placement) -> Placement:
        if place.device == CPU:
            roofs = _cpu_roofs(info.threads or 1, load, report)
            return replace(place, roofs=roofs if info.gpus else replace(roofs, given=load.roofs))
        gpu = find_gpu(place.device, gpus)
        uuid, name = (gpu.uuid or place.device, gpu.short_name) if gpu else (place.device, place.name)
        key = f"{name} {uuid}, driver {driver}, limit {gpu.power_limit_w if gpu else None} W, {info.engine}"
        if fp32_sums:
            key += ", FP32 sums"
        shared = _has_company(gpu, next((old for old in gpus_before if old.uuid == uuid), None))
        roofs = _measured(key, name, lambda: (engine.measure_gpu(place.device), None), shared, load, report)
        nominal = nominal_rates(gpu, fp32_sums) if gpu else Rates()
        return replace(place, device=uuid, name=name, roofs=replace(roofs, nominal=nominal, given=load.roofs))

    return tuple(map(complete, info.placements))
