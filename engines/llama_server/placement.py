"""Which device llama-server gave each layer, worked out from the log of its loading."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from gputop_llm.core.model import CPU, ELSEWHERE, Placement
from gputop_llm.core.readings import Gpu
from gputop_llm.core.text import one_line

# Older builds give no id.
_DEVICE = re.compile(
    r": using device (\S+) \((.*?)\)(?: \((unknown id|[^()\s]*[\d:][^()\s]*)\))? - (\d+) MiB free"
)
_OFFLOADED = re.compile(r"offloaded (\d+)/(\d+) layers to GPU")
_PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d")
_NOT_ONE_LOCAL_GPU = re.compile(r"RPC|Meta\b")
# Looked for in a device's backend and description together.
_VENDOR_WORDS = {
    "NVIDIA": ("cuda", "nvidia"),
    "AMD": ("rocm", "amd", "radeon"),
    "Intel": ("intel",),
    "Apple": ("apple",),
}


class LoggedGpu(NamedTuple):
    backend: str
    name: str
    address: str
    free_mib: int


def read_placements(
    log: str, layer_count: int, split: Sequence[float] | None, gpus: Sequence[Gpu], cpu_name: str
) -> tuple[Placement, ...]:
    """`split` is what --tensor-split was given. A GPU is named by the UUID that it has in `gpus`."""
    used = [
        LoggedGpu(backend, one_line(name), address.lower(), int(free))
        for backend, name, address, free in dict.fromkeys(_DEVICE.findall(log))
    ]
    owners = _owners(log, used, split, layer_count)
    if owners is None:
        return (Placement(ELSEWHERE, "an unknown device", tuple(range(layer_count)), head=True),)
    *layer_owners, head_owner = owners
    placements = []
    for owner in dict.fromkeys(owners):
        device, name = (_identify(owner, gpus), owner.name) if owner else (CPU, cpu_name)
        layers = tuple(layer for layer, each in enumerate(layer_owners[:layer_count]) if each == owner)
        placements.append(Placement(device, name, layers, head=owner == head_owner))
    return tuple(placements)


def _owners(
    log: str, used: list[LoggedGpu], split: Sequence[float] | None, layer_count: int
) -> list[LoggedGpu | None] | None:
    """The GPU of each layer and then of the head, with None for the CPU. None if the log does not tell."""
    if "model buffer size" not in log or any(_NOT_ONE_LOCAL_GPU.match(gpu.backend) for gpu in used):
        return None
    counts = _OFFLOADED.search(log)
    if not used:
        has_gpu_buffers = re.search(r": +(?!CPU|AMX|BLAS|\w+_Host)\S+ model buffer size", log)
        return None if has_gpu_buffers else [None] * (layer_count + 1)
    if counts is None:
        return None
    offloaded, total = int(counts[1]), int(counts[2])
    # Recent builds offload the head first; older ones only once every layer is on a GPU.
    head_stays = 0 if "offloading output layer" in log else 1
    on_gpus = _deal_layers(offloaded, used, split)
    return [*[None] * (total - offloaded - head_stays), *on_gpus, *[None] * head_stays]


def _deal_layers(count: int, used: list[LoggedGpu], split: Sequence[float] | None) -> list[LoggedGpu]:
    """llama.cpp's rule: consecutive layers, in proportion to the split or else to the free memory."""
    shares = list(split or ())[: len(used)]
    if not any(shares):
        shares = [max(1, gpu.free_mib) for gpu in used]
    ends = [running / sum(shares) for running in accumulate(shares)]
    return [used[bisect_right(ends, layer / count)] for layer in range(count)]


def _identify(logged: LoggedGpu, gpus: Sequence[Gpu]) -> str:
    """Its PCI address. Metal and SYCL give none: then the UUID of the only card that it can be."""
    if _PCI_ADDRESS.fullmatch(logged.address):
        return logged.address
    said = f"{logged.backend} {logged.name}".lower()
    candidates = [
        gpu
        for gpu in gpus
        if gpu.mig_slice is None and any(word in said for word in _VENDOR_WORDS.get(gpu.vendor, ()))
    ]
    if len(candidates) > 1:
        candidates = [gpu for gpu in candidates if _model_numbers(gpu.short_name) & _model_numbers(said)]
    return (candidates[0].uuid if len(candidates) == 1 else None) or logged.backend


def _model_numbers(name: str) -> set[str]:
    return set(re.findall(r"\b[a-z]*\d{3,}[a-z]*\b", name.lower()))
