"""Giving each device of a loaded model its identity and its roofs."""

import os
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gputop_llm.core.commands import Load
from gputop_llm.core.engines import engine_spec
from gputop_llm.core.model import CPU, ModelInfo, Placement, Rates, Roofs, accumulates_in_fp32
from gputop_llm.core.readings import Gpu
from gputop_llm.engines.local.roof_measuring import CpuBench, GpuBench, measured_roofs
from gputop_llm.engines.setup.installing import install_command
from gputop_llm.models.storage import Report
from gputop_llm.sensors.catalogue import nominal_rates
from gputop_llm.sensors.core_wait import usable_cores
from gputop_llm.sensors.host import cpu_name
from gputop_llm.sensors.machine_gpus import MachineGpus

if TYPE_CHECKING:
    from gputop_llm.engines.engine import BasicEngine

_IDLE_BUSY_PCT = 10
# Less than a CUDA context with a model in it.
_EMPTY_BYTES = 700 * 2**20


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


def _cpu_roofs(threads: int, load: Load, report: Report, shared: bool = False) -> Roofs:
    # More threads than cores would only wait for one another, and hide what the cores can do.
    threads = min(threads, usable_cores())
    key = f"{cpu_name()}, {threads} threads, numpy {version('numpy')}"
    return measured_roofs(CpuBench(key, cpu_name(), shared, threads), load, report)


def server_cpu_roofs(threads: int, load: Load, may_measure: bool, report: Report) -> Roofs:
    """Merely watching a server never burdens its CPU with a measurement."""
    if not (find_spec("numpy") and find_spec("threadpoolctl")):
        install = install_command("numpy", "threadpoolctl")
        return Roofs(given=load.roofs, note=f"not measured: it takes `{install}`")
    return replace(_cpu_roofs(threads, load, report, shared=not may_measure), given=load.roofs)


def with_roofs(
    engine: "BasicEngine", load: Load, gpus_before: tuple[Gpu, ...], report: Report
) -> tuple[Placement, ...]:
    info = engine.info
    fp32_sums = info.fp32_sums or accumulates_in_fp32(info.engine, info.format)
    with MachineGpus() as machine:
        gpus, driver = machine.read(), machine.driver_version()

    def complete(place: Placement) -> Placement:
        if place.device == CPU:
            roofs = _cpu_roofs(info.threads or 1, load, report)
            if info.prefill_threads:  # Arithmetic binds passes over several tokens, which run on these.
                compute = _cpu_roofs(info.prefill_threads, load, report).measured.compute
                roofs = replace(roofs, measured=replace(roofs.measured, compute=compute))
            return replace(place, roofs=roofs if info.gpus else replace(roofs, given=load.roofs))
        gpu = find_gpu(place.device, gpus)
        uuid, name = (gpu.uuid or place.device, gpu.short_name) if gpu else (place.device, place.name)
        key = f"{name} {uuid}, driver {driver}, limit {gpu.power_limit_w if gpu else None} W, {info.engine}"
        if fp32_sums:
            key += ", FP32 sums"
        shared = _has_company(gpu, next((old for old in gpus_before if old.uuid == uuid), None))
        bench = GpuBench(key, name, shared, partial(engine.measure_gpu, place.device))
        if engine_spec(info.engine).in_process:
            roofs = measured_roofs(bench, load, report)
        else:
            roofs = Roofs(note=f"not measured: {info.title} runs nothing but the model")
        nominal = nominal_rates(gpu, fp32_sums) if gpu else Rates()
        return replace(place, device=uuid, name=name, roofs=replace(roofs, nominal=nominal, given=load.roofs))

    return tuple(map(complete, info.placements))


def with_evidence(
    engine: "BasicEngine", load: Load, gpus_before: tuple[Gpu, ...], report: Report
) -> ModelInfo:
    """The model with its devices' roofs and, where counting cannot decide, its short probe."""
    from gputop_llm.engines.local.short_probe import short_probe

    placements = with_roofs(engine, load, gpus_before, report)
    info = replace(engine.info, placements=placements, cores=usable_cores())
    if not engine_spec(info.engine).in_process:
        return info
    shared = False
    if info.gpus:
        with MachineGpus() as machine:
            now, before = ({gpu.uuid: gpu for gpu in gpus} for gpus in (machine.read(), gpus_before))
        shared = any(_has_company(now.get(uuid), before.get(uuid)) for uuid in info.gpus)
    return replace(info, probe=short_probe(engine, info, load, shared, report))
