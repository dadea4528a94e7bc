"""Asking the estimator, before anything is downloaded or loaded, whether the model has room."""

import os
from collections.abc import Callable

import psutil

from gputop_llm.core.commands import DEFAULT_CONTEXT, Load
from gputop_llm.core.errors import NoRoom, Problem
from gputop_llm.core.fit.footprint import Footprint, Job, Sizer
from gputop_llm.core.readings import Gpu
from gputop_llm.core.units import gib
from gputop_llm.engines.choice import Choice
from gputop_llm.models.formats.gguf_header import GgufHeader
from gputop_llm.models.outline import read_outline


def _visible_devices() -> list[str]:
    return [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]


def free_vram(gpus: tuple[Gpu, ...]) -> list[int]:
    """Of the cards that CUDA may use. Empty where that cannot be told, as under MIG."""
    cards = [gpu for gpu in gpus if gpu.mig_slice is None and not gpu.fault]
    if visible := _visible_devices():
        cards = [
            gpu for gpu in cards if str(gpu.index) in visible or (gpu.uuid or "").startswith(tuple(visible))
        ]
    if any(gpu.mig_enabled or gpu.memory_total_bytes is None for gpu in cards):
        return []
    return [(gpu.memory_total_bytes or 0) - (gpu.memory_used_bytes or 0) for gpu in cards]


def free_slice_memory(gpus: tuple[Gpu, ...]) -> list[int]:
    """Of the MIG slice that CUDA uses. Empty unless CUDA_VISIBLE_DEVICES names it, or it is the only one."""
    slices = [gpu for gpu in gpus if gpu.mig_slice is not None]
    if visible := _visible_devices():
        slices = [gpu for gpu in slices if (gpu.uuid or "").startswith(visible[0])]
    elif any(gpu.mig_slice is None and not gpu.mig_enabled for gpu in gpus):
        return []
    if len(slices) != 1 or slices[0].memory_total_bytes is None:
        return []
    return [slices[0].memory_total_bytes - (slices[0].memory_used_bytes or 0)]


def best_cards(sizer: Sizer, job: Job, free: list[int], on_cpu: bool) -> tuple[int, int]:
    """How many cards to use, and their free bytes. One with no room for its own buffers adds nothing."""
    choices = [(count, sum(sorted(free)[-count:])) for count in range(1, len(free) + 1)]
    return max(choices, key=lambda choice: choice[1] - sizer.footprint(job, choice[0], on_cpu).total)


def sizes_text(job: Job, use: Footprint) -> str:
    batch = f" and a batch of {job.batch:,}" if job.batch > 1 else ""
    return (
        f"With a context of {job.context:,}{batch} it takes ~{gib(use.total)} GiB "
        f"(weights {gib(use.weights)}, KV cache {gib(use.kv)})"
    )


def _llama_uses_gpu() -> bool:
    import llama_cpp

    return bool(llama_cpp.llama_supports_gpu_offload())


def check_room(
    load: Load, quant: str | None, gpus: tuple[Gpu, ...], choose: Callable[[str, str | None], Choice]
) -> None:
    """Raises NoRoom. Any other fault is left for the load itself to explain."""
    try:
        outline = read_outline(load.model)
        if isinstance(outline.headers, GgufHeader):
            engine = choose("GGUF", None).engine
        else:
            engine = choose("F16" if quant else outline.format, quant).engine
    except (Problem, OSError):
        return
    on_cpu = engine == "llamacpp" and (load.gpu_layers == 0 or not _llama_uses_gpu())
    free = [psutil.virtual_memory().available] if on_cpu else free_vram(gpus)
    if not free or (load.gpu_layers and not on_cpu):
        return
    context = load.context or min(DEFAULT_CONTEXT, outline.shape.trained_context or DEFAULT_CONTEXT)
    job, sizer = Job(context, kv=load.kv, engine=engine), Sizer(outline.shape)
    count, room = best_cards(sizer, job, free, on_cpu)
    use = sizer.footprint(job, count, on_cpu)
    if use.total > room:
        longest = sizer.longest_context(job, count, room, on_cpu)
        remedy = (
            f"A context of {longest:,} would."
            if longest
            else "No context would: use fewer bits. F4 shows what fits where."
        )
        raise NoRoom(
            f"{outline.name} will probably not fit. {sizes_text(job, use)}, and {gib(room)} GiB of "
            f"{'RAM' if on_cpu else 'VRAM'} is free. {remedy}",
            longest,
        )
