"""The probe's curve, and what it means for the decode label, in words."""

from msgspec import Struct

from gputop_llm.core.events import ProbeStep
from gputop_llm.core.folds.probe import ProbeCurve, probe_curve
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.roofline.evidence import kernels_limit
from gputop_llm.core.roofline.verdict import Bound, Roofline, label
from gputop_llm.core.units import duration, number

_TIE = "A second token costs nearly full price: arithmetic is too close to the other limits to call."


class ProbeResult(Struct, frozen=True):
    """A `ProbeCurve`, set against a label."""

    steps: tuple[tuple[int, float, float | None], ...]
    bend: float | None
    predicted_bend: float | None
    contradicts: bool | None
    conclusion: str


def _finding(curve: ProbeCurve) -> str:
    largest, first_s = curve.steps[-1][0], curve.steps[0][1]
    shape = f"doubles at {number(curve.bend)}" if curve.bend else f"has not doubled by {largest:,}"
    expected = f"; the roofs predict {number(curve.predicted_bend)}" if curve.predicted_bend else ""
    return (
        f"One token takes {duration(first_s)} and two take {curve.second_token_cost:.2f}x that. "
        f"The time {shape} tokens{expected}."
    )


def _meaning(flat: bool, bound: Bound) -> str:
    if bound == "unknown":
        limit = "memory or overhead" if flat else "arithmetic"
        return f"So decode is held by {limit}; there is no label to test."
    if flat != (bound == "compute"):
        price = "comes cheap" if flat else "costs full price"
        return f"A second token {price}, which supports the label {label(bound)}."
    if flat:
        return (
            "This CONTRADICTS the label compute-bound: "
            "a second token comes cheap, so the step waits on something else."
        )
    return (
        f"This CONTRADICTS the label {label(bound)}: a second token costs full price, so this engine's "
        "kernels do not share the weights they read, or arithmetic binds. A small batch will not help."
    )


def _points_elsewhere(curve: ProbeCurve, bound: Bound) -> bool:
    """Whether the second token's cost speaks against this label."""
    return not curve.is_tie and curve.is_flat == (bound == "compute")


def _kernels_meaning(curve: ProbeCurve, model: ModelInfo, bound: Bound) -> str | None:
    """None unless the model's kernel was timed, and bears out the label."""
    arithmetic_s = model.probe.arithmetic_s if model.probe else None
    step = Roofline(model).step(1)
    if arithmetic_s is None or step is None or step.memory_s is None or bound not in ("memory", "compute"):
        return None
    limit = kernels_limit(arithmetic_s, step.memory_s, curve.excess)
    times = f"One token's arithmetic takes {duration(arithmetic_s)} and its reads {duration(step.memory_s)}"
    if limit is None:
        return f"{times}: too close to call."
    if limit != bound:
        return None
    differs = _points_elsewhere(curve, bound)
    aside = " A pass of several tokens may run another kernel, so it counts for less." if differs else ""
    return f"{times}, which supports the label {label(bound)}.{aside}"


def read_probe(steps: tuple[ProbeStep, ...], model: ModelInfo, bound: Bound) -> ProbeResult | None:
    curve = probe_curve(steps, model)
    if curve is None:
        return None
    contradicts: bool | None = False
    meaning = _kernels_meaning(curve, model, bound)
    if meaning is None:
        contradicts = None if bound == "unknown" else _points_elsewhere(curve, bound)
        meaning = _TIE if curve.is_tie else _meaning(curve.is_flat, bound)
    conclusion = f"{_finding(curve)} {meaning}"
    return ProbeResult(curve.steps, curve.bend, curve.predicted_bend, contradicts, conclusion)
