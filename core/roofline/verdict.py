"""Which limit binds: work done, over time taken, against the roofs."""

import math
from collections.abc import Callable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gputop_llm.core.model import ModelInfo, StepProbe
from gputop_llm.core.roofline.work import Part, Work

Bound = Literal["memory", "compute", "overhead", "unknown"]
Evidence = Literal["probe", "counted", "counters", "hint"]
"""From the strongest to the weakest."""

# Below both of these, neither roof explains the speed. docs/method.md gives the evidence.
NEAR_MEMORY = 0.25
NEAR_COMPUTE = 0.10
# No GPU's ridge is lower, in FLOP/B; so sparse work can be judged with a bandwidth alone.
LOWEST_RIDGE = 25.0
LABEL_HOLD_S = 1.5
# A quiet machine's roofs move by this factor between runs, so two fractions as close as that are a tie.
TIE = 1.25
_TIE_WITH_OVERHEAD = 1.1
# A thread that waits this share of its time for a core was disturbed.
STARVED = 0.1


class Experiment(Struct, frozen=True):
    """A model's probe, beside the decode that it is evidence for."""

    probe: StepProbe
    steps: int
    streams: int
    two_reads: float = 1
    four_reads: float = 1
    """What two and four tokens read, over what one does. Only routed experts make that more than 1."""


class Demand(Struct, frozen=True):
    """Work, and the least time each roof allows for it."""

    work: Work
    memory_s: float | None
    compute_s: float | None
    roofs: str | None
    """Where the roofs came from: `measured`, `nominal`, `given`, or several joined by `+`."""
    disturbed: bool = False
    """A roof in force was measured while other work ran."""
    experiment: Experiment | None = None

    def times(self, factor: float) -> "Demand":
        work = self.work.times(factor)
        return Demand(
            work,
            self.memory_s and self.memory_s * factor,
            self.compute_s and self.compute_s * factor,
            self.roofs,
            self.disturbed,
        )

    @property
    def least_s(self) -> float | None:
        return max((s for s in (self.memory_s, self.compute_s) if s is not None), default=None)

    @property
    def bandwidth_roof(self) -> float | None:
        return self.work.bytes / self.memory_s if self.memory_s else None

    @property
    def compute_roof(self) -> float | None:
        return self.work.flops / self.compute_s if self.compute_s else None

    @property
    def intensity(self) -> float | None:
        return self.work.flops / self.work.bytes if self.work.bytes else None


class Verdict(Struct, frozen=True):
    bound: Bound = "unknown"
    evidence: Evidence | None = None
    memory_fraction: float | None = None
    compute_fraction: float | None = None
    tie: tuple[Bound, Bound] | None = None
    """Two limits that the evidence cannot tell apart. Their order is fixed; `bound` is the one ahead."""
    overruled: Bound | None = None
    """What counting alone says, if the probe says otherwise."""

    @property
    def tied_with(self) -> Bound | None:
        return next((limit for limit in self.tie or () if limit != self.bound), None)

    @property
    def ceiling_fraction(self) -> float | None:
        if self.bound == "unknown" or self.evidence == "hint":
            return None
        return max(self.memory_fraction or 0, self.compute_fraction or 0)


def label(bound: Bound) -> str:
    return "unknown" if bound == "unknown" else f"{bound}-bound"


def from_fractions(evidence: Evidence, memory: float, compute: float | None) -> Verdict:
    """Without a compute fraction, the work must be known to be too sparse for that roof to bind."""
    arithmetic = compute or 0
    nearness = max(memory / NEAR_MEMORY, arithmetic / NEAR_COMPUTE)
    roof: Bound = "memory" if memory >= arithmetic else "compute"
    tie: tuple[Bound, Bound] | None = None
    if 1 / _TIE_WITH_OVERHEAD <= nearness < _TIE_WITH_OVERHEAD:
        tie = (roof, "overhead")
    elif nearness >= 1 and max(memory, arithmetic) < TIE * min(memory, arithmetic):
        tie = ("memory", "compute")
    return Verdict(roof if nearness >= 1 else "overhead", evidence, memory, compute, tie)


def _usable(fraction: float | None) -> float | None:
    return fraction if fraction is not None and math.isfinite(fraction) and fraction >= 0 else None


def from_counting(demand: Demand | None, seconds: float | None) -> Verdict:
    if demand is None or seconds is None or not 0 < seconds < math.inf:
        return Verdict()
    memory = _usable(demand.memory_s / seconds) if demand.memory_s else None
    compute = _usable(demand.compute_s / seconds) if demand.compute_s else None
    if memory is None:
        return Verdict(compute_fraction=compute)
    if compute is not None:
        return from_fractions("counted", memory, compute)
    if demand.intensity is not None and demand.intensity <= LOWEST_RIDGE * NEAR_COMPUTE / NEAR_MEMORY:
        return from_fractions("counted", memory, None)
    return Verdict(memory_fraction=memory)


