"""The conversation. Only the visible rows are built, so a frame costs the same for any length."""

from functools import lru_cache

from rich.text import Text
from textual.geometry import Size
from textual.scroll_view import ScrollView
from textual.strip import Strip

from gputop_llm.core.commands import Turn
from gputop_llm.core.state import Snapshot
from gputop_llm.tui.look import ACCENT, GOOD, MUTED
from gputop_llm.tui.panel import set_title, to_strip
from gputop_llm.tui.wrapping import Wrapper

_PROMPT_STYLE = f"bold {ACCENT}"
_REASONING_STYLE = f"italic {MUTED}"
# A pasted document would push its own answer out of sight.
_PROMPT_SHOWN = 400


def _growing(turns: tuple[Turn, ...]) -> tuple[str, bool]:
    """The text that new tokens are added to, and whether that is still the reasoning."""
    last = turns[-1] if turns else Turn("")
    return (last.reasoning, True) if last.reasoning and not last.answer else (last.answer, False)


class Transcript(ScrollView, can_focus=True):
    def __init__(self) -> None:
        super().__init__(id="output")
        self._turns: tuple[Turn, ...] = ()
        self._streaming = False
        self._width = 0
        self._settled: list[tuple[str, str]] = []
        self._answer, self._style = Wrapper(2), ""
        self._strip = lru_cache(maxsize=256)(self._build_strip)

    def show(self, snapshot: Snapshot) -> None:
        self._update(snapshot.turns, snapshot.status == "generating")

    def on_resize(self) -> None:
        set_title(self, "Output")
        self._update(self._turns, self._streaming, resized=True)

    def _update(self, turns: tuple[Turn, ...], streaming: bool, resized: bool = False) -> None:
        # The last column is kept for the cursor.
        old, width = self._turns, self.size.width - self.styles.scrollbar_size_vertical - 1
        if turns == old and streaming == self._streaming and not resized:
            return
        follow = self.scroll_y >= self.max_scroll_y or len(turns) != len(old) or resized
        same_turn = turns and old and turns[:-1] == old[:-1] and turns[-1].prompt == old[-1].prompt
        (text, thinking), (before, thought) = _growing(turns), _growing(old)
        same_part = thinking == thought and (
            thinking or not same_turn or turns[-1].reasoning == old[-1].reasoning
        )
        if same_turn and same_part and width == self._width and text.startswith(before):
            last_row = len(self._settled) + len(self._answer.lines) - 1
            self._answer.feed(text[len(before) :])
            self.refresh_lines(last_row, self.size.height)
        else:
            self._rebuild(turns, width)
            self.refresh()
        self._turns, self._streaming, self._width = turns, streaming, width
        self.virtual_size = Size(width, len(self._settled) + len(self._answer.lines))
        if follow:
            self.scroll_to(y=self.max_scroll_y, animate=False, immediate=True, force=True)

    def _rebuild(self, turns: tuple[Turn, ...], width: int) -> None:
        self._settled, self._answer = [], Wrapper(width)
        for position, turn in enumerate(turns):
            if position:
                self._settled += [(line, self._style) for line in [*self._answer.lines, ""]]
            cut = f" … ({len(turn.prompt):,} characters)" if len(turn.prompt) > _PROMPT_SHOWN else ""
            prompt, self._answer = Wrapper(width), Wrapper(width)
            prompt.feed(f"> {turn.prompt[:_PROMPT_SHOWN]}{cut}")
            self._settled += [(line, _PROMPT_STYLE) for line in prompt.lines]
            text, thinking = _growing((turn,))
            if turn.reasoning:
                self._settled.append(("reasoning:", f"bold {MUTED}"))
            if turn.reasoning and not thinking:
                thoughts = Wrapper(width)
                thoughts.feed(turn.reasoning.strip())
                self._settled += [
                    *((line, _REASONING_STYLE) for line in thoughts.lines),
                    ("answer:", f"bold {MUTED}"),
                ]
            self._style = _REASONING_STYLE if thinking else ""
            self._answer.feed(text)

    def render_line(self, y: int) -> Strip:
        row, answer = self.scroll_offset.y + y, self._answer.lines
        if row < len(self._settled):
            return self._strip(*self._settled[row], False, self.size.width)
        row -= len(self._settled)
        is_last = row == len(answer) - 1
        return self._strip(
            answer[row] if row < len(answer) else "",
            self._style,
            self._streaming and is_last,
            self.size.width,
        )

    def _build_strip(self, text: str, style: str, cursor: bool, width: int) -> Strip:
        return to_strip(self, Text.assemble((text, style), ("▌" if cursor else "", GOOD)), width)
