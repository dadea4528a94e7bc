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
from gputop_llm.engines.servers.kinds import dialect_of
from gputop_llm.models.outline import Outline, cached_outline, local_outline, outline_of
from gputop_llm.models.spec import hub_spec
from gputop_llm.models.storage import Report
from gputop_llm.sensors.catalogue import nominal_rates
from gputop_llm.sensors.host import cpu_name
from gputop_llm.sensors.nvidia.nvml import Nvml
from gputop_llm.sensors.server_processes import count_flag, kind_of, listener

_NOT_HERE = "The server is not known to run on this machine"


def _outline(served: Served, local: bool) -> Outline | None:
    """A path on another machine names some other file here, unless the server's own sizes confirm it."""
    with contextlib.suppress(Problem, OSError, ValueError):
        if served.header:
            return outline_of(served.model or "", served.header)
        source = served.source or ""
        if (
            source.startswith("/")
            and (local or served.bytes)
            and (Path(source).is_file() or Path(source).is_dir())
        ):
            found = local_outline(Path(source))
            stored = found.shape.multiplied.bytes + found.shape.lookup.bytes
            return found if not served.bytes or abs(stored / served.bytes - 1) < 0.01 else None
        if spec := hub_spec(source):
            return cached_outline(spec)
    return None


def _processes(
    address: Address, served: Served, pid: int | None, gpus: tuple[Gpu, ...]
) -> list[psutil.Process]:
    """Those that do the server's work here, the one that listens first; none for a tunnel or a proxy."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid) if pid else listener(address.host, address.port)
        if process is None or served.elsewhere:
            return []
        if pid is None and kind_of(process) is None:
            # An unknown program counts only if it holds a GPU itself: sshd's children may hold one too.
            return [process] * any(each.pid == process.pid for gpu in gpus for each in gpu.processes or ())
        return dialect_of(served.kind).workers(process, served)
    return []


def _on_gpus(
    held: dict[Gpu, int | None], layers: int, words: list[str], served: Served, load: Load
) -> tuple[list[Placement], bool]:
    """And whether they work at once. A layer split is taken to follow the memory held."""
    together = (
        len(held) > 1
        and dialect_of(served.kind).splits_tensors
        and not count_flag(words, "-pp", "--pipeline-parallel-size", "--pp-size")
    )
    sizes = [size or 1 for size in held.values()] if all(held.values()) else [1] * len(held)
    places, start = [], 0
    for position, gpu in enumerate(held, 1):
        end = round(layers * sum(sizes[:position]) / sum(sizes))
        own = tuple(range(layers) if together else range(start, end))
        nominal = nominal_rates(gpu, dialect_of(served.kind).fp32_sums)
        roofs = Roofs(nominal, given=load.roofs, note="not measured: the server is using this GPU")
        places.append(
            Placement(
                gpu.uuid or "",
                gpu.short_name,
                own,
                together or position == len(held),
                roofs,
                1 / len(held) if together else 1,
            )
        )
        start = end
    return places, together


def _only_in_part(
    held: dict[Gpu, int | None], words: list[str], served: Served, outline: Outline | None
) -> bool:
    ways = (
        ("-tp", "--tensor-parallel-size", "--tp-size", "--tp"),
        ("-pp", "--pipeline-parallel-size", "--pp-size"),
    )
    needed = math.prod(count_flag(words, *names) or 1 for names in ways)
    copies = count_flag(words, "-dp", "--data-parallel-size", "--dp-size", "--dp") or 1
    vram = sum(filter(None, held.values()))
    too_little = bool(vram and outline and vram < 0.9 * outline.shape.multiplied.bytes)
    return needed > len(held) or copies > 1 or too_little or (served.gpu_share or 1) < 0.99


def describe(
    address: Address, served: Served, load: Load, given: Outline | None, may_measure: bool, report: Report
) -> tuple[ModelInfo, int | None]:
    """And the server's process, if its readings may be taken as the model's."""
    with Nvml() as nvml:
        gpus, driver = nvml.read(), nvml.driver_version()
    processes = _processes(address, served, load.server.pid, gpus)
    outline = given or _outline(served, bool(processes))
    layers = len(outline.shape.layers) if outline else 0
    elsewhere = Placement(ELSEWHERE, address.title, tuple(range(layers)), True, Roofs(given=load.roofs))
    info = ModelInfo(
        name=served.model or address.title,
        format=outline.format if outline else "",
        engine=served.kind,
        engine_title=dialect_of(served.kind).title,
        fp32_sums=dialect_of(served.kind).fp32_sums,
        engine_version=served.version or "unknown",
        attention="the server's choice",
        context=served.context or 0,
        shape=outline.shape if outline else None,
        placements=(elsewhere,),
        kv_element_bytes=KV_ELEMENT_BYTES[load.kv],
        kv_traffic_bytes=KV_ELEMENT_BYTES[load.kv],
        engine_reason=f"it answers at {address.title}",
        server=Server(address.root, why_elsewhere=_NOT_HERE if served.loaded else "The model is not loaded"),
    )
    words: list[str] = []
    with contextlib.suppress(psutil.Error):
        words = processes[0].cmdline() if processes else []
    pids = tuple(process.pid for process in processes)
    held = {gpu: each.memory_bytes for gpu in gpus for each in gpu.processes or () if each.pid in pids}
    here = Server(address.root, pids)
    if held and _only_in_part(held, words, served, outline):
        why = "This machine's GPUs hold only part of the model, or several copies"
        return replace(info, server=Server(address.root, why_elsewhere=why)), None
    if held:
        places, together = _on_gpus(held, layers, words, served, load)
        return replace(
            info, placements=tuple(places), tensor_parallel=together, driver=driver, server=here
        ), pids[0]
    if processes and dialect_of(served.kind).on_cpu(processes[0], served, words):
        threads = load.threads or count_flag(words, "-t", "--threads") or psutil.cpu_count(logical=False) or 1
        roofs = server_cpu_roofs(threads, load, may_measure, report)
        place = replace(elsewhere, device=CPU, name=cpu_name(), roofs=roofs)
        return replace(info, placements=(place,), threads=threads, server=here), pids[0]
    why = "The devices that the server uses are not known"
    return replace(info, server=Server(address.root, why_elsewhere=why)) if processes else info, None
