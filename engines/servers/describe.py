"""A served model's shape, and the devices that it is known to run on."""

import contextlib
import math
from pathlib import Path

import psutil
from msgspec.structs import replace

from gputop_llm.core.address import Address
from gputop_llm.core.commands import KV_ELEMENT_BYTES, Load
from gputop_llm.core.errors import Problem
from gputop_llm.core.model import CPU, ELSEWHERE, ModelInfo, Placement, Roofs, Server
from gputop_llm.core.readings import Gpu
from gputop_llm.engines.local.roofs import server_cpu_roofs
from gputop_llm.engines.servers.dialect import Served
from gputop_llm.engines.servers.flags import Flags, count, of_process
from gputop_llm.engines.servers.kinds import dialect_of
from gputop_llm.models.outline import Outline, cached_outline, local_outline, outline_of
from gputop_llm.models.spec import hub_spec
from gputop_llm.models.storage import Report
from gputop_llm.sensors.catalogue import nominal_rates
from gputop_llm.sensors.host import cpu_name
from gputop_llm.sensors.machine_gpus import MachineGpus
from gputop_llm.sensors.server_processes import listener

_NOT_HERE = "The server is not known to run on this machine"
_LEAST_CHUNK = 16


def _model_path(served: Served, server: psutil.Process | None) -> Path | None:
    """A path on another machine names some other file here, unless the server's own sizes confirm it."""
    if not served.source:
        return None
    path = Path(served.source)
    if server and not path.is_absolute():
        with contextlib.suppress(psutil.Error):
            path = server.cwd() / path
    is_trusted = path.is_absolute() and (server or served.bytes)
    return path if is_trusted and (path.is_file() or path.is_dir()) else None


def _outline(served: Served, server: psutil.Process | None) -> Outline | None:
    with contextlib.suppress(Problem, OSError, ValueError):
        if served.header:
            return outline_of(served.model or "", served.header)
        if path := _model_path(served, server):
            found = local_outline(path)
            stored = found.shape.multiplied.bytes + found.shape.lookup.bytes
            return found if not served.bytes or abs(stored / served.bytes - 1) < 0.01 else None
        if spec := hub_spec(served.source or ""):
            return cached_outline(spec)
    return None


def _processes(
    address: Address, served: Served, pid: int | None, gpus: tuple[Gpu, ...]
) -> tuple[psutil.Process | None, list[psutil.Process]]:
    """The server, if it is here and no tunnel, and the processes that run the model, the main one first."""
    dialect = dialect_of(served.kind)
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid) if pid else listener(address.host, address.port)
        if process is None or served.elsewhere:
            return None, []
        if pid or dialect.is_server(process):
            return process, dialect.workers(process, served)
        # An unknown program counts only if it holds a GPU itself: sshd's children may hold one too.
        if any(each.pid == process.pid for gpu in gpus for each in gpu.processes or ()):
            return process, [process]
    return None, []


def _flags(served: Served, processes: list[psutil.Process | None]) -> dict[str, str]:
    """A worker's override its server's, and what the pages say overrides both."""
    flags: dict[str, str] = {}
    for process in filter(None, processes):
        flags |= of_process(dialect_of(served.kind).known_flags, process)
    return flags | dict(served.flags)


def _on_gpus(
    held: dict[Gpu, int | None], layers: int, together: bool, served: Served, load: Load
) -> tuple[Placement, ...]:
    """A layer split is taken to follow the memory held."""
    sizes = [size or 1 for size in held.values()] if all(held.values()) else [1] * len(held)
    places, start = [], 0
    for position, gpu in enumerate(held, 1):
        end = round(layers * sum(sizes[:position]) / sum(sizes))
        own = tuple(range(layers) if together else range(start, end))
        nominal = nominal_rates(gpu, dialect_of(served.kind).fp32_sums)
        roofs = Roofs(nominal, given=load.roofs, note="not measured: the server is using this GPU")
        has_head, share = together or position == len(held), 1 / len(held) if together else 1
        places.append(Placement(gpu.uuid or "", gpu.short_name, own, has_head, roofs, share))
        start = end
    return tuple(places)


def _offloads(flags: Flags, served: Served, outline: Outline | None) -> bool:
    layers = len(outline.shape.layers) if outline else 0
    return dialect_of(served.kind).offloads(flags, layers) or (served.gpu_share or 1) < 0.99


def _with_offloading(
    server: Server, held: dict[Gpu, int | None], flags: Flags, served: Served, outline: Outline | None
) -> Server:
    """Flags about GPU layers mean nothing on a machine with no GPU, so the server must be seen on one."""
    if served.gpu_share:
        return replace(server, offloaded=served.gpu_share < 0.99, gpu_share=served.gpu_share)
    vram = sum(filter(None, held.values()))
    share = vram / outline.shape.multiplied.bytes if vram and outline else 1
    # llama-server leaves layers on the CPU by itself. The others may have the rest on another host.
    if served.kind == "llama-server" and share < 0.9:
        return replace(server, offloaded=True, gpu_share=share)
    uses_gpus = bool(held) or dialect_of(served.kind).splits_tensors
    return replace(server, offloaded=uses_gpus and _offloads(flags, served, outline))


