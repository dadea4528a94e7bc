"""What a change would gain, as a factor on a phase's tok/s. None where the evidence cannot tell."""

from gputop_llm.core.fit.estimate import speed_up
from gputop_llm.core.fit.speed_constants import CONSTANTS
from gputop_llm.core.folds.breakdown import share_of_step
from gputop_llm.core.folds.conditions import is_starved
from gputop_llm.core.folds.run import Phase, Run
from gputop_llm.core.model import CPU, ModelInfo, StepProbe
from gputop_llm.core.roofline.evidence import context_share
from gputop_llm.core.roofline.verdict import Roofline

# What "4-bit" formats really spend.
FOUR_BIT = 4.5
BATCH = 4
# A model with fewer bits than this is already what people call 4- or 5-bit.
_SHRINKABLE_BITS = 6.5


def gain_at_roofs(run: Run, phase: Phase, memory_s: float, compute_s: float | None) -> float | None:
    """The gain if the roofs allowed these times instead."""
    if phase.demand is None or not phase.seconds:
        return None
    # The constants were fitted on GPUs, and against their nominal bandwidth.
    applies = run.model.gpus and phase.demand.roofs == "nominal" and phase.verdict.bound != "compute"
    constants = CONSTANTS.get(run.model.engine, CONSTANTS["llamacpp"]).decode
    return speed_up(phase.seconds, phase.demand, memory_s, compute_s, constants.weights if applies else 1)


def _roofs_can_tell(model: ModelInfo) -> bool:
    """A CPU's kernels stay below both roofs by amounts that depend on the format and the batch."""
    return all(place.device != CPU for place in model.placements)


def _probe(run: Run, phase: Phase) -> StepProbe | None:
    """The probe, if the phase's time can be set against it."""
    experiment = phase.demand.experiment if phase.demand else None
    return experiment.probe if experiment and not is_starved(run.model, phase.conditions) else None


def time_in_context(run: Run, phase: Phase) -> float | None:
    """The share of a step that its context costs, by a breakdown or else by the probe."""
    timed = share_of_step(run, "cache") if phase.name == "decode" else None
    if timed is not None:
        return timed
    if phase.demand and phase.seconds and _probe(run, phase):
        return context_share(phase.demand, phase.seconds)
    return None


def _gain_from_parts(run: Run, phase: Phase, weights: float, context: float) -> float:
    """The gain if the probe's step, and the time that the context adds to it, changed by these factors."""
    share = time_in_context(run, phase) or 0
    return 1 / ((1 - share) * weights + share * context)


def _gain_from_bytes(run: Run, phase: Phase, weights: float = 1, kv: float = 1) -> float | None:
    demand = phase.demand
    if demand is None or not demand.memory_s or not _roofs_can_tell(run.model):
        return None
    kept = (demand.work.weight_bytes * weights + demand.work.kv_bytes * kv) / demand.work.bytes
    return gain_at_roofs(run, phase, demand.memory_s * kept, demand.compute_s)


def can_shrink(model: ModelInfo) -> bool:
    return ((model.shape.bits_per_weight if model.shape else None) or 0) >= _SHRINKABLE_BITS


def fewer_bits_gain(run: Run, phase: Phase) -> float | None:
    bits = run.model.shape.bits_per_weight if run.model.shape else None
    if not bits or not can_shrink(run.model):
        return None
    probe = _probe(run, phase)
    if probe and probe.four_bit_s:
        return _gain_from_parts(run, phase, probe.four_bit_s / probe.one_s, 1)
    return _gain_from_bytes(run, phase, weights=FOUR_BIT / bits)


def batch_gain(run: Run) -> float | None:
    """In total tokens/s, from BATCH streams at once."""
    probe = _probe(run, run.decode)
    if probe and probe.four_s:
        return BATCH * _gain_from_parts(run, run.decode, probe.four_s / probe.one_s, BATCH)
    if run.speculation or not _roofs_can_tell(run.model):
        return None
    batched = Roofline(run.model).decode((run.prompt_tokens or 0) + 1, run.decode.tokens, BATCH)
    if batched is None or not batched.memory_s:
        return None
    gain = gain_at_roofs(run, run.decode, batched.memory_s, batched.compute_s)
    return gain and BATCH * gain


def half_context_gain(run: Run) -> float | None:
    """A sliding window or a recurrent state costs the same at any length, so the cache may not halve."""
    phase, roofline = run.decode, Roofline(run.model)
    context = (run.prompt_tokens or 0) + (phase.tokens + 1) / 2
    whole, half = roofline.decode(context), roofline.decode(context / 2)
    if whole is None or half is None or not whole.work.kv_bytes:
        return None
    kept = half.work.kv_bytes / whole.work.kv_bytes
    if time_in_context(run, phase) is not None:
        return _gain_from_parts(run, phase, 1, kept)
    return _gain_from_bytes(run, phase, kv=kept)
