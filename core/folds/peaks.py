"""Memory by the sensors' readings: what our process holds, and how full the GPUs became before a failure."""

from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.model import CPU, ModelInfo, Placement
from gputop_llm.core.readings import sum_of_all
from gputop_llm.core.units import binary


def device_memory(
    sample: ev.Sample | None, pid: int | None, model: ModelInfo, place: Placement
) -> tuple[int | None, int | None, int | None]:
    """A device's used and total memory, and the part that our process holds."""
    if sample is None:
        return None, None, None
    if place.device == CPU:
        host = sample.host
        return host.memory_used_bytes, host.memory_total_bytes, host.worker_memory_bytes
    for gpu in sample.gpus:
        if gpu.uuid == place.device:
            ours = gpu.split_processes(pid, model.server_pids)[0]
            return gpu.memory_used_bytes, gpu.memory_total_bytes, ours.memory_bytes if ours else None
    return None, None, None


def held_bytes(model: ModelInfo | None, sample: ev.Sample, pid: int | None) -> int | None:
    """What our process holds on all the model's devices."""
    if model is None:
        return None
    total = sum_of_all(device_memory(sample, pid, model, place)[2] for place in model.placements)
    return None if total is None else round(total)


def higher(first: int | None, second: int | None) -> int | None:
    """The higher of two readings, either of which may be missing."""
    return max(filter(None, (first, second)), default=None)


class VramPeaks:
    """The fullest that each GPU was seen since this was made, whoever held the memory."""

    def __init__(self) -> None:
        self._first: dict[str, int] = {}
        self._peak: dict[str, int] = {}
        self._total: dict[str, int] = {}

    def add(self, sample: ev.Sample) -> None:
        for gpu in sample.gpus:
            if gpu.uuid and gpu.memory_used_bytes is not None and gpu.memory_total_bytes:
                self._first.setdefault(gpu.uuid, gpu.memory_used_bytes)
                self._peak[gpu.uuid] = max(self._peak.get(gpu.uuid, 0), gpu.memory_used_bytes)
                self._total[gpu.uuid] = gpu.memory_total_bytes

    def explain(self, failure: ev.Failed, model: ModelInfo | None) -> ev.Failed:
        """Ends a message about running out of VRAM with the sampled peak and torch's own."""
        if not failure.out_of_vram:
            return failure
        figures = []
        if gpus := self._gpus_in_use(model):
            peak, total = (sum(sizes[uuid] for uuid in gpus) for sizes in (self._peak, self._total))
            figures.append(f"{binary(peak)} of {binary(total)} sampled, for all processes")
        if failure.torch_peak_bytes:
            figures.append(f"at least {binary(failure.torch_peak_bytes)} held by torch, by its own count")
        if not figures:
            return failure
        # The path of a log stays last, where it is easy to copy.
        text, mark, log = failure.message.partition(" Log: ")
        return replace(failure, message=f"{text} Peak VRAM: {'; '.join(figures)}.{mark}{log}")

    def _gpus_in_use(self, model: ModelInfo | None) -> list[str]:
        """Until a model has loaded, its GPUs are taken to be the only one there is, or those that filled."""
        if model:
            return list(model.gpus) if all(uuid in self._peak for uuid in model.gpus) else []
        return [uuid for uuid, peak in self._peak.items() if peak > self._first[uuid] or len(self._peak) == 1]
