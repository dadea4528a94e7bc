"""Which of a bench's settings is fastest in each cell."""

from typing import NamedTuple

from gputop_llm.core.comparison import Entry, Figure, Result, differences
from gputop_llm.core.folds.bench_row import Row
from gputop_llm.core.sweep import Cell
from gputop_llm.core.tuning.goal import PhaseName


class Winner(NamedTuple):
    phase: PhaseName
    row: Row
    tok_s: float
    runner_up: Row
    ratio: float
    clear: bool
    """Its lead over the runner-up is more than the repeats' noise."""


def _figure(row: Row, phase: PhaseName) -> Figure:
    total = (row.decode if phase == "decode" else row.prefill).total
    return Figure(total.value, total.stdev, row.repeats)


def _winner(rows: list[Row], phase: PhaseName) -> Winner | None:
    ranked = sorted(
        (row for row in rows if _figure(row, phase).value), key=lambda row: _figure(row, phase).value or 0
    )
    if len(ranked) < 2:
        return None
    second, first = (Result({}, {"": Entry({phase: _figure(row, phase)})}) for row in ranked[-2:])
    lead = differences(second, first)[0]
    return Winner(
        phase, ranked[-1], lead.new_tok_s or 0, ranked[-2], lead.ratio or 1, lead.change == "faster"
    )


def winners(rows: tuple[Row, ...]) -> list[Winner]:
    by_cell: dict[Cell, list[Row]] = {}
    for row in rows:
        if row.variant:
            by_cell.setdefault(row.cell, []).append(row)
    found = (_winner(group, phase) for group in by_cell.values() for phase in ("decode", "prefill"))
    return [winner for winner in found if winner]