def _cores(worker: psutil.Process) -> tuple[int, int]:
    """The logical CPUs that a server may use, and the physical cores among them."""
    logical = allowed = psutil.cpu_count() or 1
    with contextlib.suppress(psutil.Error, AttributeError):  # macOS has no affinity.
        allowed = len(worker.cpu_affinity())
    return allowed, min(allowed, psutil.cpu_count(logical=False) or logical)


def _why_not_these_gpus(
    held: dict[Gpu, int | None], flags: Flags, served: Served, outline: Outline | None
) -> str | None:
    if _offloads(flags, served, outline):
        return "The server keeps part of the model on the CPU"
    needed = math.prod(count(flags, f"--{way}-parallel-size") or 1 for way in ("tensor", "pipeline"))
    copies = max(count(flags, name) or 1 for name in ("--data-parallel-size", "--attn-dp-size"))
    vram = sum(filter(None, held.values()))
    too_little = vram and outline and vram < 0.9 * outline.shape.multiplied.bytes
    if needed > len(held) or copies > 1 or too_little:
        return "This machine's GPUs hold only part of the model, or several copies"
    return None


def _unplaced(
    address: Address, served: Served, load: Load, outline: Outline | None, flags: Flags
) -> ModelInfo:
    """All that is known of the model wherever it runs."""
    dialect = dialect_of(served.kind)
    layers = tuple(range(len(outline.shape.layers) if outline else 0))
    stated_kv = dialect.kv_element_bytes(flags) if load.kv == "f16" else None
    kv_bytes = stated_kv or KV_ELEMENT_BYTES[load.kv]
    drafter = dialect.drafter(flags) or ("unknown" if served.speculates else None)
    info = ModelInfo(
        name=served.model or address.title,
        format=outline.format if outline else "",
        engine=served.kind,
        engine_title=dialect.title,
        fp32_sums=dialect.fp32_sums,
        engine_version=served.version or "unknown",
        attention="the server's choice",
        context=served.context or 0,
        shape=outline.shape if outline else None,
        placements=(Placement(ELSEWHERE, address.title, layers, True, Roofs(given=load.roofs)),),
        kv_element_bytes=kv_bytes,
        kv_traffic_bytes=kv_bytes,
        engine_reason=f"it answers at {address.title}",
        server=Server(address.root, flags=tuple(flags.items()), drafter=drafter),
    )
    return replace(info, prefill_chunk=max(_LEAST_CHUNK, dialect.prefill_chunk(flags) or info.prefill_chunk))


def describe(
    address: Address, served: Served, load: Load, given: Outline | None, may_measure: bool, report: Report
) -> tuple[ModelInfo, int | None]:
    """And the server's process, if its readings may be taken as the model's."""
    with MachineGpus() as machine:
        gpus, driver = machine.read(), machine.driver_version()
    dialect = dialect_of(served.kind)
    process, workers = _processes(address, served, load.server.pid, gpus)
    outline, flags = given or _outline(served, process), _flags(served, [process, *workers[:1]])
    info = _unplaced(address, served, load, outline, flags)
    assert info.server
    pids, (nowhere,) = tuple(worker.pid for worker in workers), info.placements
    held = {gpu: each.memory_bytes for gpu in gpus for each in gpu.processes or () if each.pid in pids}
    server = _with_offloading(info.server, held, flags, served, outline)

    def elsewhere(why: str) -> tuple[ModelInfo, None]:
        return replace(info, server=replace(server, why_elsewhere=why)), None

    if not served.loaded:
        return elsewhere("The model is not loaded")
    if not workers:
        return elsewhere(_NOT_HERE)
    here = replace(info, server=replace(server, pids=pids))
    if held:
        if why := _why_not_these_gpus(held, flags, served, outline):
            return elsewhere(why)
        together = len(held) > 1 and dialect.splits_layers(flags)
        places = _on_gpus(held, len(nowhere.layers), together, served, load)
        return replace(here, placements=places, tensor_parallel=together, driver=driver), pids[0]
    if not dialect.on_cpu(workers[0], flags, served):
        return elsewhere("The devices that the server uses are not known")
    stated = count(flags, "--threads") or count(flags, "num_thread")
    threads = load.threads or stated or psutil.cpu_count(logical=False) or 1
    roofs = server_cpu_roofs(threads, load, may_measure, report)
    place = replace(nowhere, device=CPU, name=cpu_name(), roofs=roofs)
    cores, physical_cores = _cores(workers[0])
    on_cpu = replace(server, pids=pids, physical_cores=physical_cores)
    return replace(info, server=on_cpu, placements=(place,), threads=threads, cores=cores), pids[0]
