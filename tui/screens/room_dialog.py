"""The warning that a model will not fit, with the ways on."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import OptionList, Static

from gputop_llm.core.events import Failed
from gputop_llm.core.text import one_line
from gputop_llm.tui.controller import Controller
from gputop_llm.tui.widgets.panel import literal


class RoomDialog(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "close")]

    def __init__(self, warning: Failed, controller: Controller) -> None:
        super().__init__()
        self._warning, self._controller = warning, controller
        offer = (
            {f"Load it with a context of {warning.fitting_context:,}": "shorter"}
            if warning.fitting_context
            else {}
        )
        if warning.fitting_layout:
            offer["Load it with part of it in RAM"] = "offload"
        self._choices = offer | {"Do not load it": "cancel", "Load it as asked anyway": "anyway"}

    def compose(self) -> ComposeResult:
        with Vertical(id="dialog") as dialog:
            dialog.border_title = "Too large"
            yield Static(literal(one_line(self._warning.message)))
            yield OptionList(*self._choices, compact=True)
            yield Static("Enter chooses, Esc closes", classes="hint")

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        choice = list(self._choices.values())[event.option_index]
        if choice == "offload":
            self._controller.load_unchecked(None, self._warning.fitting_layout)
        elif choice != "cancel":
            self._controller.load_unchecked(self._warning.fitting_context if choice == "shorter" else None)
        self.dismiss()
