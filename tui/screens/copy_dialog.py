"""Getting an answer or its figures out: to the clipboard, or to a file."""

from collections.abc import Callable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import OptionList, Static

from gputop_llm.core.errors import Problem
from gputop_llm.core.text import one_line, printable
from gputop_llm.tui.clipboard import copy
from gputop_llm.tui.widgets.panel import literal


class CopyDialog(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "close")]

    def __init__(self, texts: dict[str, str], save: Callable[[str, str], str]) -> None:
        """`texts` are by their kind, such as `answer`."""
        super().__init__()
        # A control character would act on the terminal that the text is pasted into.
        self._texts, self._save = {kind: printable(text) for kind, text in texts.items()}, save

    def compose(self) -> ComposeResult:
        with Vertical(id="dialog") as dialog:
            dialog.border_title = "Copy"
            yield OptionList(
                *(f"Copy the {kind}" for kind in self._texts),
                *(f"Save the {kind} in a file" for kind in self._texts),
                compact=True,
            )
            yield Static("Copying needs a terminal with OSC 52. Enter chooses, Esc closes", classes="hint")

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        to_file, position = divmod(event.option_index, len(self._texts))
        kind, text = list(self._texts.items())[position]
        try:
            if to_file:
                told = self._save(kind, text)
            else:
                copy(self.app, text)
                told = (
                    f"Sent the {kind} to your terminal's clipboard. If nothing pastes, Ctrl+Y saves a file."
                )
        except Problem as problem:
            offer = "" if to_file else " Enter saves a file."
            self.query_one(".hint", Static).update(
                literal(one_line(f"{problem}{offer}")).stylize("bold $error")
            )
            event.option_list.highlighted = len(self._texts) + position
        else:
            self.notify(told, markup=False)
            self.dismiss()
