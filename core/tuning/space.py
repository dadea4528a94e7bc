"""What is worth trying, given the best settings so far, and why the rest cannot win."""

import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from gputop_llm.core.commands import Load
from gputop_llm.core.engines import engine_spec
from gputop_llm.core.model import CPU, ModelInfo
from gputop_llm.core.roofline.verdict import Demand, Roofline
from gputop_llm.core.shape import ModelShape
from gputop_llm.core.sweep import Cell, Pace
from gputop_llm.core.tuning.contest import MARGIN
from gputop_llm.core.tuning.goal import Aim, Goal, Knob, PhaseName, SkipReason
from gputop_llm.core.tuning.llama_flags import USUAL_CHUNK
from gputop_llm.core.units import GIB

# Per byte, attention has run five times slower than the weights, so a smaller share cannot gain the margin.
_LEAST_ATTENTION_SHARE = 0.005
# A turn's timed part takes about this share of the budget.
_TURN_SHARE = 1 / 120
# The shortest job, unless it would take more than this share of the budget.
_USUAL_LEAST, _VERY_LEAST, _LONGEST_TURN_SHARE = Cell(32, 8), Cell(8, 4), 1 / 20
_EXLLAMA_CHUNK = 2048
_GGUF_QUANTS = {"Q8_0": 8.5, "Q4_K_M": 4.9, "Q4_0": 4.5}
_EXL2_QUANTS = {"8.0bpw": 8.0, "6.0bpw": 6.0, "4.0bpw": 4.0}

ORDER: dict[Aim, tuple[Knob, ...]] = {
    "decode": ("split", "threads", "flash_attn", "prefill_threads", "quant", "kv", "draft", "chunk"),
    "prefill": ("split", "prefill_threads", "flash_attn", "chunk", "quant", "kv", "threads", "draft"),
    "throughput": ("split", "prefill_threads", "flash_attn", "quant", "kv", "threads", "chunk", "draft"),
}
"""After the offload, the likeliest gains first, since the budget may end the search."""


class Situation(NamedTuple):
    load: Load
    model: ModelInfo
    rate: float
    """Of the goal's phase, with `load`."""
    goal: Goal
    cell: Cell
    physical_cores: int
    gpu_count: int
    source: str | None
    """The model's name without a quantization, if other quantizations can be had from it."""


Options = list[Load] | SkipReason


def judged_by(knob: Knob, goal: Goal) -> PhaseName:
    """Each phase's threads are judged by that phase. A step of several streams runs on the prefill's."""
    if knob == "threads":
        return "decode"
    return "prefill" if knob == "prefill_threads" and goal.batch == 1 else goal.phase


