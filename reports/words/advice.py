"""Why a phase ran as it did, and what would help. Every cause needs evidence; every gain is an estimate."""

from msgspec import Struct

from gputop_llm.core.folds.breakdown import share_of_step
from gputop_llm.core.folds.conditions import Conditions, is_starved, other_work, too_many_threads
from gputop_llm.core.folds.gains import (
    BATCH,
    batch_gain,
    can_shrink,
    fewer_bits_gain,
    gain_at_roofs,
    half_context_gain,
    time_in_context,
)
from gputop_llm.core.folds.run import Phase, Run
from gputop_llm.core.model import CPU, ModelInfo
from gputop_llm.core.roofline.verdict import Demand
from gputop_llm.core.units import counted, decimal, percent
from gputop_llm.reports.words.offload import binding_side, what_is_in_ram
from gputop_llm.reports.words.speculation import drafting_help, loss_sentence

_WORTH_SAYING = 1.15
_MUCH_OF_A_STEP = 0.4
# A breakdown times a part itself, so it can vouch for a smaller share than the probe can.
_MUCH_OF_A_TIMED_STEP = 0.25
_SATURATED_PCT = 90
_STARVED_BUSY_PCT = 70


class Cause(Struct, frozen=True):
    kind: str
    text: str
    minor: bool = False
    """Real, but not what sets the pace."""


def _times(gain: float | None) -> str | None:
    return f"~{gain:.1f}x" if gain and gain >= _WORTH_SAYING else None


def _cpu_layers(run: Run, phase: Phase) -> Cause | None:
    model = run.model
    in_ram = what_is_in_ram(model)
    if not in_ram:
        return None
    gpu_roof = next(place.roofs.pick("bandwidth")[0] for place in model.placements if place.device != CPU)
    gain = None
    if phase.name == "decode" and phase.demand and phase.demand.memory_s and gpu_roof:
        gain = _times(gain_at_roofs(run, phase, phase.demand.work.bytes / gpu_roof, None))
    help_ = f"give {gain}" if gain else "help"
    more = _experts_instead(model) or binding_side(run, phase)
    return Cause("cpu_layers", f"{in_ram}: fitting all on the GPU would {help_}.{more}")


def _experts_instead(model: ModelInfo) -> str:
    """A step reads few of a layer's experts and all of the rest, so experts cost least in RAM."""
    layers = model.shape.layers if model.shape and not model.server else ()
    in_ram = [layer for place in model.placements if place.device == CPU for layer in place.layers]
    if not layers or not any(layers[index].routed.bytes for index in in_ram):
        return ""
    return " Or keep only experts in RAM, with --cpu-moe; `tune` finds how many."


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


def _threads(model: ModelInfo, seen: Conditions) -> Cause | None:
    text = too_many_threads(model, seen)
    return Cause("threads", text) if text else None


def _kv_reads(run: Run, phase: Phase) -> Cause | None:
    work = phase.demand.work if phase.demand else None
    if phase.name != "decode" or work is None:
        return None
    share, byte_share = time_in_context(run, phase) or 0, work.kv_bytes / (work.bytes or 1)
    if work.kv_bytes > work.weight_bytes:
        cache, weights = (decimal(size / phase.tokens, "B") for size in (work.kv_bytes, work.weight_bytes))
        finding = f"Each token reads more KV cache ({cache}) than weights ({weights})"
    elif share_of_step(run, "cache") and share >= _MUCH_OF_A_TIMED_STEP:
        finding = f"The cache is {percent(byte_share)} of the bytes and {percent(share)} of the time"
    elif share >= _MUCH_OF_A_STEP:
        finding = f"Attending to the context takes {percent(share)} of each step"
    else:
        return None
    gain = _times(half_context_gain(run))
    help_ = f"give {gain}" if gain else "help"
    # Attention that lags far behind the weights is held by its kernel, of which llama.cpp has two.
    lags = run.model.engine == "llamacpp" and share > 2 * byte_share
    tune = "; `tune` also tries --flash-attn" if lags else ""
    return Cause("kv_cache", f"{finding}: half the context would {help_}{tune}.")


def _outside_the_model(run: Run, phase: Phase) -> Cause | None:
    """Time that only a breakdown shows, since it reads no weights."""
    sampling, host = (share_of_step(run, name) or 0 for name in ("sampling", "host"))
    if phase.name != "decode" or max(sampling, host) < _MUCH_OF_A_TIMED_STEP:
        return None
    if sampling > host:
        help_ = "a small --top-k, no --repeat-penalty or --greedy"
        return Cause("sampling", f"Sampling takes {percent(sampling)} of each step: {help_} would help.")
    text = f"The host's own work takes {percent(host)} of each step: a faster CPU or a batch would help."
    return Cause("host_time", text)


def _layer_split(run: Run, phase: Phase) -> Cause | None:
    count = len(run.model.gpus)
    if count < 2 or run.model.tensor_parallel or phase.name != "decode":
        return None
    demand, gain = phase.demand, None
    if demand and demand.memory_s:
        gain = _times(
            gain_at_roofs(run, phase, demand.memory_s / count, demand.compute_s and demand.compute_s / count)
        )
    help_ = f"could give at best {gain}" if gain else "would use them together"
    return Cause(
        "layer_split", f"The {count} GPUs take turns, so all but one wait: tensor parallelism {help_}."
    )


