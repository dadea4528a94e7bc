"""Asking what to race or to bench, in the words of the command line."""

import re
import shlex
from collections.abc import Callable
from typing import ClassVar, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, Static

from gputop_llm.core.commands import SUGGESTED
from gputop_llm.core.errors import Problem
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.text import one_line
from gputop_llm.tui.widgets.ordered_input import OrderedInput
from gputop_llm.tui.widgets.panel import literal

Job = TypeVar("Job")

RACE_HINT = "Two to six models, or one with --quants or --kv. The first is the reference."
BENCH_HINT = (
    "As it is, a sweep of about a minute. To choose, add lists such as --batch 1,4,16 --prompt-tokens 512 "
    "--gen-tokens 64 --depth 0,2048, and --max-ttft 500ms or --min-tok-s 20."
)


def race_suggestion(snapshot: Snapshot) -> str:
    """A race that the loaded model can enter."""
    if snapshot.model is None or snapshot.requested is None:
        return f"{SUGGESTED} --quants F16,Q8_0,Q4_0"
    name = one_line(snapshot.requested)
    if snapshot.model.server:
        return f"{shlex.quote(name)} "
    if snapshot.model.engine == "exllamav2" or (name.endswith(".gguf") and snapshot.model.format != "F16"):
        return f"{shlex.quote(name)} --kv f16,q8,q4"
    return f"{shlex.quote(re.sub(r':[A-Za-z0-9_]+$', '', name))} --quants F16,Q8_0,Q4_0"


def bench_suggestion(snapshot: Snapshot) -> str:
    return (
        shlex.quote(one_line(snapshot.requested)) + " "
        if snapshot.model and snapshot.requested
        else f"{SUGGESTED} "
    )


class JobDialog(ModalScreen[Job]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss", "close")]

    def __init__(self, title: str, suggestion: str, hint: str, start: Callable[[str], Job]) -> None:
        super().__init__()
        self._title, self._suggestion, self._hint, self._start = title, suggestion, hint, start

    def compose(self) -> ComposeResult:
        with Vertical(id="dialog") as dialog:
            dialog.border_title = self._title
            box = OrderedInput("MODEL and flags")
            box.value = self._suggestion
            yield box
            yield Static(f"{self._hint} Enter starts, Esc closes.", classes="hint")

    def on_mount(self) -> None:
        self.query_one(Input).action_end()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        try:
            self.dismiss(self._start(event.value))
        except Problem as problem:
            self.query_one(".hint", Static).update(literal(one_line(str(problem))).stylize("bold $error"))
