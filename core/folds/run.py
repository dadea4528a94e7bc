"""The figures of one generation."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gputop_llm.core.commands import Turn
from gputop_llm.core.events import Counted, FinishReason
from gputop_llm.core.folds.conditions import Conditions
from gputop_llm.core.folds.gaps import Spread
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.roofline.evidence import best_verdict
from gputop_llm.core.roofline.verdict import Demand, Roofline, Verdict
from gputop_llm.core.speculation import Spans, Speculation
from gputop_llm.core.step_times import StepTimes
from gputop_llm.core.units import number

PhaseName = Literal["prefill", "decode"]


class Phase(Struct, frozen=True):
    name: PhaseName
    tokens: int = 0
    seconds: float | None = None
    demand: Demand | None = None
    verdict: Verdict = Verdict()
    conditions: Conditions = Conditions()
    estimated: bool = False
    """It rests on a count that a server did not give."""
    note: str | None = None
    """Why the rate is missing, or what it rests on."""

    @property
    def tok_s(self) -> float | None:
        return self.per_second(self.tokens) if self.tokens else None

    @property
    def rate_text(self) -> str:
        return ("~" if self.estimated and self.tok_s else "") + number(self.tok_s)

    @property
    def ceiling_tok_s(self) -> float | None:
        least = self.demand.least_s if self.demand and self.verdict.evidence in ("counted", "probe") else None
        return self.tokens / least if least else None

    @property
    def bytes_s(self) -> float | None:
        return self.per_second(self.demand.work.bytes) if self.demand else None

    @property
    def flops_s(self) -> float | None:
        return self.per_second(self.demand.work.flops) if self.demand else None

    @property
    def joules_per_token(self) -> float | None:
        power = self.conditions.power_w
        return power / self.tok_s if power and self.tok_s else None

    @property
    def tok_s_per_watt(self) -> float | None:
        return 1 / self.joules_per_token if self.joules_per_token else None

    @property
    def counters_disagree(self) -> bool:
        counters, ours = self.conditions.counters, self.verdict
        shared = set(counters.tie or [counters.bound]) & set(ours.tie or [ours.bound])
        return ours.evidence in ("counted", "probe") and counters.bound != "unknown" and not shared

    def per_second(self, amount: float) -> float | None:
        return amount / self.seconds if self.seconds and self.seconds > 0 else None


def judged_phase(
    name: PhaseName, tokens: int, seconds: float, demand: Demand | None, conditions: Conditions
) -> Phase:
    verdict = best_verdict(demand, seconds, conditions.counters, conditions.hint)
    return Phase(name, tokens, seconds, demand, verdict, conditions)


def decode_demand(
    roofline: Roofline, context: float, tokens: int, batch: int = 1, speculation: Speculation | None = None
) -> Demand | None:
    """The work of `tokens` tokens in each stream, the first of which attends to `context` tokens."""
    if speculation is None or not speculation.tokens_per_pass:
        return roofline.decode(context, tokens, batch)
    passes = max(1, round(tokens / speculation.tokens_per_pass))
    # The context grows by tokens and not by passes, so this gives the passes the true mean context.
    demand = roofline.decode(context + (tokens - passes) / 2, passes, batch, speculation.positions)
    if demand is None or demand.experiment is None:
        return demand
    # To the probe, a pass over several positions is like a step of that many streams.
    return replace(
        demand, experiment=replace(demand.experiment, streams=round(batch * speculation.positions))
    )


def draft_roofline(model: ModelInfo) -> Roofline | None:
    """The model's draft model on its devices."""
    if model.draft is None:
        return None
    roofs = {place.device: place.roofs for place in model.placements}
    placements = tuple(
        replace(place, roofs=roofs.get(place.device, place.roofs)) for place in model.draft.placements
    )
    # Its cache is never quantized.
    return Roofline(
        replace(
            model,
            shape=model.draft.shape,
            placements=placements,
            tensor_parallel=False,
            kv_traffic_bytes=2,
            probe=None,
        )
    )


def with_drafting(demand: Demand, drafter: Roofline, mean_context: float, speculation: Speculation) -> Demand:
    """The demand with a draft model's passes added. The two models take turns, so their times add."""
    passes = speculation.draft_passes
    one = drafter.decode(mean_context, positions=speculation.draft_positions / passes) if passes else None
    if not passes or one is None:
        return demand
    drafts = one.times(passes)
    return replace(
        demand,
        work=demand.work + drafts.work,
        memory_s=_sum_if_known(demand.memory_s, drafts.memory_s),
        compute_s=_sum_if_known(demand.compute_s, drafts.compute_s),
    )


def _sum_if_known(first: float | None, second: float | None) -> float | None:
    return None if first is None or second is None else first + second


class Run(Struct, frozen=True):
    number: int
    model: ModelInfo
    prompt: str
    prompt_tokens: int | None
    """None while a server has not said."""
    prefilled_tokens: int
    cached_tokens: int | None
    generated_tokens: int
    ttft_s: float | None
    prefill: Phase
    decode: Phase
    spread: Spread | None
    finish_reason: FinishReason | None
    answer: str
    reasoning: str = ""
    estimated: bool = False
    """`generated_tokens` counts a server's chunks."""
    counted: Counted | None = None
    peak_memory_bytes: int | None = None
    """The most that the worker was seen to hold on the model's devices."""
    torch_peak_bytes: int | None = None
    speculation: Speculation | None = None
    accepted_text: Spans = ()
    """The parts of the answer that came from drafts."""
    step_times: StepTimes | None = None
    """Its breakdown, if one was asked for."""

    @property
    def turn(self) -> Turn:
        return Turn(self.prompt, self.answer, self.reasoning, self.accepted_text)

    @property
    def context_used(self) -> int:
        return (self.prompt_tokens or 0) + self.generated_tokens
