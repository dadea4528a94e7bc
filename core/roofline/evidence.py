"""Ranking the evidence for a verdict: the probe, counted work, the GPU's counters, a hint."""

from msgspec.structs import replace

from gputop_llm.core.roofline.verdict import (
    NEAR_MEMORY,
    Bound,
    Demand,
    Experiment,
    Verdict,
    from_counting,
)

# If a second token costs this much of the first, the single-token step was not waiting on anything.
SECOND_TOKEN_FULL_PRICE = 1.8
# A cost this near to that is a tie.
SECOND_TOKEN_TIE = 0.1
# A step this much slower than a single token's has left the flat part.
BEND = 2.0
# A core overlaps its reads and its arithmetic only in part, so one must be this much longer to decide.
_KERNEL_DECIDES = 1.5
# Attention is taken to read its cache at no less than an eighth of the pace at which weights are read.
_SLOWEST_ATTENTION = 8


def full_price(two_reads: float) -> float:
    """The cost of two tokens from which arithmetic binds, if they read that many times one token's bytes."""
    return SECOND_TOKEN_FULL_PRICE + (two_reads - 1) * (2 - SECOND_TOKEN_FULL_PRICE)


def probe_can_tell(two_reads: float) -> bool:
    """Not if a step that waits for memory would come as close to the full price as a tie is wide."""
    return full_price(two_reads) - two_reads >= 2 * SECOND_TOKEN_TIE


def context_share(demand: Demand, seconds: float) -> float:
    """The share of a decode's time that its context costs: what the probe's empty context did not."""
    counted = demand.work.kv_bytes / demand.work.bytes if demand.work.bytes else 0
    experiment = demand.experiment
    if experiment is None or experiment.streams > 1:
        return counted
    seen = 1 - experiment.steps * experiment.probe.one_s / seconds
    return min(max(seen, counted), _SLOWEST_ATTENTION * counted)


def arithmetic_share(experiment: Experiment, seconds: float) -> float | None:
    """Of a single stream's decode, if the probe timed the model's kernel."""
    alone = experiment.probe.arithmetic_s
    return experiment.steps * alone / seconds if alone and experiment.streams == 1 else None


def _second_tokens_excess(experiment: Experiment) -> float:
    return experiment.probe.two_s / experiment.probe.one_s - full_price(experiment.two_reads)


def kernels_limit(arithmetic: float, reads: float, excess: float) -> Bound | None:
    """Which of a step's two times binds; None for a tie. `excess` is two tokens' cost over the full price."""
    if max(arithmetic, reads) >= _KERNEL_DECIDES * min(arithmetic, reads):
        return "memory" if reads > arithmetic else "compute"
    if reads > arithmetic:
        return "memory" if excess <= -SECOND_TOKEN_TIE else None
    return "compute" if excess >= SECOND_TOKEN_TIE else None


def _from_kernel(arithmetic: float, experiment: Experiment, counted: Verdict) -> Verdict:
    memory, excess = counted.memory_fraction or 0, _second_tokens_excess(experiment)
    if max(memory, arithmetic) < NEAR_MEMORY:
        return replace(counted, bound="overhead", tie=None)
    if limit := kernels_limit(arithmetic, memory, excess):
        return replace(counted, bound=limit, tie=None)
    return replace(counted, bound="compute" if excess >= 0 else "memory", tie=("memory", "compute"))


def _from_second_token(experiment: Experiment, counted: Verdict) -> Verdict | None:
    if not probe_can_tell(experiment.two_reads):
        return None
    probe, excess = experiment.probe, _second_tokens_excess(experiment)
    bend = BEND + (experiment.four_reads - 1) * (4 - BEND) / 3
    has_doubled = experiment.streams >= 4 and (probe.four_s or 0) >= bend * probe.one_s
    waits_for: Bound = "memory" if (counted.memory_fraction or 0) >= NEAR_MEMORY else "overhead"
    if excess >= SECOND_TOKEN_TIE or has_doubled:
        return replace(counted, bound="compute", tie=None)
    if experiment.streams > 1:
        return None
    if excess > -SECOND_TOKEN_TIE:
        return replace(counted, bound=waits_for, tie=(waits_for, "compute"))
    if counted.tie == ("memory", "overhead"):
        # The probe rules out arithmetic, and cannot tell these two apart.
        return counted
    return replace(counted, bound=waits_for, tie=None)


def _from_probe(demand: Demand, seconds: float, counted: Verdict) -> Verdict | None:
    """None where the probe's steps are too unlike the phase's."""
    experiment = demand.experiment
    if experiment is None or context_share(demand, seconds) > 0.5:
        return None
    # Two tokens may run another kernel than one does, so the timing of that one's kernel ranks first.
    arithmetic = arithmetic_share(experiment, seconds)
    verdict = (
        _from_kernel(arithmetic, experiment, counted)
        if arithmetic
        else _from_second_token(experiment, counted)
    )
    if verdict is None:
        return None
    overruled = None if verdict.bound in (counted.tie or (counted.bound,)) else counted.bound
    return replace(verdict, evidence="probe", overruled=overruled)


def best_verdict(demand: Demand | None, seconds: float, counters: Verdict, hint: Bound) -> Verdict:
    """Counting against disturbed roofs ranks below the counters."""
    counted = from_counting(demand, seconds)
    if demand and counted.bound != "unknown":
        if probed := _from_probe(demand, seconds, counted):
            return probed
        if not demand.disturbed or counters.bound == "unknown":
            return counted
    if counters.bound != "unknown":
        return counters
    return counted if hint == "unknown" else replace(counted, bound=hint, evidence="hint")
