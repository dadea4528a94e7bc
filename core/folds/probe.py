"""Reading the probe's curve: the step size at which more tokens stop being free."""

from msgspec import Struct

from gputop_llm.core.events import ProbeStep
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.roofline.verdict import Roofline

# A step this much slower than a single token's has left the flat part.
BEND = 2.0
# If even a second token costs this much of the first, the single-token step was not waiting on anything.
_SECOND_TOKEN_FULL_PRICE = 1.8


class ProbeCurve(Struct, frozen=True):
    steps: tuple[tuple[int, float, float | None], ...]
    """Tokens, measured seconds, and the least seconds that the roofs allow."""
    bend: float | None
    """The step size that takes twice a single token's time; None if none did."""
    predicted_bend: float | None

    @property
    def second_token_cost(self) -> float:
        """The time of two tokens over that of one."""
        return self.steps[1][1] / self.steps[0][1]

    @property
    def is_flat(self) -> bool:
        return self.second_token_cost < _SECOND_TOKEN_FULL_PRICE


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
    return ProbeCurve(table, _bend(curve), _bend(ideal) if ideal else None)
