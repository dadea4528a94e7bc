"""Ranking the evidence for a verdict: the probe, counted work, the GPU's counters, a hint."""

from msgspec.structs import replace

from gputop_llm.core.roofline.verdict import NEAR_MEMORY, Bound, Demand, Verdict, from_counting

# If a second token costs this much of the first, the single-token step was not waiting on anything.
SECOND_TOKEN_FULL_PRICE = 1.8
# A cost this near to that is a tie.
SECOND_TOKEN_TIE = 0.1
# A step this much slower than a single token's has left the flat part.
BEND = 2.0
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


def _from_probe(demand: Demand, seconds: float, counted: Verdict) -> Verdict | None:
    """None where the probe's steps are too unlike the phase's."""
    experiment = demand.experiment
    if experiment is None or context_share(demand, seconds) > 0.5 or not probe_can_tell(experiment.two_reads):
        return None
    probe = experiment.probe
    excess = probe.two_s / probe.one_s - full_price(experiment.two_reads)
    bend = BEND + (experiment.four_reads - 1) * (4 - BEND) / 3
    has_doubled = experiment.streams >= 4 and (probe.four_s or 0) >= bend * probe.one_s
    waits_for: Bound = "memory" if (counted.memory_fraction or 0) >= NEAR_MEMORY else "overhead"
    if excess >= SECOND_TOKEN_TIE or has_doubled:
        verdict = replace(counted, bound="compute", tie=None)
    elif experiment.streams > 1:
        return None
    elif excess > -SECOND_TOKEN_TIE:
        verdict = replace(counted, bound=waits_for, tie=(waits_for, "compute"))
    elif counted.tie == ("memory", "overhead"):
        # The probe rules out arithmetic, and cannot tell these two apart.
        verdict = counted
    else:
        verdict = replace(counted, bound=waits_for, tie=None)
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