def _losing_drafts(run: Run, phase: Phase) -> Cause | None:
    text = loss_sentence(run) if phase.name == "decode" else None
    return Cause("drafting", text) if text else None


def causes(run: Run, phase: Phase) -> list[Cause]:
    """What holds the phase back besides its roof, the weightiest first."""
    if not phase.tokens:
        return []
    others = neighbours(run.model, phase.conditions)
    # On a CPU the wait for other work is measured; on a GPU, another process may be idle.
    found = (
        _threads(run.model, phase.conditions),
        None if run.model.gpus else others,
        _losing_drafts(run, phase),
        _cpu_layers(run, phase),
        _kv_reads(run, phase),
        _outside_the_model(run, phase),
        _throttle(phase),
        others if run.model.gpus else None,
        _host_thread(run, phase),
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
    if phase.demand and phase.demand.disturbed:
        return "Above the roof: other work lowered it. It is measured again at the next load."
    if (verdict.memory_fraction or 0) >= (verdict.compute_fraction or 0):
        return "Above the roof: weights stay in cache, or it is low (--measure-roofs always)."
    if phase.name == "prefill" and len(run.model.gpus) > 1 and run.model.engine == "llamacpp":
        return "Above the roof: the GPUs overlap on a long prompt."
    return "Above the roof: integer or half-precision kernels can outrun it."


def _decode_helps(run: Run) -> tuple[str | None, str | None]:
    """Fewer bits and a batch, each with its gain if that is known, and None if it would not help."""
    bits, batch = fewer_bits_gain(run, run.decode), batch_gain(run)
    probe = run.model.probe
    weights = "Q4_0 weights" if probe and probe.four_bit_s else "4-bit weights"
    at_most = "" if probe and probe.four_s else "up to "
    bits_help = f"{weights} ({_times(bits)})" if _times(bits) else None
    batch_help = f"a batch of {BATCH} ({at_most}{_times(batch)} in total)" if _times(batch) else None
    if bits is None and can_shrink(run.model) and run.decode.verdict.bound == "memory":
        bits_help = "fewer bits"
    return bits_help, "a batch" if batch is None else batch_help


def _either(*helps: str | None) -> str:
    named = list(filter(None, helps))
    return " or ".join(filter(None, (", ".join(named[:-1]), *named[-1:])))


def _decode_remedy(run: Run, demand: Demand) -> str:
    phase, verdict = run.decode, run.decode.verdict
    bits, batch = _decode_helps(run)
    if verdict.tie:
        return (
            f"{verdict.tie[0].capitalize()} and {verdict.tie[1]} are too close to call: "
            f"{_either(bits, batch) or 'a smaller model'} would help."
        )
    if verdict.bound == "compute" and verdict.evidence == "probe":
        helps = _either(bits, batch if batch_gain(run) else None) or "more compute or a smaller model"
        return f"By the probe, arithmetic sets the pace: {helps} would help."
    if verdict.bound == "compute":
        return "Arithmetic sets the pace: more compute or a smaller model would help; fewer bits won't."
    if verdict.bound == "overhead":
        device = "a faster GPU" if run.model.gpus else "faster memory"
        return f"Fixed costs per step outweigh both limits: {batch or 'a batch'} would help; {device} won't."
    return (
        f"Each token reads {decimal(demand.work.bytes / phase.tokens, 'B')}: "
        f"{_either(bits, drafting_help(run), batch) or 'faster memory'} would help; more FLOPs won't."
    )


def _prefill_remedy(run: Run, demand: Demand) -> str:
    phase, bound = run.prefill, run.prefill.verdict.bound
    if tie := phase.verdict.tie:
        return (
            f"{tie[0].capitalize()} and {tie[1]} are too close to call: a longer prompt costs less a token."
        )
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
        return "Judged from the GPU's counters alone: the model's shape or an undisturbed roof is missing."
    if phase.verdict.evidence == "hint":
        load = percent((phase.conditions.memory_load_pct or 0) / 100)
        return f"Only a hint: the memory controller's load is {load}. The model's shape or a roof is missing."
    if phase.demand is None or phase.verdict.bound == "unknown":
        return no_verdict(run.model, phase)
    if phase.verdict.bound == "overhead" and is_starved(run.model, phase.conditions):
        return "Neither roof binds: the model's threads spent their time waiting for a core."
    if phase.verdict.bound == "overhead" and phase.conditions.other_processes:
        return "Neither roof binds: the time goes to fixed costs, or to the other work on this GPU."
    return (_decode_remedy if phase.name == "decode" else _prefill_remedy)(run, phase.demand)


def advice(run: Run, phase: Phase) -> str:
    """The one sentence that matters most."""
    return next((cause.text for cause in causes(run, phase) if not cause.minor), None) or remedy(run, phase)