def from_counters(dram_pct: float | None, math_pct: float | None) -> Verdict:
    """From DRAM activity and the busiest arithmetic pipe. "Busy" is never evidence."""
    memory, compute = _usable(dram_pct), _usable(math_pct)
    if memory is None or compute is None:
        return Verdict()
    return from_fractions("counters", memory / 100, compute / 100)


class SteadyLabel:
    """Follows a changing verdict only once the change has lasted, so that a live label cannot flicker."""

    def __init__(self) -> None:
        self.bound: Bound = "unknown"
        self._last_agreed = 0.0

    def update(self, t: float, bound: Bound) -> Bound:
        if self.bound in (bound, "unknown") or t - self._last_agreed >= LABEL_HOLD_S:
            self.bound, self._last_agreed = bound, t
        return self.bound


class SteadyVerdict:
    """A `SteadyLabel` that also holds a tie."""

    def __init__(self) -> None:
        self._held = Verdict()
        self._last_agreed = 0.0

    def update(self, t: float, verdict: Verdict) -> None:
        agrees = (verdict.tie or verdict.bound) == (self._held.tie or self._held.bound)
        if agrees:
            self._last_agreed = t
        elif self._held.bound == "unknown" or t - self._last_agreed >= LABEL_HOLD_S:
            self._held, self._last_agreed = verdict, t

    def steadied(self, verdict: Verdict) -> Verdict:
        """Its fractions, under the label that is held."""
        return replace(verdict, bound=self._held.bound, tie=self._held.tie)


class Roofline:
    """A loaded model on its devices."""

    def __init__(self, model: ModelInfo) -> None:
        self._model = model
        shape, traffic = model.shape, model.kv_traffic_bytes
        # Devices of one stage work at once, so their roofs add; stages take turns, so their times add.
        stages = [model.placements] if model.tensor_parallel else [(place,) for place in model.placements]
        self._stages = [
            (Part(shape, first.layers, first.head, traffic, first.without_experts, first.only_experts), stage)
            for stage in stages
            for first in stage[:1]
            if shape
        ]

    def decode(self, context: float, steps: int = 1, batch: int = 1, positions: float = 1) -> Demand | None:
        demand = self._demand(lambda part: part.decode(context, steps, batch, positions))
        if demand is None or self._model.probe is None:
            return demand
        experiment = Experiment(self._model.probe, steps, batch, self.reads(2), self.reads(4))
        return replace(demand, experiment=experiment)

    def reads(self, tokens: int) -> float:
        """The reading time of a pass over that many tokens, in units of one token's."""
        if self._model.shape is None or self._model.shape.expert_share >= 1:
            return 1
        one, several = self._empty_pass(1), self._empty_pass(tokens)
        if one is None or several is None or not one.work.bytes:
            return 1
        if one.memory_s and several.memory_s:
            return several.memory_s / one.memory_s
        return several.work.bytes / one.work.bytes

    def _empty_pass(self, tokens: int) -> Demand | None:
        return self._demand(lambda part: part.decode(0, positions=tokens))

    def prefill(self, tokens: int, cached: int = 0, batch: int = 1) -> Demand | None:
        chunk, logits = self._model.prefill_chunk, self._model.prefill_has_logits
        return self._demand(lambda part: part.prefill(tokens, cached, chunk, logits, batch))

    def step(self, tokens: int) -> Demand | None:
        """One pass over `tokens` tokens of an empty context, with logits for the last."""
        return self._demand(lambda part: part.prefill(tokens, chunk=tokens))

    def _demand(self, count: Callable[[Part], Work]) -> Demand | None:
        if not self._stages:
            return None
        works = [count(part) for part, _ in self._stages]
        sources: set[str] = set()

        def least_time(roof: Literal["bandwidth", "compute"], amounts: list[float]) -> float | None:
            seconds = 0.0
            for amount, (_, stage) in zip(amounts, self._stages, strict=True):
                rate = 0.0
                for value, source in (place.roofs.pick(roof) for place in stage):
                    if value is None or source is None:
                        return None
                    rate += value
                    sources.add(source)
                seconds += amount / rate
            return seconds

        memory_s = least_time("bandwidth", [work.bytes for work in works])
        compute_s = least_time("compute", [work.flops for work in works])
        disturbed = "measured" in sources and any(
            place.roofs.conditions and place.roofs.conditions.disturbed for place in self._model.placements
        )
        return Demand(sum(works, Work()), memory_s, compute_s, "+".join(sorted(sources)) or None, disturbed)
