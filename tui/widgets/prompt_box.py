"""The one-line prompt box, with history and multi-line paste."""

from dataclasses import dataclass
from typing import ClassVar

from textual import events
from textual.binding import Binding, BindingType
from textual.message import Message

from gputop_llm.core.text import printable
from gputop_llm.tui.widgets.ordered_input import OrderedInput

# Stand for a newline and a tab while the text is in the box.
_SHOWN = str.maketrans("\n\t", "⏎⇥")
_MEANT = str.maketrans("⏎⇥", "\n\t")


def _as_line(text: str) -> str:
    # Terminals send the line ends of a paste as carriage returns.
    return printable(text.replace("\r\n", "\n").replace("\r", "\n")).translate(_SHOWN)


class PromptBox(OrderedInput):
    @dataclass
    class Sent(Message):
        prompt: str

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "enter", "send", "send", show=False, tooltip="Send the prompt as the conversation's next turn"
        ),
        Binding("up", "recall(-1)", "earlier", show=False, tooltip="Recall an earlier prompt"),
        Binding("down", "recall(1)", "later", show=False, tooltip="Recall a later prompt"),
    ]

    def __init__(self, first_prompt: str | None, placeholder: str = "type a prompt") -> None:
        super().__init__(placeholder, "prompt")
        self._history = [_as_line(first_prompt)] if first_prompt else []
        self._position = len(self._history)
        self._draft = ""

    def action_send(self) -> None:
        if not self.value.strip():
            return
        line, self.value = self.value, ""
        if self._history[-1:] != [line]:
            self._history.append(line)
        self._position = len(self._history)
        self.post_message(self.Sent(line.translate(_MEANT)))

    def action_recall(self, step: int) -> None:
        if self._position == len(self._history):
            self._draft = self.value
        self._position = min(len(self._history), max(0, self._position + step))
        self.value = [*self._history, self._draft][self._position]
        self.cursor_position = len(self.value)

    def on_paste(self, event: events.Paste) -> None:
        """Insert every pasted line, where Input would keep only the first."""
        self.replace(_as_line(event.text), *self.selection)
        event.prevent_default()
        event.stop()