def size_job(goal: Goal, pace: Pace, room: int) -> Cell:
    """Long enough to time, and short enough for many turns. `room` is the context left after the depth."""
    seconds = goal.budget_s * _TURN_SHARE
    prompt_s, decode_s = (
        (2 * seconds, 0.2 * seconds) if goal.aim == "prefill" else (0.4 * seconds, 0.6 * seconds)
    )
    step_s = pace.step_s + (goal.batch - 1) * pace.prompt_token_s
    usual_s = _USUAL_LEAST.gen_tokens * step_s + _USUAL_LEAST.prompt_tokens * goal.batch * pace.prompt_token_s
    least = _USUAL_LEAST if usual_s <= goal.budget_s * _LONGEST_TURN_SHARE else _VERY_LEAST
    gen = goal.gen_tokens or max(2, min(128, room // 2, max(least.gen_tokens, int(decode_s / step_s))))
    affordable = prompt_s / (goal.batch * pace.prompt_token_s)
    prompt = 2 ** int(math.log2(min(4096, max(least.prompt_tokens, affordable))))
    return Cell(goal.prompt_tokens or max(1, min(prompt, room - gen)), gen, goal.depth, goal.batch)


def offload_ladder(load: Load, shape: ModelShape) -> list[Load]:
    """From everything on the GPU to the least. Experts leave first, since a token reads few of them."""
    layers, top = len(shape.layers), replace(load, gpu_layers=None, cpu_moe=0)
    with_experts = [number + 1 for number, layer in enumerate(shape.layers) if layer.routed.bytes]
    rungs = [top, *(replace(top, cpu_moe=count) for count in with_experts)]
    return rungs + [replace(rungs[-1], gpu_layers=count) for count in range(layers, -1, -1)]


def _demand(now: Situation) -> Demand | None:
    cell, roofline = now.cell, Roofline(now.model)
    if now.goal.phase == "prefill":
        return roofline.prefill(cell.prompt_tokens, cell.depth, cell.batch)
    return roofline.decode(cell.depth + cell.prompt_tokens + 1, cell.gen_tokens, cell.batch)


def _at_roof(now: Situation) -> bool:
    """Whether the same bytes cannot be read faster by the margin. A roof that is passed proves nothing."""
    demand = _demand(now)
    if demand is None or demand.memory_s is None or demand.disturbed or now.load.draft:
        return False
    tokens = now.cell.prompt_tokens if now.goal.phase == "prefill" else now.cell.gen_tokens
    return 1 / MARGIN <= demand.memory_s * now.rate / (tokens * now.cell.batch) <= 1


def _attention_is_small(now: Situation) -> bool:
    demand = _demand(now)
    if demand is None or not demand.work.bytes or not demand.work.flops:
        return False
    work = demand.work
    return max(work.kv_bytes / work.bytes, work.attention_flops / work.flops) < _LEAST_ATTENTION_SHARE


def _thread_counts(now: Situation, present: int) -> list[int] | SkipReason:
    if not any(place.device == CPU for place in now.model.placements):
        return "all_on_gpu"
    logical = now.model.cores or now.physical_cores
    physical = min(now.physical_cores, logical)
    counts = dict.fromkeys([physical, physical // 2, logical, physical * 3 // 4])
    return [count for count in counts if count and count != present] or "one_core"


def _threads(now: Situation) -> Options:
    if now.goal.batch > 1:
        return "not_this_job"
    counts = _thread_counts(now, now.model.threads or 1)
    return counts if isinstance(counts, str) else [replace(now.load, threads=count) for count in counts]


def _prefill_threads(now: Situation) -> Options:
    counts = _thread_counts(now, now.model.prefill_threads or now.model.threads or 1)
    return counts if isinstance(counts, str) else [replace(now.load, prefill_threads=n) for n in counts]


def _flash_attn(now: Situation) -> Options:
    if now.load.flash_attn == "auto" and now.model.attention.endswith(" torch"):
        return "no_flash"  # ExLlamaV2 would have used it, so `off` is what runs already.
    if _at_roof(now):
        return "at_roof"
    if not now.model.gpus and _attention_is_small(now):
        return "small_cache"
    return [replace(now.load, flash_attn="on" if now.load.flash_attn == "off" else "off")]


def _chunk(now: Situation) -> Options:
    if now.goal.phase != "prefill":
        return "not_this_job"
    tokens, present = now.cell.prompt_tokens * now.cell.batch, now.model.prefill_chunk
    sizes = (2048, 1024, 512, 256) if now.model.gpus else (512, 256, 128, 64)
    # Chunks that hold the whole prompt all do the same, so the default stands for them.
    usual = _EXLLAMA_CHUNK if engine_spec(now.model.engine).needs_gpu else USUAL_CHUNK
    holding = sorted(size for size in sizes if size >= max(tokens, usual))[:1] if present < tokens else []
    shorter = [size for size in sizes if size < tokens and size != present]
    return [replace(now.load, chunk=size) for size in holding + shorter] or "one_pass"


def _split(now: Situation) -> Options:
    load, model = now.load, now.model
    count = max(len(model.gpus), len(load.gpu_split or ()))
    if engine_spec(model.engine).needs_gpu:
        if now.gpu_count < 2:
            return "one_device"
        return [replace(load, tensor_parallel=not load.tensor_parallel, gpu_split=None)]
    if count < 2 or model.shape is None:
        return "one_device"
    whole = float(math.ceil(model.shape.multiplied.bytes / GIB))
    alone = [tuple(whole if other == one else 0.0 for other in range(count)) for one in range(count)]
    splits = [None, (whole,) * count, *alone[:2]]
    return [replace(load, gpu_split=split) for split in splits if split != load.gpu_split]


def _quality_bar(now: Situation) -> SkipReason | None:
    if now.goal.max_kl is None:
        return "no_max_kl"
    return None if engine_spec(now.model.engine).in_process else "no_logits"


def _kv(now: Situation) -> Options:
    if bar := _quality_bar(now):
        return bar
    if _attention_is_small(now):
        return "small_cache"
    # llama.cpp's quantized cache needs flash attention.
    load = replace(now.load, flash_attn="auto") if now.load.flash_attn == "off" else now.load
    return [replace(load, kv=kv) for kv in ("f16", "q8", "q4") if kv != load.kv]


def _quant(now: Situation) -> Options:
    if bar := _quality_bar(now):
        return bar
    if now.source is None:
        return "no_source"
    quants = _EXL2_QUANTS if engine_spec(now.model.engine).needs_gpu else _GGUF_QUANTS
    bits = (now.model.shape and now.model.shape.bits_per_weight) or 16
    smaller = [name for name, size in quants.items() if size * MARGIN < bits and name != now.model.format]
    return [replace(now.load, model=f"{now.source}:{name}") for name in smaller] or "nothing_smaller"


def _draft(now: Situation) -> Options:
    if now.goal.aim != "decode":
        return "not_this_job"
    load = now.load
    drafts = [(None, None), ("ngram", None)]
    lengths = [(load.draft, length) for length in (None, 2, 4, 8)] if load.draft else []
    others = dict.fromkeys(pair for pair in drafts + lengths if pair != (load.draft, load.draft_tokens))
    return [replace(load, draft=draft, draft_tokens=length) for draft, length in others]


_OPTIONS: dict[Knob, Callable[[Situation], Options]] = {
    "split": _split, "threads": _threads, "prefill_threads": _prefill_threads, "flash_attn": _flash_attn,
    "chunk": _chunk, "kv": _kv, "quant": _quant, "draft": _draft,
}  # fmt: skip


def options(knob: Knob, now: Situation) -> Options:
    """The variations of the present settings to measure, or why there are none."""
    return _OPTIONS[knob](now)
