"""Asking the estimator, before anything is downloaded or loaded, whether the model has room."""

import os
from collections.abc import Callable

import psutil

from gputop_llm.core.commands import DEFAULT_CONTEXT, Load
from gputop_llm.core.errors import NoRoom, Problem
from gputop_llm.core.footprint import Job, Sizer
from gputop_llm.core.readings import Gpu
from gputop_llm.core.units import gib
from gputop_llm.engines.choice import Choice
from gputop_llm.models.gguf_header import GgufHeader
from gputop_llm.models.outline import read_outline


def _free_vram(gpus: tuple[Gpu, ...]) -> list[int]:
    """Of the cards that CUDA may use. Empty where that cannot be told, as under MIG."""
    cards = [gpu for gpu in gpus if gpu.mig_slice is None and not gpu.fault]
    if visible := [
        name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()
    ]:
        cards = [
            gpu for gpu in cards if str(gpu.index) in visible or (gpu.uuid or "").startswith(tuple(visible))
        ]
    if any(gpu.mig_enabled or gpu.memory_total_bytes is None for gpu in cards):
        return []
    return [(gpu.memory_total_bytes or 0) - (gpu.memory_used_bytes or 0) for gpu in cards]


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
    free = [psutil.virtual_memory().available] if on_cpu else _free_vram(gpus)
    if not free or (load.gpu_layers and not on_cpu):
        return
    context = load.context or min(DEFAULT_CONTEXT, outline.shape.trained_context or DEFAULT_CONTEXT)
    job, sizer = Job(context, kv=load.kv, engine=engine), Sizer(outline.shape)
    # A card with too little left for its own buffers adds nothing, so the best number of cards is tried.
    choices = [(count, sum(sorted(free)[-count:])) for count in range(1, len(free) + 1)]
    count, room = max(choices, key=lambda choice: choice[1] - sizer.footprint(job, choice[0], on_cpu).total)
    use = sizer.footprint(job, count, on_cpu)
    if use.total > room:
        longest = sizer.longest_context(job, count, room, on_cpu)
        remedy = (
            f"A context of {longest:,} would."
            if longest
            else "No context would: use fewer bits. F4 shows what fits where."
        )
        raise NoRoom(
            f"{outline.name} will probably not fit. With a context of {context:,} it takes "
            f"~{gib(use.total)} GiB "
            f"(weights {gib(use.weights)}, KV cache {gib(use.kv)}), and {gib(room)} GiB of "
            f"{'RAM' if on_cpu else 'VRAM'} is free. {remedy}",
            longest,
        )
