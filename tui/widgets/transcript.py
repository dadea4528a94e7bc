"""The conversation. Only the rows in sight are drawn, so a frame costs the same for any length."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from gputop_llm.core.commands import Turn
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.reports.words.speculation import speculation_brief
from gputop_llm.tui.look import ACCENT, GOOD, MUTED, Spans
from gputop_llm.tui.widgets.accepted_text import marked_rows
from gputop_llm.tui.widgets.panel import Drawing, Panel
from gputop_llm.tui.widgets.wrapping import Wrapper

# A pasted document would push its own answer out of sight.
_PROMPT_SHOWN = 400
_LABEL = f"bold {MUTED}"


class _WrappedTurn:
    def __init__(self, prompt: str, width: int) -> None:
        self._turn = Turn(prompt)
        self._prompt, self._reasoning, self._answer = Wrapper(width), Wrapper(width), Wrapper(width)
        cut = f" … ({len(prompt):,} characters)" if len(prompt) > _PROMPT_SHOWN else ""
        self._prompt.feed(f"> {prompt[:_PROMPT_SHOWN]}{cut}")

    def grow_to(self, turn: Turn) -> bool:
        """Wrap the text that the turn has gained. Return False if it is not a continuation of ours."""
        old = self._turn
        if turn is not old:
            grown = turn.answer.startswith(old.answer) and turn.reasoning.startswith(old.reasoning)
            if turn.prompt != old.prompt or not grown:
                return False
            self._reasoning.feed(turn.reasoning[len(old.reasoning) :])
            self._answer.feed(turn.answer[len(old.answer) :])
            self._turn = turn
        return True

    def marked(self, rows: list[str], first: int, count: int) -> list[Spans] | None:
        """Some of these rows with the drafted text marked; None unless they are an answer that has any."""
        if rows is not self._answer.lines or not self._turn.accepted or count <= 0 or first >= len(rows):
            return None
        return marked_rows(self._turn, rows, first, count)

    def blocks(self) -> list[tuple[list[str], str]]:
        """The rows of the prompt, the reasoning and the answer, each with their style."""
        blocks = [(self._prompt.lines, f"bold {ACCENT}")]
        if self._turn.reasoning:
            blocks += [(["reasoning:"], _LABEL), (self._reasoning.lines, f"italic {MUTED}")]
            return blocks + [(["answer:"], _LABEL), (self._answer.lines, "")] * bool(self._turn.answer)
        return [*blocks, (self._answer.lines, "")]


class Transcript(Panel[Snapshot], can_focus=True):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "move(-1)", show=False),
        Binding("down", "move(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("home", "page(-1000000)", show=False),
        Binding("end", "page(1000000)", show=False),
    ]

    def __init__(self) -> None:
        super().__init__(self._draw_turns, "output", lambda snapshot: (snapshot.turns, snapshot.status))
        self._wrapped: list[_WrappedTurn] = []
        self._width = self._last_top = 0
        self._top: int | None = None
        """The first row shown; None follows the end."""

    def _wrap(self, turns: tuple[Turn, ...], width: int) -> None:
        if width != self._width or len(turns) != len(self._wrapped):
            self._top = None
        known = self._wrapped if width == self._width else []
        # The oldest turns of a long conversation are dropped, so the first may be any of ours.
        start = next((n for n, each in enumerate(known) if turns and each.grow_to(turns[0])), len(known))
        self._wrapped, self._width = known[start : start + len(turns)], width
        for position, turn in enumerate(turns):
            if position >= len(self._wrapped) or not self._wrapped[position].grow_to(turn):
                self._wrapped[position:] = [_WrappedTurn(turn.prompt, width)]
                self._wrapped[position].grow_to(turn)

    def _draw_turns(self, snapshot: Snapshot, width: int, height: int) -> Drawing:
        self._wrap(snapshot.turns, width - 1)  # The last column is kept for the cursor.
        blocks = [(turn, *block) for turn in self._wrapped for block in [([""], ""), *turn.blocks()]][1:]
        total = sum(len(rows) for _, rows, _ in blocks)
        self._last_top = max(0, total - height)
        skip = self._last_top if self._top is None else min(self._top, self._last_top)
        below, lines = self._last_top - skip, list[Spans]()
        for turn, rows, style in blocks:
            room = height - len(lines)
            lines += turn.marked(rows, skip, room) or [[(row, style)] for row in rows[skip : skip + room]]
            skip = max(0, skip - len(rows))
        if lines and snapshot.status == "generating" and not below:
            lines[-1] = [*lines[-1], ("▌", GOOD)]
        drafts = snapshot.run.speculation if snapshot.run else None
        legend = f"  drafts underlined: {speculation_brief(drafts)}" if drafts else ""
        return Drawing(
            lines, f"Output  {below:,} more lines; PageDown goes on" if below else f"Output{legend}"
        )

    def action_move(self, rows: int) -> None:
        top = max(0, (self._last_top if self._top is None else self._top) + rows)
        self._top = top if top < self._last_top else None
        self.on_resize()

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(1, self.size.height - 1))

    def on_focus(self) -> None:
        self._painter.forget()

    on_blur = on_focus
