"""Marking the parts of a wrapped answer that came from drafts.

Wrapping changes only white space, so rows and text are lined up by their other characters, from the end.
"""

from itertools import groupby

from gputop_llm.core.commands import Turn
from gputop_llm.core.text import printable
from gputop_llm.tui.look import GOOD, Spans

# Underlined, so that it shows without colour too.
ACCEPTED = f"underline {GOOD}"


def _ink(text: str) -> int:
    return len("".join(text.split()))


def _last_flags(turn: Turn, count: int) -> list[bool]:
    """Whether each of the answer's last visible characters was drafted, the last one first."""
    flags: list[bool] = []
    end = len(turn.answer)
    for start, stop in reversed(turn.accepted):
        flags += [False] * _ink(printable(turn.answer[stop:end]))
        flags += [True] * _ink(printable(turn.answer[start:stop]))
        end = start
        if len(flags) >= count:
            break
    return flags[:count] + [False] * (count - len(flags))


def marked_rows(turn: Turn, rows: list[str], first: int, count: int) -> list[Spans]:
    """`count` of the answer's wrapped `rows`, from `first` on."""
    flags = _last_flags(turn, sum(map(_ink, rows[first:])))
    lines: list[Spans] = []
    for row in rows[first : first + count]:
        styles, pending, was_drafted = [], 0, False
        for character in row:
            if character.isspace():
                pending += 1
                continue
            is_drafted = flags.pop()
            styles += [is_drafted and was_drafted] * pending + [is_drafted]
            pending, was_drafted = 0, is_drafted
        pairs = zip(row, styles + [False] * pending, strict=True)
        runs = groupby(pairs, key=lambda pair: pair[1])
        lines.append(
            [("".join(each for each, _ in run), ACCEPTED if drafted else "") for drafted, run in runs]
        )
    return lines
