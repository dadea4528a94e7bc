"""Reading the probe's curve: where a step stops being free, and whether that fits the decode label."""

from msgspec import Struct

from gputop_llm.core.events import ProbeStep
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.roofline.verdict import Bound, Roofline, label
from gputop_llm.core.units import duration, number

# A step this much slower than a single token's has left the flat part.
BEND = 2.0
# If even a second token costs this much of the first, the single-token step was not waiting on anything.
_SECOND_TOKEN_FULL_PRICE = 1.8


class ProbeResult(Struct, frozen=True):
    steps: tuple[tuple[int, float, float | None], ...]
    """Tokens, measured seconds, and the least seconds that the roofs allow."""
    bend: float | None
    """The step size that takes twice a single token's time; None if none did."""
    predicted_bend: float | None
    contradicts: bool | None
    conclusion: str


def _bend(curve: list[tuple[int, float]]) -> float | None:
    """Where the curve last rises through twice its first point; one slow step cannot fake it."""
    limit = BEND * curve[0][1]
    below = max(position for position, (_, seconds) in enumerate(curve) if seconds < limit)
    if below == len(curve) - 1:
        return None
    (small, fast), (large, slow) = curve[below : below + 2]
    return small + (large - small) * (limit - fast) / (slow - fast)


def read_probe(steps: tuple[ProbeStep, ...], model: ModelInfo, bound: Bound) -> ProbeResult | None:
    curve = [(step.tokens, step.seconds) for step in steps if step.seconds > 0]
    if len(curve) < 2:
        return None
    roofline = Roofline(model)

    def least(tokens: int) -> float | None:
        demand = roofline.step(tokens)
        return demand.least_s if demand and demand.memory_s and demand.compute_s else None

    ideal = [(2**power, seconds) for power in range(14) if (seconds := least(2**power))]
    bend, predicted = _bend(curve), _bend(ideal) if ideal else None
    second = curve[1][1] / curve[0][1]
    flat = second < _SECOND_TOKEN_FULL_PRICE

    shape = f"doubles at {number(bend)} tokens" if bend else f"has not doubled by {curve[-1][0]:,} tokens"
    expected = f"; the roofs predict {number(predicted)}" if predicted else ""
    finding = (
        f"One token takes {duration(curve[0][1])} and two take {second:.2f}x that. The time "
        f"{shape}{expected}."
    )
    contradicts = None if bound == "unknown" else flat == (bound == "compute")
    if contradicts is None:
        meaning = (
            f"So decode is {'held by memory or overhead' if flat else 'held by arithmetic'}; there is no "
            "label to test."
        )
    elif not contradicts:
        meaning = (
            f"A second token {'comes cheap' if flat else 'costs full price'}, which supports the label "
            f"{label(bound)}."
        )
    elif flat:
        meaning = (
            "This CONTRADICTS the label compute-bound: a second token comes cheap, so the step waits on "
            "something else."
        )
    else:
        meaning = (
            f"This CONTRADICTS the label {label(bound)}: a second token costs full price, so this engine's "
            "kernels do not share the weights they read, or arithmetic binds. A small batch will not help."
        )
    table = tuple((tokens, seconds, least(tokens)) for tokens, seconds in curve)
    return ProbeResult(table, bend, predicted, contradicts, f"{finding} {meaning}")
