"""How the monitor's rows are shared among its three panels."""

from typing import NamedTuple

from gputop_llm.tui.monitor.draw_card import TWO_ROWS_FROM
from gputop_llm.tui.monitor.draw_gpus import PAIRED_FROM, gpu_table, note_lines
from gputop_llm.tui.monitor.view import Picture

# Without their frames. A chart has a title and a band of verdicts, and the table has its heads.
_LEAST_CHART, _LEAST_PROCESSES = 4, 4
_TALLEST_IN_ONE_ROW, _TALLEST = 11, 26
_FEW_GPUS = 4


class Heights(NamedTuple):
    """With their frames. The processes get the rest."""

    gpus: int
    charts: int


def heights(shown: Picture, width: int, height: int, frame: int) -> Heights:
    """They depend on the GPUs and not on the processes, so that nothing jumps when one starts."""
    count = len(shown.gpus)
    if not count:
        gpus = frame + len(gpu_table(shown, width, height).lines)
        return Heights(gpus, max(0, height - gpus))
    charts, processes = frame + _LEAST_CHART, frame + _LEAST_PROCESSES
    fixed = frame + 1 + len(note_lines(shown, width))
    halved = (count + 1) // 2 if width >= PAIRED_FROM else count
    for rows in (count, halved):
        spare = height - fixed - rows
        if spare >= charts + processes:
            return Heights(fixed + rows, frame + _chart_rows(spare - 2 * frame, count))
    room = max(frame + 2, height - processes)
    return Heights(fixed + count if fixed + count <= room else min(room, fixed + halved), 0)


def _chart_rows(spare: int, gpu_count: int) -> int:
    half = spare // 2
    if half >= TWO_ROWS_FROM and gpu_count <= _FEW_GPUS:
        return min(_TALLEST, spare * 3 // 10 * 2)
    return min(_TALLEST_IN_ONE_ROW, half)
