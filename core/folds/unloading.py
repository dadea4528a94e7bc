"""The memory that unloading the model would give back."""

from gputop_llm.core.folds.state import Snapshot


def freed_by_unloading(snapshot: Snapshot) -> tuple[int, int]:
    """Bytes of RAM and of VRAM, at most: where our share of a device is unknown, all that is used counts."""
    model, sample = snapshot.model, snapshot.sample
    if model is None or model.server or sample is None:
        return 0, 0
    vram = 0
    for gpu in sample.gpus:
        if gpu.uuid in model.gpus:
            ours, _ = gpu.split_processes(snapshot.worker_pid)
            vram += (ours.memory_bytes if ours else None) or gpu.memory_used_bytes or 0
    return sample.host.worker_memory_bytes or sample.host.memory_used_bytes or 0, vram
