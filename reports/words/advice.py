"""Why a phase ran as it did, and what would help. Every cause needs evidence; every gain is an estimate."""

from msgspec import Struct

from gputop_llm.core.fit.estimate import speed_up
from gputop_llm.core.fit.speed_constants import CONSTANTS
from gputop_llm.core.folds.conditions import Conditions, other_work
from gputop_llm.core.folds.run import Phase, Run
from gputop_llm.core.model import CPU, ModelInfo
from gputop_llm.core.roofline.verdict import Demand, Roofline
from gputop_llm.core.units import counted, decimal, percent

# What "4-bit" formats really spend.
FOUR_BIT = 4.5
BATCH = 4
_WORTH_SAYING = 1.15
_SATURATED_PCT = 90
_STARVED_BUSY_PCT = 70


class Cause(Struct, frozen=True):
    kind: str
    text: str
    minor: bool = False
    """Real, but not what sets the pace."""


def _gain(run: Run, phase: Phase, memory_s: float, compute_s: float | None) -> float | None:
    if phase.demand is None or not phase.seconds:
        return None
    # The constants were fitted on GPUs, and against their nominal bandwidth.
    applies = run.model.gpus and phase.demand.roofs == "nominal" and phase.verdict.bound != "compute"
    constants = CONSTANTS.get(run.model.engine, CONSTANTS["llamacpp"]).decode
    return speed_up(phase.seconds, phase.demand, memory_s, compute_s, constants.weights if applies else 1)


def _gain_from_bytes(run: Run, phase: Phase, weights: float = 1, kv: float = 1) -> float | None:
    demand = phase.demand
    if demand is None or not demand.memory_s:
        return None
    kept = (demand.work.weight_bytes * weights + demand.work.kv_bytes * kv) / demand.work.bytes
    return _gain(run, phase, demand.memory_s * kept, demand.compute_s)


def fewer_bits_gain(run: Run, phase: Phase) -> float | None:
    bits = run.model.shape.bits_per_weight if run.model.shape else None
    # A model below 6 bits is already what people call 4- or 5-bit.
    return _gain_from_bytes(run, phase, weights=FOUR_BIT / bits) if bits and bits >= 6.5 else None


def batch_gain(run: Run) -> float | None:
    """In total tokens/s, from BATCH streams at once."""
    batched = Roofline(run.model).decode((run.prompt_tokens or 0) + 1, run.decode.tokens, BATCH)
    gain = (
        _gain(run, run.decode, batched.memory_s, batched.compute_s) if batched and batched.memory_s else None
    )
    return gain and BATCH * gain


def _times(gain: float | None) -> str | None:
    return f"~{gain:.1f}x" if gain and gain >= _WORTH_SAYING else None


def _cpu_layers(run: Run, phase: Phase) -> Cause | None:
    model = run.model
    on_cpu = sum(len(place.layers) for place in model.placements if place.device == CPU)
    if not model.gpus or not on_cpu:
        return None
    gpu_roof = next(place.roofs.pick("bandwidth")[0] for place in model.placements if place.device != CPU)
    gain = None
    if phase.name == "decode" and phase.demand and phase.demand.memory_s and gpu_roof:
        gain = _times(_gain(run, phase, phase.demand.work.bytes / gpu_roof, None))
    layers = sum(len(place.layers) for place in model.placements)
    help_ = f"give {gain}" if gain else "help"
    return Cause(
        "cpu_layers", f"{on_cpu} of {layers} layers are on the CPU: fitting all on the GPU would {help_}."
    )


def _throttle(phase: Phase) -> Cause | None:
    reasons, clock = phase.conditions.throttle, phase.conditions.clock_fraction
    if not reasons:
        return None
    remedy = "a higher power limit" if reasons == ("power cap",) else "better cooling or power delivery"
    slowed = f" to {percent(clock)} of its clock" if clock else ""
    # Only the compute roof falls with the SM clock, and a busy card sits at its power cap by design.
    gain = _times(1 / clock) if clock and phase.verdict.bound == "compute" else None
    minor = reasons == ("power cap",) and gain is None
    help_ = f"could give {gain}" if gain else "may help a little"
    return Cause("throttle", f"The GPU is throttled{slowed} ({', '.join(reasons)}): {remedy} {help_}.", minor)


def neighbours(model: ModelInfo, seen: Conditions) -> Cause | None:
    text = other_work(model, seen)
    return Cause("other_process", text) if text else None


def _host_thread(run: Run, phase: Phase) -> Cause | None:
    cpu, busy = phase.conditions.worker_cpu_pct, phase.conditions.busy_pct
    # CUDA spins while it waits, so a full core alone proves nothing: the GPU must also sit idle.
    if cpu is None or busy is None or cpu < _SATURATED_PCT or busy >= _STARVED_BUSY_PCT:
        return None
    if any(place.device == CPU for place in run.model.placements):
        return None
    gain = _times(batch_gain(run)) if phase.name == "decode" else None
    batch = f"a batch of {BATCH} ({gain})" if gain else "more work per step"
    return Cause(
        "host_thread",
        f"One host thread is saturated and the GPU idles {100 - busy:.0f}% of the time: {batch} or a "
        "faster CPU would help.",
    )


