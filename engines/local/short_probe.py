"""The probe that runs unasked, as a model loads, if counting cannot say what holds its decode."""

import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial

from gputop_llm.core.commands import Load
from gputop_llm.core.model import CPU, ModelInfo, Rates, StepProbe
from gputop_llm.core.roofline.verdict import STARVED, Roofline, from_counting
from gputop_llm.core.roofline.work import Part
from gputop_llm.core.shape import ModelShape
from gputop_llm.engines.engine import BasicEngine, Engine, filler_tokens
from gputop_llm.engines.local.roof_cache import FORMAT_VERSION, StoredProbe, recall, remember
from gputop_llm.models.storage import Report
from gputop_llm.sensors.core_wait import CoreWait

_SIZES = (1, 2, 4)
_LEAST_TIMES, _MOST_ROUNDS = 2, 12
_ENOUGH_S = 1.5
# From this share of a GPU's roof on, nothing else can take most of a step.
_DECISIVE = 0.5


def probe_key(info: ModelInfo) -> str | None:
    """All that a step's time depends on. None unless every device's roofs were measured here."""
    setups = [
        f"{len(place.layers)} layers on {place.roofs.conditions.setup}"
        for place in info.placements
        if place.roofs.conditions
    ]
    if info.shape is None or len(setups) < len(info.placements):
        return None
    model = f"{info.name} {info.format}, {info.shape.multiplied.bytes} B, KV {info.kv_element_bytes}"
    engine = f"{info.engine} {info.engine_version}, {info.attention}, parallel {info.tensor_parallel}"
    in_ram = [f"experts of {len(p.only_experts)} layers in RAM" for p in info.placements if p.only_experts]
    threads = [f"{info.prefill_threads} prefill threads"] if info.prefill_threads else []
    return "; ".join([model, engine, *setups, *in_ram, *threads])


def _on_cpu(info: ModelInfo) -> bool:
    return any(place.device == CPU for place in info.placements)


def _counting_decides(engine: BasicEngine, info: ModelInfo) -> bool:
    """Never on a CPU: its compute roof is that of FP32 products, which a model's kernels do not use."""
    if _on_cpu(info):
        return False
    seconds = min(engine.time_step(1) for _ in range(3))
    verdict = from_counting(Roofline(info).step(1), seconds)
    return verdict.tie is None and _DECISIVE <= (verdict.ceiling_fraction or 0) <= 1


def _time_with_every_logit(engine: Engine, tokens: int) -> float:
    """A batch runs the head for each stream, which on a CPU is far from free."""
    started = time.perf_counter()
    for _ in engine.predictions(filler_tokens(tokens, engine.vocabulary), 0):
        pass
    return time.perf_counter() - started


def _unless_starved(timed_pass: Callable[[], float], threads: int | None) -> float | None:
    wait = CoreWait()
    seconds = timed_pass()
    return seconds if threads is None or wait.lost(threads) < STARVED else None


def best_times(passes: list[Callable[[], float]], threads: int | None) -> list[float] | None:
    """Each pass's best time, taking turns so that a drift touches all alike.

    With `threads`, a pass that waited for a core does not count; None if one is then left with too few.
    """
    kept: list[list[float]] = [[] for _ in passes]
    started = time.perf_counter()
    for rounds in range(1, _MOST_ROUNDS + 1):
        for times, timed_pass in zip(kept, passes, strict=True):
            times.extend(filter(None, [_unless_starved(timed_pass, threads)]))
        is_complete = all(len(times) >= _LEAST_TIMES for times in kept)
        patience = _ENOUGH_S if is_complete else 2 * _ENOUGH_S
        if rounds > _LEAST_TIMES and time.perf_counter() - started > patience:
            break
    return [min(times) for times in kept] if is_complete else None


def _weights_of_a_step(shape: ModelShape) -> float:
    return Part(shape).decode(0).matrix_flops / 2


def four_bit_step_s(shape: ModelShape, one_s: float, present: float, four_bit: float, head: float) -> float:
    """A step's seconds with its matrices' time replaced. The last three are seconds per weight."""
    weights, in_head = _weights_of_a_step(shape), shape.head.matrix_parameters
    now, then = weights * present, (weights - in_head) * four_bit + in_head * head
    return one_s - now + then if now < one_s else one_s * then / now


def _measure_on_cpu(engine: BasicEngine, info: ModelInfo) -> StepProbe | None:
    if not isinstance(engine, Engine):
        return None
    passes: list[Callable[[], float]] = [partial(engine.time_step, size) for size in _SIZES[:-1]]
    threads = info.threads or 1
    # A crowded machine would fail the whole probe at every load, so it is found out cheaply.
    if not any(_unless_starved(passes[0], threads) for _ in range(3)):
        return None
    passes.append(partial(_time_with_every_logit, engine, _SIZES[-1]))
    with getattr(engine, "weight_kernels", nullcontext)() as kernels:
        times = best_times([*passes, *kernels.from_memory, kernels.cached] if kernels else passes, threads)
    if times is None:
        return None
    if not kernels or info.shape is None:
        return StepProbe(*times[: len(_SIZES)])
    one, two, four, *from_memory, cached = times
    four_bit = four_bit_step_s(info.shape, one, *from_memory) if from_memory else None
    return StepProbe(one, two, four, four_bit, cached * _weights_of_a_step(info.shape))


def _measure(engine: BasicEngine, info: ModelInfo) -> StepProbe | None:
    if _on_cpu(info):
        return _measure_on_cpu(engine, info)
    times = best_times([partial(engine.time_step, size) for size in _SIZES], None)
    return StepProbe(*times) if times else None


def short_probe(
    engine: BasicEngine, info: ModelInfo, load: Load, gpu_shared: bool, report: Report
) -> StepProbe | None:
    """None if it is not needed, not wanted, or could not be had undisturbed. `info` has the roofs."""
    key = probe_key(info)
    if key is None or load.roofs != Rates() or info.context < _SIZES[-1]:
        return None
    if _on_cpu(info) and info.cores and (info.threads or 1) > info.cores:
        return None
    stored = recall(StoredProbe, key)
    known = stored.probe if stored else None
    if gpu_shared or load.measure == "cached" or (known and load.measure == "auto"):
        return known
    try:
        if _counting_decides(engine, info):
            return None
        report("Probing a step")
        probe = _measure(engine, info)
    except (RuntimeError, MemoryError):
        traceback.print_exc()
        return known
    if probe:
        remember(StoredProbe(FORMAT_VERSION, key, probe))
    return probe or known
