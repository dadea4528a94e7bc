"""Choosing among a machine's GPUs."""

from collections.abc import Collection, Iterable

from gputop_llm.core.readings import Gpu

# Cards whose free memory differs by less are equally free, and the less busy one comes first.
_SAME_FREE_BYTES = 256 * 2**20


def only_gpus(gpus: Iterable[Gpu], indices: Collection[int] | None) -> tuple[Gpu, ...]:
    """The cards with these numbers, and their slices; all of them if none is named."""
    return tuple(gpu for gpu in gpus if not indices or gpu.index in indices)


def freest_first(gpus: Iterable[Gpu]) -> list[Gpu]:
    """The cards and MIG slices that can take work and whose free memory is known."""
    usable = [gpu for gpu in gpus if not gpu.fault and not gpu.mig_enabled and gpu.free_bytes is not None]
    ranked: list[Gpu] = []
    while usable:
        most = max(gpu.free_bytes or 0 for gpu in usable)
        equals = [gpu for gpu in usable if most - (gpu.free_bytes or 0) < _SAME_FREE_BYTES]
        ranked.append(min(equals, key=lambda gpu: (gpu.busy_pct or 0, -(gpu.free_bytes or 0))))
        usable.remove(ranked[-1])
    return ranked
