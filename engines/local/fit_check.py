"""Asking the estimator, before anything is downloaded or loaded, whether the model has room."""

from collections.abc import Callable

import psutil

from gputop_llm.core.commands import DEFAULT_CONTEXT, Load
from gputop_llm.core.engines import ENGINES
from gputop_llm.core.errors import NoRoom, Problem
from gputop_llm.core.fit.footprint import Sizer
from gputop_llm.core.readings import Gpu
from gputop_llm.core.units import gib
from gputop_llm.engines.choice import Choice
from gputop_llm.engines.free_memory import best_cards, job_on, sizes_text
from gputop_llm.engines.plugin import plugin_of
from gputop_llm.models.formats.gguf_header import GgufHeader
from gputop_llm.models.outline import read_outline


def check_room(
    load: Load, quant: str | None, gpus: tuple[Gpu, ...], choose: Callable[[str, str | None], Choice]
) -> None:
    """Raises NoRoom. Any other fault is left for the load itself to explain."""
    try:
        outline = read_outline(load.model)
        if isinstance(outline.headers, GgufHeader):
            choice = choose("GGUF", None)
        else:
            choice = choose("F16" if quant else outline.format, quant)
    except (Problem, OSError):
        return
    engine = ENGINES[choice.engine]
    plugin = plugin_of(engine)
    on_cpu = plugin.runs_on_cpu(load)
    free = [psutil.virtual_memory().available] if on_cpu else plugin.free_vram(gpus)
    if not free or (load.gpu_layers and not on_cpu):
        return
    context = load.context or min(DEFAULT_CONTEXT, outline.shape.trained_context or DEFAULT_CONTEXT)
    job, sizer = job_on(engine, context, load.kv), Sizer(outline.shape)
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