def _kv_reads(run: Run, phase: Phase) -> Cause | None:
    work = phase.demand.work if phase.demand else None
    if phase.name != "decode" or work is None or work.kv_bytes <= work.weight_bytes:
        return None
    gain = _times(_gain_from_bytes(run, phase, kv=0.5))
    cache, weights = (decimal(size / phase.tokens, "B") for size in (work.kv_bytes, work.weight_bytes))
    help_ = f"give {gain}" if gain else "help"
    return Cause(
        "kv_cache",
        f"Each token reads more KV cache ({cache}) than weights ({weights}): half the context would {help_}.",
    )


def _layer_split(run: Run, phase: Phase) -> Cause | None:
    count = len(run.model.gpus)
    if count < 2 or run.model.tensor_parallel or phase.name != "decode":
        return None
    demand, gain = phase.demand, None
    if demand and demand.memory_s:
        gain = _times(
            _gain(run, phase, demand.memory_s / count, demand.compute_s and demand.compute_s / count)
        )
    help_ = f"could give at best {gain}" if gain else "would use them together"
    return Cause(
        "layer_split", f"The {count} GPUs take turns, so all but one wait: tensor parallelism {help_}."
    )


def causes(run: Run, phase: Phase) -> list[Cause]:
    """What holds the phase back besides its roof, the weightiest first."""
    if not phase.tokens:
        return []
    found = (
        _cpu_layers(run, phase),
        _kv_reads(run, phase),
        _throttle(phase),
        _host_thread(run, phase),
        neighbours(run.model, phase.conditions),
        _layer_split(run, phase),
    )
    return [cause for cause in found if cause]


def above_roof(run: Run, phase: Phase) -> str | None:
    """The likely reason for a fraction above 1, which is shown as it is."""
    verdict = phase.verdict
    if (verdict.ceiling_fraction or 0) <= 1:
        return None
    if phase.demand and "given" in (phase.demand.roofs or ""):
        return "Above the roof: the roof you gave is probably too low."
    if (verdict.memory_fraction or 0) >= (verdict.compute_fraction or 0):
        return "Above the roof: weights stay in cache, or it is low (--measure-roofs always)."
    if phase.name == "prefill" and len(run.model.gpus) > 1 and run.model.engine == "llamacpp":
        return "Above the roof: the GPUs overlap on a long prompt."
    return "Above the roof: integer or half-precision kernels can outrun it."


def _decode_remedy(run: Run, demand: Demand) -> str:
    phase, bound = run.decode, run.decode.verdict.bound
    batch = _times(batch_gain(run))
    batch_help = batch and f"a batch of {BATCH} (up to {batch} in total)"
    if bound == "compute":
        return "Arithmetic sets the pace: more compute or a smaller model would help; fewer bits won't."
    if bound == "overhead":
        return (
            f"Fixed costs per step outweigh both limits: {batch_help or 'a batch'} would help; a faster "
            "GPU won't."
        )
    bits = _times(fewer_bits_gain(run, phase))
    helps = " or ".join(filter(None, [bits and f"4-bit weights ({bits})", batch_help])) or "faster memory"
    return (
        f"Each token reads {decimal(demand.work.bytes / phase.tokens, 'B')}: {helps} would help; more "
        "FLOPs won't."
    )


def _prefill_remedy(run: Run, demand: Demand) -> str:
    phase, bound = run.prefill, run.prefill.verdict.bound
    if bound == "compute":
        each = decimal(demand.work.flops / phase.tokens, "FLOP")
        return (
            f"Each prompt token costs {each}: a shorter prompt or more compute would help; more bandwidth "
            "won't."
        )
    tokens = counted(phase.tokens, "token")
    if bound == "overhead":
        return f"Fixed costs outweigh both limits over {tokens}: a longer prompt costs little more."
    bits = _times(fewer_bits_gain(run, phase))
    help_ = f"4-bit weights ({bits}) would help" if bits else "a longer prompt costs little more"
    return f"Reading the weights takes longer than computing {tokens}: {help_}."


def no_verdict(model: ModelInfo, phase: Phase) -> str:
    if phase.demand is None:
        if model.server:
            return "No verdict: the server does not give the model's shape. Name the model with --shape."
        return "No verdict: the model's header does not give its shape."
    if phase.demand.memory_s and phase.demand.compute_s:
        return "Measuring."
    if model.server and model.server.why_elsewhere:
        return f"{model.server.why_elsewhere}. For a verdict, give its roofs: --bandwidth and --tflops."
    return "No verdict without this device's roofs: use --measure-roofs always, or --bandwidth and --tflops."


def remedy(run: Run, phase: Phase) -> str:
    """What follows from the roofs alone."""
    if not phase.tokens:
        return phase.note or "Too few tokens to time."
    if phase.verdict.evidence == "counters":
        return "Judged from the GPU's counters alone: the model's shape or a roof is missing."
    if phase.demand is None or phase.verdict.bound == "unknown":
        return no_verdict(run.model, phase)
    return (_decode_remedy if phase.name == "decode" else _prefill_remedy)(run, phase.demand)


def advice(run: Run, phase: Phase) -> str:
    """The one sentence that matters most."""
    return next((cause.text for cause in causes(run, phase) if not cause.minor), None) or remedy(run, phase)
