"""Two runs side by side."""

from itertools import zip_longest
from os.path import commonprefix

from rich.text import Text

from gputop_llm.core.reruns import Pair
from gputop_llm.reports.words import reruns as words
from gputop_llm.tui.look import ACCENT, BAD, GOOD, MUTED, TRACK, cell, muted, wrap
from gputop_llm.tui.widgets.panel import Drawing

_NAME_WIDTH, _REMARK_WIDTH, _MOST_SIDE_WIDTH = 15, 27, 44
_ANSWER_SHOWN, _SHARED_SHOWN, _MOST_VALUE_LINES = 6000, 6, 3
_REMARK_STYLES = {True: f"bold {GOOD}", False: f"bold {BAD}", None: MUTED}


def _from_where_they_part(old: str, new: str, room: int) -> tuple[str, str]:
    """Two paths or two system prompts may agree for longer than there is room."""
    hidden = len(commonprefix([old, new])) - _SHARED_SHOWN  # noqa: RUF071
    if old == new or hidden <= 1 or max(len(old), len(new)) <= room:
        return old, new
    return f"…{old[hidden:]}", f"…{new[hidden:]}"


def _value_lines(value: str, width: int, style: str) -> list[Text]:
    lines = wrap(value, width, style)
    if len(lines) > _MOST_VALUE_LINES:
        lines[_MOST_VALUE_LINES - 1].append(" …")
    return lines[:_MOST_VALUE_LINES]


def _table_lines(row: words.Row, width: int, style: str = "") -> list[Text]:
    """In a narrow terminal the remark goes below its row."""
    has_column = width >= 66
    sides_width = width - _NAME_WIDTH - _REMARK_WIDTH * has_column
    room = max(1, min(_MOST_SIDE_WIDTH, sides_width // 2) - 1)
    columns = [_value_lines(value, room, style) for value in _from_where_they_part(row.old, row.new, room)]
    lines = [
        Text.assemble(cell(name, _NAME_WIDTH), cell(old, room), " ", cell(new, room), " ")
        for name, old, new in zip_longest([muted(row.name)], *columns, fillvalue=Text())
    ]
    remark = Text(row.remark, _REMARK_STYLES[row.is_better])
    if has_column:
        lines[0].append(remark)
    elif row.remark:
        lines.append(Text.assemble("  ", remark))
    return lines


def _answers(pair: Pair, width: int) -> list[Text]:
    half = (width - 3) // 2
    answers = (side[-1].run.answer for side in pair)
    columns = [wrap(text[:_ANSWER_SHOWN] + " …" * (len(text) > _ANSWER_SHOWN), half) for text in answers]
    return [
        Text.assemble(cell(old, half), (" │ ", TRACK), new)
        for old, new in zip_longest(*columns, fillvalue=Text())
    ]


def side_by_side(pair: Pair, width: int, is_running: bool = False) -> Drawing:
    heads = words.Row("", words.side_title(pair.old), words.side_title(pair.new))
    lines = [
        *wrap(words.conclusion(pair), width, "bold"),
        Text(),
        *_table_lines(heads, width, f"bold {MUTED}"),
    ]
    for row in words.change_rows(pair):
        lines += _table_lines(row._replace(remark="differs" * (width >= 66)), width, f"bold {ACCENT}")
    if not pair.changes:
        lines.append(muted("no setting differs"))
    for row in words.figure_rows(pair):
        lines += _table_lines(row, width)
    lines += [Text(), *wrap(words.noise_basis(pair), width, MUTED), Text()]
    lines += [
        *wrap(f"The answers are {words.answers_note(pair)}:", width, f"bold {MUTED}"),
        *_answers(pair, width),
    ]
    return Drawing(lines, Text.assemble("Side by side", ("  running again" * is_running, GOOD)))
