"""The prompt box: several lines, history, and the user's editor.

Textual's TextArea would add to every start, even a monitor's, which never shows this box.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from textual import events
from textual.binding import Binding, BindingType
from textual.message import Message

from gputop_llm.core.errors import Problem
from gputop_llm.core.prompt_count import PromptCount
from gputop_llm.core.text import printable
from gputop_llm.tui.widgets.panel import Drawing, Panel
from gputop_llm.tui.widgets.prompt_rows import PromptView, prompt_rows
from gputop_llm.tui.widgets.text_buffer import TextBuffer

_MOST_ROWS = 8
_MOVES = {
    "left": "left", "right": "right", "ctrl+left": "word_left", "ctrl+right": "word_right",
    "home": "home", "ctrl+a": "home", "end": "end", "ctrl+e": "end",
}  # fmt: skip
_ERASURES = {
    "backspace": "left", "delete": "right", "ctrl+w": "word_left", "alt+backspace": "word_left",
    "ctrl+backspace": "word_left", "ctrl+u": "home", "ctrl+k": "end",
}  # fmt: skip


def _typed(text: str) -> str:
    # Terminals send the line ends of a paste as carriage returns.
    return printable(text.replace("\r\n", "\n").replace("\r", "\n"))


class PromptBox(Panel[PromptView], can_focus=True):
    @dataclass
    class Sent(Message):
        prompt: str

    class Changed(Message):
        pass

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("enter", "send", show=False, tooltip="Send the prompt as the conversation's next turn"),
        Binding("ctrl+j,shift+enter", "new_line", show=False, tooltip="Start a new line of the prompt"),
        Binding("ctrl+x", "edit", show=False, tooltip="Write the prompt in $VISUAL or $EDITOR"),
        Binding("up", "recall(-1)", show=False, tooltip="Go a line up, or recall an earlier prompt"),
        Binding("down", "recall(1)", show=False, tooltip="Go a line down, or recall a later prompt"),
    ]

    def __init__(
        self,
        first_prompt: str | None,
        placeholder: str = "type a prompt",
        stored_history: Callable[[], list[str]] | None = None,
    ) -> None:
        """`stored_history` is called when a prompt is first recalled."""
        super().__init__(self._draw_rows, "prompt")
        self._placeholder, self._stored_history = placeholder, stored_history
        self._buffer = TextBuffer()
        self._prompt_size: PromptCount | None = None
        self._history = [_typed(first_prompt)] if first_prompt else []
        self._steps_back = 0
        self._draft = ""

    @property
    def value(self) -> str:
        return self._buffer.text

    @value.setter
    def value(self, text: str) -> None:
        self._change(TextBuffer(text, len(text)))

    def show_size(self, size: PromptCount | None) -> None:
        self._prompt_size = size
        self._show_text()

    def _change(self, buffer: TextBuffer) -> None:
        old, self._buffer = self._buffer, buffer
        if not buffer.text:
            self._prompt_size = None
        self._show_text()
        if buffer.text != old.text:
            self.post_message(self.Changed())

    def _show_text(self) -> None:
        self.show(PromptView(self._buffer, self._prompt_size, self.has_focus))

    def _draw_rows(self, view: PromptView, width: int, _: int) -> Drawing:
        most_rows = max(1, min(_MOST_ROWS, (self.app.size.height - 8) // 4))
        return Drawing(prompt_rows(view, self._placeholder, width, most_rows))

    def on_mount(self) -> None:
        self.watch(self, "has_focus", self._show_text)

    def check_consume_key(self, key: str, character: str | None) -> bool:
        return character is not None and character.isprintable()

    async def on_key(self, event: events.Key) -> None:
        """Act at once: a binding runs only after its key has bubbled up, so a burst would be reordered."""
        buffer = self._buffer
        if event.is_printable and event.character:
            self._change(buffer.inserted(_typed(event.character)))
        elif event.key in _MOVES:
            self._change(buffer._replace(cursor=buffer.place(_MOVES[event.key])))
        elif event.key in _ERASURES:
            self._change(buffer.erased_to(buffer.place(_ERASURES[event.key])))
        elif (active := self.screen.active_bindings.get(event.key)) and active.node is self:
            await self.run_action(active.binding.action)
        else:
            return
        event.stop()
        event.prevent_default()

    def on_paste(self, event: events.Paste) -> None:
        self._change(self._buffer.inserted(_typed(event.text)))
        event.stop()

    def action_new_line(self) -> None:
        self._change(self._buffer.inserted("\n"))

    def action_send(self) -> None:
        prompt = self.value
        if prompt.strip():
            self._history = [*(old for old in self._history if old != prompt), prompt]
            self._steps_back, self.value = 0, ""
            self.post_message(self.Sent(prompt))

    def action_recall(self, step: int) -> None:
        if moved := self._buffer.on_next_line(step):
            self._change(moved)
            return
        if self._stored_history:
            stored, self._stored_history = self._stored_history(), None
            self._history[:0] = [prompt for prompt in stored if prompt not in self._history]
        if not self._steps_back:
            self._draft = self.value
        steps_back = min(len(self._history), max(0, self._steps_back - step))
        if steps_back != self._steps_back:
            self._steps_back = steps_back
            text = self._history[-steps_back] if steps_back else self._draft
            # On the line from which the same key goes on through the history.
            self._change(TextBuffer(text, TextBuffer(text).line_end if step < 0 else len(text)))

    def action_edit(self) -> None:
        from gputop_llm.tui.editor import edited

        try:
            self.value = _typed(edited(self.app, self.value))
        except Problem as problem:
            self.notify(str(problem), severity="error", markup=False)
