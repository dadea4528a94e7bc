"""Asking which lanes to race, in the words of the command line."""

import re
import shlex
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, Static

from gputop_llm.core.errors import Problem
from gputop_llm.core.state import Snapshot
from gputop_llm.core.text import one_line
from gputop_llm.tui.controller import Controller, RaceController
from gputop_llm.tui.ordered_input import OrderedInput
from gputop_llm.tui.panel import literal
from gputop_llm.tui.picker import SUGGESTED

_HINT = (
    "Two to six models, or one with --quants or --kv. The first is the reference. Enter starts, Esc closes."
)


def suggestion(snapshot: Snapshot) -> str:
    """A race that the loaded model can enter."""
    if snapshot.model is None or snapshot.requested is None:
        return f"{SUGGESTED} --quants F16,Q8_0,Q4_0"
    name = one_line(snapshot.requested)
    if snapshot.model.engine == "exllamav2" or (name.endswith(".gguf") and snapshot.model.format != "F16"):
        return f"{shlex.quote(name)} --kv f16,q8,q4"
    return f"{shlex.quote(re.sub(r':[A-Za-z0-9_]+$', '', name))} --quants F16,Q8_0,Q4_0"


class RaceDialog(ModalScreen[RaceController | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "close")]

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self._controller = controller

    def compose(self) -> ComposeResult:
        with Vertical(id="dialog") as dialog:
            dialog.border_title = "Race"
            box = OrderedInput("MODEL MODEL, or MODEL --quants F16,Q4_0")
            box.value = suggestion(self._controller.snapshot())
            yield box
            yield Static(_HINT, classes="hint")

    def on_mount(self) -> None:
        self.query_one(Input).action_end()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        try:
            self.dismiss(self._controller.open_race(event.value))
        except Problem as problem:
            self.query_one(".hint", Static).update(literal(one_line(str(problem))).stylize("bold $error"))
