"""The question before a signal is sent."""

import signal
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import OptionList, Static

from gputop_llm.tui.monitor.draw_processes import process_facts
from gputop_llm.tui.monitor.view import Row
from gputop_llm.tui.widgets.panel import literal

# The first is highlighted, so that a stray Enter harms nothing.
_CHOICES = {
    "Send nothing": None,
    "SIGTERM: ask it to end": signal.SIGTERM,
    "SIGINT: as Ctrl+C would": signal.SIGINT,
    "SIGKILL: end it at once; unsaved work is lost": signal.SIGKILL,
}
_LONGEST_FACT = 120


class SignalDialog(ModalScreen[signal.Signals | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "close")]

    def __init__(self, row: Row) -> None:
        super().__init__()
        self._row = row

    def compose(self) -> ComposeResult:
        facts = process_facts(self._row)
        with Vertical(id="dialog") as dialog:
            dialog.border_title = f"Send a signal to process {self._row.process.pid}?"
            for name, text in facts:
                cut = text if len(text) <= _LONGEST_FACT else text[:_LONGEST_FACT] + "…"
                yield Static(literal(f"{name:<9}").stylize("dim").append(literal(cut)))
            yield OptionList(*_CHOICES, compact=True)
            yield Static("Enter chooses, Esc closes", classes="hint")

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(list(_CHOICES.values())[event.option_index])
