"""Asking the estimator, before anything is downloaded or loaded, whether the model has room."""

from collections.abc import Callable
from typing import NamedTuple

import psutil
from msgspec.structs import replace

from gputop_llm.core.commands import DEFAULT_CONTEXT, Load
from gputop_llm.core.engines import ENGINES
from gputop_llm.core.errors import NoRoom, Problem
from gputop_llm.core.fit.card_sets import pooled
from gputop_llm.core.fit.estimate import CHUNK
from gputop_llm.core.fit.footprint import Job, Sizer
from gputop_llm.core.fit.prediction import Predictor
from gputop_llm.core.ram_layout import RamLayout
from gputop_llm.core.readings import Gpu
from gputop_llm.core.shape import ModelShape
from gputop_llm.core.units import gib, rough
from gputop_llm.engines.choice import Choice
from gputop_llm.engines.free_memory import best_cards, draft_shape, job_on, sizes_text, visible_cards
from gputop_llm.engines.local.host_memory import this_host
from gputop_llm.engines.plugin import plugin_of
from gputop_llm.models.formats.gguf_header import GgufHeader
from gputop_llm.models.outline import read_outline
from gputop_llm.sensors.own_devices import as_card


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
    if not free or ((load.gpu_layers or load.cpu_moe) and not on_cpu):
        return
    context = load.context or min(DEFAULT_CONTEXT, outline.shape.trained_context or DEFAULT_CONTEXT)
    job = replace(job_on(engine, context, load.kv), chunk=load.chunk or CHUNK)
    draft = draft_shape(load)
    sizer = Sizer(outline.shape, draft)
    count, room = best_cards(sizer, job, free, on_cpu)
    freed = load.freed_ram if on_cpu else load.freed_vram
    room += freed
    use = sizer.footprint(job, count, on_cpu)
    if use.total <= room:
        return
    longest = sizer.longest_context(job, count, room, on_cpu)
    can_offload = not on_cpu and "GGUF" in engine.formats and not draft
    # A placement needs to know what is free on each card, so it waits until the old model has gone.
    offer = _offer(outline.shape, job, gpus, free) if can_offload and not freed else None
    remedies = [f"A context of {longest:,} would."] if longest else []
    if draft and Sizer(outline.shape).footprint(job, count, on_cpu).total <= room:
        remedies.append("It would fit without --draft, or with --draft ngram.")
    if offer:
        remedies.append(offer.text)
    remedy = " ".join(remedies) or "No context would: use fewer bits. F4 shows what fits where."
    raise NoRoom(
        f"{outline.name} will probably not fit. {sizes_text(job, use, bool(draft))}, and {gib(room)} GiB "
        f"of {'RAM' if on_cpu else 'VRAM'} {'would be' if freed else 'is'} free. {remedy}",
        longest,
        offer.layout if offer else None,
    )


class _Offer(NamedTuple):
    layout: RamLayout
    text: str


def _offer(shape: ModelShape, job: Job, gpus: tuple[Gpu, ...], free: list[int]) -> _Offer | None:
    """The best placement in the VRAM and the RAM that are free now."""
    cards = [as_card(gpu, gpu.memory_total_bytes) for gpu in visible_cards(gpus) if gpu.memory_total_bytes]
    if len(cards) != len(free) or any(card.shares_ram for card in cards):
        return None
    host = this_host(psutil.virtual_memory().available)
    offload = Predictor(shape, "", job).best_offload(pooled(cards)[0], free, host)
    if offload is None or not host.holds(offload.ram_bytes):
        return None
    return _Offer(
        offload.layout,
        f"With {gib(offload.ram_bytes)} GiB in RAM it would run at ~{rough(offload.decode.tok_s)} tok/s: "
        f"{offload.layout.own_flags}.",
    )
