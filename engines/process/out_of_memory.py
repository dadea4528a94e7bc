"""After a worker has run out of memory: what the job takes, what is free, and what would fit.

This runs in the parent once the worker has ended. Its memory is free again by then, and a worker that C++
exited could not have said anything itself.
"""

import psutil
from msgspec.structs import replace

from gputop_llm.core.commands import DEFAULT_CONTEXT, Load
from gputop_llm.core.engines import EngineSpec, asked_or_all, engine_spec
from gputop_llm.core.events import Failed
from gputop_llm.core.fit.footprint import Sizer
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.shape import ModelShape
from gputop_llm.core.sweep import Cell
from gputop_llm.core.units import gib
from gputop_llm.engines.free_memory import best_cards, draft_shape, free_slice_memory, job_on, sizes_text
from gputop_llm.engines.plugin import plugin_of
from gputop_llm.engines.process.failures import KILLED
from gputop_llm.models.outline import outline_if_readable
from gputop_llm.sensors.nvidia.nvml import Nvml


def _engine_and_place(load: Load, model: ModelInfo | None, log: str) -> tuple[EngineSpec, bool]:
    """The engine that ran, and whether on the CPU. If the model never loaded, the worker's log tells."""
    if model:
        return engine_spec(model.engine), not model.gpus
    candidates = asked_or_all(load.engine)
    # Later engines first: llama-server's log holds llama.cpp's lines too.
    for engine in reversed(candidates):
        on_gpu = plugin_of(engine).log_shows_gpu(log)
        if on_gpu is not None:
            return engine, load.gpu_layers == 0 or not on_gpu
    return candidates[0], not candidates[0].needs_gpu


def with_sizes(failure: Failed, load: Load, model: ModelInfo | None, cell: Cell | None, log: str) -> Failed:
    """Add the job's sizes to the message. `model` is None if it never loaded."""
    engine, on_cpu = _engine_and_place(load, model, log)
    described = model or outline_if_readable(load.model)
    shape = described.shape if described else None
    # The estimator does not know what a model on a GPU takes in RAM.
    if shape is None or on_cpu == failure.out_of_vram:
        return failure

    job = job_on(engine, _context(load, model, shape), load.kv)
    if cell:
        job = replace(job, context=cell.length, batch=cell.batch)
    draft = draft_shape(load)
    sizer, free = Sizer(shape, draft), _free_memory(engine, on_cpu)
    # With --gpu-layers an unknown part of the model stays in RAM.
    if not free or ((load.gpu_layers or load.cpu_moe) and not on_cpu):
        sizes = sizes_text(job, sizer.footprint(job, 1, on_cpu), bool(draft))
        return replace(failure, message=f"{failure.message} {sizes} in all.")

    cards, room = best_cards(sizer, job, free, on_cpu)
    use = sizer.footprint(job, cards, on_cpu)
    if use.total <= room and failure.message.startswith(KILLED):
        return failure  # Nothing suggests that memory was the reason.
    memory = "RAM" if on_cpu else "VRAM"
    sizes = f"{sizes_text(job, use, bool(draft))}, and {gib(room)} GiB of {memory} is free."
    if use.total <= room:
        doubt = "That should fit, so the estimate is low or another process took memory meanwhile."
        return replace(failure, message=f"{failure.message} {sizes} {doubt}")
    longest = sizer.longest_context(job, cards, room, on_cpu)
    remedy = _what_fits(longest, sizer.largest_batch(job, cards, room, on_cpu))
    return replace(failure, message=f"{failure.message} {sizes} {remedy}", fitting_context=longest)


def _context(load: Load, model: ModelInfo | None, shape: ModelShape) -> int:
    if model:
        return model.context
    return load.context or min(DEFAULT_CONTEXT, shape.trained_context or DEFAULT_CONTEXT)


def _free_memory(engine: EngineSpec, on_cpu: bool) -> list[int]:
    if on_cpu:
        return [psutil.virtual_memory().available]
    with Nvml() as nvml:
        gpus = nvml.read()
    return free_slice_memory(gpus) or plugin_of(engine).free_vram(gpus)


def _what_fits(longest: int | None, batch: int | None) -> str:
    if longest and batch:
        return f"A context of {longest:,} should fit, or a batch of {batch:,}."
    if longest:
        return f"A context of {longest:,} should fit."
    if batch:
        return f"A batch of {batch:,} should fit."
    return "No context would fit. `gputop-llm fit` shows what does."
