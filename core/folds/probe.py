"""Reading the probe's curve: the step size at which more tokens stop being free."""

from msgspec import Struct
from msgspec.structs import replace

from gputop_llm.core.events import ProbeStep
from gputop_llm.core.folds.conditions import is_starved
from gputop_llm.core.folds.run import Run
from gputop_llm.core.model import ModelInfo, StepProbe
from gputop_llm.core.roofline.evidence import BEND, SECOND_TOKEN_TIE, best_verdict, full_price, probe_can_tell
from gputop_llm.core.roofline.verdict import Experiment, Roofline

_PLAUSIBLE_S = (1e-9, 1e9)


class ProbeCurve(Struct, frozen=True):
    steps: tuple[tuple[int, float, float | None], ...]
    """Tokens, measured seconds, and the least seconds that the roofs allow."""
    bend: float | None
    """The step size that takes twice a single token's time; None if none did."""
    predicted_bend: float | None
    two_reads: float = 1
    """What two tokens read, over what one does."""

    @property
    def second_token_cost(self) -> float:
        """The time of two tokens over that of one."""
        return self.steps[1][1] / self.steps[0][1]

    @property
    def excess(self) -> float:
        """That cost, less the one from which arithmetic binds."""
        return self.second_token_cost - full_price(self.two_reads)

    @property
    def is_flat(self) -> bool:
        return self.excess < 0

    @property
    def is_tie(self) -> bool:
        return abs(self.excess) < SECOND_TOKEN_TIE or not probe_can_tell(self.two_reads)


def _bend(curve: list[tuple[int, float]]) -> float | None:
    """Where the curve last rises through twice its first point; one slow step cannot fake it."""
    limit = BEND * curve[0][1]
    below = max(position for position, (_, seconds) in enumerate(curve) if seconds < limit)
    if below == len(curve) - 1:
        return None
    (small, fast), (large, slow) = curve[below : below + 2]
    return small + (large - small) * (limit - fast) / (slow - fast)


def probe_curve(steps: tuple[ProbeStep, ...], model: ModelInfo) -> ProbeCurve | None:
    curve = [(step.tokens, step.seconds) for step in steps if step.seconds > 0]
    if len(curve) < 2:
        return None
    roofline = Roofline(model)

    def least(tokens: int) -> float | None:
        demand = roofline.step(tokens)
        return demand.least_s if demand and demand.memory_s and demand.compute_s else None

    ideal = [(2**power, seconds) for power in range(14) if (seconds := least(2**power))]
    table = tuple((tokens, seconds, least(tokens)) for tokens, seconds in curve)
    return ProbeCurve(table, _bend(curve), _bend(ideal) if ideal else None, roofline.reads(2))


def with_probe(model: ModelInfo, steps: list[ProbeStep]) -> ModelInfo:
    """A probe that was asked for is the newest evidence of what a second token costs."""
    seconds = {step.tokens: step.seconds for step in steps}
    one, two = seconds.get(1, 0), seconds.get(2, 0)
    if not all(_PLAUSIBLE_S[0] <= each <= _PLAUSIBLE_S[1] for each in (one, two)):
        return model
    if model.probe is None:
        return replace(model, probe=StepProbe(one, two))
    return replace(model, probe=replace(model.probe, two_s=model.probe.one_s * two / one))


def judged_again(run: Run, model: ModelInfo) -> Run:
    """The run's decode, judged by the model's probe."""
    phase, seen = run.decode, run.decode.conditions
    if model.probe is None or phase.demand is None or not phase.seconds:
        return run
    roofline = Roofline(model)
    experiment = Experiment(model.probe, phase.tokens, 1, roofline.reads(2), roofline.reads(4))
    demand = replace(phase.demand, experiment=experiment)
    verdict = best_verdict(demand, phase.seconds, seen.counters, seen.hint)
    return replace(run, model=model, decode=replace(phase, demand=demand, verdict=verdict))


def after_probe(model: ModelInfo, run: Run | None, steps: list[ProbeStep]) -> tuple[ModelInfo, Run | None]:
    """The model and its last run. Neither changes if that run was starved, since the probe was too."""
    if run and is_starved(model, run.decode.conditions):
        return model, run
    model = with_probe(model, steps)
    return model, run and judged_again(run, model)
