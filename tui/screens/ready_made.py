"""Choosing one of the ready-made quantizations that the hub lists for a model."""

import threading
from collections.abc import Callable
from typing import ClassVar

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.message import Message
from textual.screen import ModalScreen
from textual.widgets import OptionList, Static

from gputop_llm.core.errors import Problem
from gputop_llm.core.text import one_line
from gputop_llm.tui.widgets.panel import literal

LookUp = Callable[[str], dict[str, str]]
"""From a model to a few words on each of its quantizations, by name. It waits, and may raise Problem."""


class _Found(Message):
    def __init__(self, offers: dict[str, str], hint: str) -> None:
        super().__init__()
        self.offers, self.hint = offers, hint


class ReadyMade(ModalScreen[str | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "back")]

    def __init__(self, model: str, look_up: LookUp) -> None:
        super().__init__()
        self._model, self._look_up = model, look_up
        self._names: list[str] = []

    def compose(self) -> ComposeResult:
        with Vertical(id="dialog") as dialog:
            dialog.border_title = literal(f"Ready-made quantizations of {one_line(self._model)}")
            yield OptionList(compact=True)
            yield Static("Asking the hub…", classes="hint")

    def on_mount(self) -> None:
        threading.Thread(target=self._ask, name="ready-made", daemon=True).start()

    def _ask(self) -> None:
        try:
            offers = self._look_up(self._model)
        except Problem as problem:
            self.post_message(_Found({}, str(problem)))
            return
        hint = "Others made these. Enter picks one" if offers else "The hub lists none in GGUF or EXL2"
        self.post_message(_Found(offers, f"{hint}; Esc goes back"))

    @on(_Found)
    def _list(self, found: _Found) -> None:
        self._names = list(found.offers)
        options = self.query_one(OptionList)
        options.add_options(literal(one_line(f"{name}  {note}")) for name, note in found.offers.items())
        options.highlighted = 0 if self._names else None
        self.query_one(".hint", Static).update(literal(one_line(found.hint)))

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        event.stop()
        self.dismiss(self._names[event.option_index])
