"""The words for two runs side by side."""

import math
from typing import NamedTuple

from gputop_llm.core.reruns import Attempt, Gap, Measure, Pair
from gputop_llm.core.text import one_line
from gputop_llm.core.units import MISSING, binary, duration, number, percent, whole
from gputop_llm.reports.words.explain import verdict_label

_NAMES = {"kv": "cache type", "draft": "drafting", "system": "system prompt", "cached_tokens": "from cache"}
_UNSET = {"seed": "random", "draft": "none", "system": "none", "draft_tokens": "adaptive"}
_MEASURES: dict[Measure, str] = {"decode": "decode tok/s", "prefill": "prefill tok/s", "ttft": "first token"}
_LONGEST_VALUE = 200
_LEAST_REPEATS = 4


class Row(NamedTuple):
    name: str
    old: str
    new: str
    remark: str = ""
    is_better: bool | None = None
    """None unless the gap is more than noise, on a machine that did nothing else."""


def side_title(side: tuple[Attempt, ...]) -> str:
    numbers = [str(each.run.number) for each in side]
    if len(numbers) > 3:
        return f"{len(numbers)} runs, to {numbers[-1]}"
    return f"run{'s' * (len(side) > 1)} {', '.join(numbers)}"


def _value(name: str, value: str | float | None) -> str:
    if value is None:
        return _UNSET.get(name, MISSING)
    if isinstance(value, str):
        return one_line(value[:_LONGEST_VALUE])
    return f"{value:,}" if isinstance(value, int) and name != "seed" else str(value).removesuffix(".0")


def change_rows(pair: Pair) -> list[Row]:
    old, new = pair.old[-1].setup, pair.new[-1].setup
    return [
        Row(_NAMES.get(name, name.replace("_", " ")), _value(name, old[name]), _value(name, new[name]))
        for name in pair.changes
    ]


def _remark(gap: Gap, is_faster: bool) -> str:
    if gap.ratio is None:
        return ""
    change = f"{gap.ratio - 1:+.0%}"
    if gap.noise is None:
        return f"{change}, noise unknown"
    reading = ("faster" if is_faster else "slower") if gap.is_real else "within noise"
    return f"{change}, {reading} (±{math.expm1(min(gap.noise, 5)):.0%})"


def _measure_row(pair: Pair, measure: Measure) -> Row:
    gap = pair.gap(measure)
    is_faster = ((gap.ratio or 1) > 1) != (measure == "ttft")

    def text(side: tuple[Attempt, ...], value: float | None) -> str:
        if measure == "ttft":
            return duration(value)
        is_estimate = value and any(getattr(each.run, measure).estimated for each in side)
        return "~" * bool(is_estimate) + number(value)

    old, new = text(pair.old, gap.old), text(pair.new, gap.new)
    is_better = is_faster if gap.is_real and not pair.disturbed else None
    return Row(_MEASURES[measure], old, new, _remark(gap, is_faster), is_better)


def _last_figures(attempt: Attempt) -> dict[str, str]:
    run, verdict = attempt.run, attempt.run.decode.verdict
    stopped = " (stopped)" * (run.finish_reason == "cancelled")
    return {
        "decode is": verdict_label(verdict) if run.decode.tokens else MISSING,
        "of its roof": percent(verdict.ceiling_fraction),
        "tokens out": "~" * run.estimated + whole(run.generated_tokens) + stopped,
        "tokens a pass": number(run.speculation.tokens_per_pass if run.speculation else None),
        "J/token": number(run.decode.joules_per_token),
        "peak memory": binary(run.peak_memory_bytes),
    }


def figure_rows(pair: Pair) -> list[Row]:
    old, new = _last_figures(pair.old[-1]), _last_figures(pair.new[-1])
    others = [Row(name, old[name], new[name]) for name in old if {old[name], new[name]} != {MISSING}]
    return [*(_measure_row(pair, measure) for measure in _MEASURES), *others]


def conclusion(pair: Pair) -> str:
    gap = pair.gap("decode")
    if gap.ratio is None:
        return "One side has too few tokens for a decode rate."
    if gap.is_real is None:
        return "The answers are too short to tell a gap in decode from noise."
    if not gap.is_real:
        return "The gap in decode is within noise."
    found = f"Decode is {abs(gap.ratio - 1):.0%} {'faster' if gap.ratio > 1 else 'slower'}"
    if pair.disturbed:
        runs = f"run{'s' * (len(pair.disturbed) > 1)} {', '.join(map(str, pair.disturbed[-5:]))}"
        return f"{found}, but other work shared the machine with {runs}, and may be the cause."
    if not pair.changes:
        return f"{found} with no setting changed: the machine's load or the answer's text did that."
    return f"{found}, which is more than noise."


def noise_basis(pair: Pair) -> str:
    if pair.gap("decode").from_repeats:
        return "Speeds are means over each side's runs; noise is their scatter, at 95%."
    more = max(1, _LEAST_REPEATS - len(pair.old) - len(pair.new))
    return (
        "Noise is judged within single runs, which misses drift between them. "
        f"Rerun {'once' if more == 1 else 'twice'} more to judge it from repeats."
    )


def answers_note(pair: Pair) -> str:
    old, new = pair.old[-1].run.answer, pair.new[-1].run.answer
    if old == new:
        return "the same"
    differing = (at for at, (one, other) in enumerate(zip(old, new, strict=False)) if one != other)
    shared = next(differing, min(len(old), len(new)))
    return f"the same for {shared:,} characters" if shared else "different from the start"


def pair_text(pair: Pair) -> str:
    """A plain table, for the clipboard."""
    rows = [Row("", side_title(pair.old), side_title(pair.new)), *change_rows(pair), *figure_rows(pair)]
    widths = [max(len(str(row[column])) for row in rows) for column in range(3)]
    lines = [
        f"{row.name:<{widths[0]}}  {row.old:<{widths[1]}}  {row.new:<{widths[2]}}  {row.remark}".rstrip()
        for row in rows
    ]
    return "\n".join([*lines, "", conclusion(pair), noise_basis(pair)])
