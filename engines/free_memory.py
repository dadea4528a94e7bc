"""The memory that is free for a model, and how a job's needs are put into words."""

import os
from typing import cast

from gputop_llm.core.commands import KvPrecision, Load
from gputop_llm.core.engines import EngineSpec
from gputop_llm.core.fit.footprint import FitEngine, Footprint, Job, Sizer
from gputop_llm.core.readings import Gpu
from gputop_llm.core.shape import ModelShape
from gputop_llm.core.units import gib
from gputop_llm.engines.drafting.pairing import draft_model_name
from gputop_llm.models.outline import outline_if_readable


def job_on(engine: EngineSpec, context: int, kv: KvPrecision) -> Job:
    """The estimator's description of one stream on that engine."""
    estimator = cast(FitEngine, engine.estimator)
    return Job(context, kv=kv, engine=estimator, whole_windows=engine.stores_whole_windows)


def draft_shape(load: Load) -> ModelShape | None:
    name = draft_model_name(load)
    outline = outline_if_readable(name) if name else None
    return outline.shape if outline else None


def _visible_devices() -> list[str]:
    return [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name.strip()]


def visible_cards(gpus: tuple[Gpu, ...]) -> list[Gpu]:
    """The cards that CUDA may use."""
    cards = [gpu for gpu in gpus if gpu.mig_slice is None and not gpu.fault]
    if visible := _visible_devices():
        cards = [
            gpu for gpu in cards if str(gpu.index) in visible or (gpu.uuid or "").startswith(tuple(visible))
        ]
    return cards


def free_vram(gpus: tuple[Gpu, ...]) -> list[int]:
    """Of the cards that CUDA may use. Empty where that cannot be told, as under MIG."""
    cards = visible_cards(gpus)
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


def sizes_text(job: Job, use: Footprint, with_draft: bool = False) -> str:
    batch = f" and a batch of {job.batch:,}" if job.batch > 1 else ""
    draft = " and its draft model" if with_draft else ""
    return (
        f"With a context of {job.context:,}{batch}{draft} it takes ~{gib(use.total)} GiB "
        f"(weights {gib(use.weights)}, KV cache {gib(use.kv)})"
    )
