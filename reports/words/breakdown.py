"""A decode step's parts in words and figures, for the screen and the plain report alike."""

from typing import NamedTuple

from gputop_llm.core.folds.breakdown import Breakdown, StepPart
from gputop_llm.core.folds.run import Run
from gputop_llm.core.step_times import PartName
from gputop_llm.core.units import decimal, duration, percent

LETTERS: dict[PartName, str] = {
    "attention": "A", "cache": "C", "feed_forward": "F", "layers": "L", "head": "O", "sampling": "S",
    "host": "H",
}  # fmt: skip
_TITLES: dict[PartName, str] = {
    "attention": "attention weights", "cache": "cache", "feed_forward": "feed-forward",
    "layers": "unsplit layers", "head": "output head", "sampling": "sampling", "host": "host",
}  # fmt: skip
# From this share of its roof on, a part has little left to gain.
_NEAR_ITS_ROOF = 0.7


class Row(NamedTuple):
    part: str
    time: str
    share: str
    read: str
    rate: str
    of_roof: str


HEADINGS = Row("part", "time", "share", "read", "rate", "of its roof")


def part_title(run: Run, name: PartName) -> str:
    layers = run.model.shape.layers if run.model.shape else ()
    merged = run.step_times.merged if run.step_times else None
    if name == "feed_forward" and any(layer.routed.bytes for layer in layers):
        return "experts"
    recurrent = {index for index, layer in enumerate(layers) if layer.state_bytes}
    if name == "layers" and merged and recurrent and recurrent >= {*merged.mixers, *merged.whole}:
        return "recurrent layers"
    return _TITLES[name]


def part_row(run: Run, result: Breakdown, part: StepPart) -> Row:
    mark = "~" * result.scaled
    return Row(
        part_title(run, part.name),
        mark + duration(part.seconds),
        percent(part.share),
        decimal(part.bytes or None, "B"),
        mark * bool(part.bytes) + decimal(part.bytes_s, "B/s"),
        f"{mark + percent(part.roof_fraction):>5} {part.roof}" if part.roof else f"{'-':>5}",
    )


def bar_cells(result: Breakdown, width: int) -> list[int]:
    """Each part's columns. They fill the width, and what rounding leaves goes to the largest remainders."""
    exact = [part.share * width for part in result.parts]
    cells = [int(columns) for columns in exact]
    by_remainder = sorted(range(len(cells)), key=lambda index: cells[index] - exact[index])
    for index in by_remainder[: width - sum(cells)]:
        cells[index] += 1
    return cells


def conclusion(run: Run, result: Breakdown) -> str:
    part = result.furthest
    if part is None or part.roof_fraction is None:
        largest = max(result.parts, key=lambda each: each.seconds)
        return (
            f"The largest part is the {part_title(run, largest.name)}, with {percent(largest.share)} of the "
            "time. No part that takes much of it has a roof to be set against."
        )
    title, fraction = part_title(run, part.name), part.roof_fraction
    finding = (
        f"Furthest from its roof: the {title}, at {percent(fraction)} of the {part.roof} roof, with "
        f"{percent((part.bytes or 0) / result.bytes)} of the bytes and {percent(part.share)} of the time."
    )
    if fraction >= _NEAR_ITS_ROOF:
        return f"{finding} So better kernels have little to gain; only less work would help much."
    return f"{finding} At the roof, a step would be {percent(part.share * (1 - fraction))} shorter."


def method_note(run: Run, result: Breakdown) -> str:
    """How far the parts can be trusted."""
    sentences = [
        f"The timed parts add up to {duration(result.timed_s)}; a plain step took {duration(result.plain_s)}."
    ]
    if result.is_rough:
        sentences.append("That is far apart, so the split is rough.")
    if result.scaled:
        sentences.append("~ marks shares of the plain step.")
    if any((part.roof_fraction or 0) > 1 for part in result.parts):
        sentences.append("A part above its roof stays in a cache, or the roof is low.")
    if run.speculation:
        sentences.append("These steps had no drafts.")
    return " ".join(sentences)


def heading(result: Breakdown) -> str:
    return f"one decode step, at {result.context:,.0f} tokens of context"
