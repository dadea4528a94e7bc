"""Choosing a model: one from the hub cache, or any typed path or id."""

import threading
from collections.abc import Callable
from typing import ClassVar

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.message import Message
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from gputop_llm.core.address import is_address
from gputop_llm.core.commands import SUGGESTED
from gputop_llm.core.errors import NoRoom, Problem
from gputop_llm.core.text import one_line
from gputop_llm.tui.screens.ready_made import LookUp, ReadyMade
from gputop_llm.tui.widgets.ordered_input import OrderedInput
from gputop_llm.tui.widgets.panel import literal

_HINT = "Enter loads, Tab copies a name (to add :Q4_0, say), F2 lists its ready-made versions, Esc closes"


def _way_on(model: str, problem: Problem) -> str:
    """Empty where the load could only fail."""
    if isinstance(problem, NoRoom):
        return "Enter again unloads it, and offers ways to load this one."
    return "Enter again unloads it and waits for the server." if is_address(model) else ""


class _Checked(Message):
    def __init__(self, model: str, problem: Problem | None) -> None:
        super().__init__()
        self.model, self.problem = model, problem


class Picker(ModalScreen[str | None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss", "close"),
        Binding("f2", "ready_made", "ready-made", show=False),
        Binding("up", "move(-1)", "previous", show=False),
        Binding("down", "move(1)", "next", show=False),
        Binding("tab", "complete", "complete", show=False, priority=True),
    ]

    def __init__(
        self,
        recent: list[str],
        cached: list[str],
        servers: dict[str, str],
        check: Callable[[str], None] | None = None,
        ready_made: LookUp | None = None,
        chosen: str | None = None,
    ) -> None:
        """`check` raises Problem for a model that could not load. It is called on a thread.

        `chosen` is checked at once, as if it had been typed.
        """
        super().__init__()
        self._check, self._ready_made, self._first = check, ready_made, chosen
        self._checking: str | None = None
        self._refused: str | None = None
        """What a second Enter loads in spite of its check."""
        self._notes = (
            {SUGGESTED: "download, 0.7 GB"}
            | dict.fromkeys(cached, "cached")
            | dict.fromkeys(recent, "recent")
            | servers
        )
        self._known = list(dict.fromkeys([*recent, *servers, *cached, SUGGESTED]))
        self._choices: list[str] = []

    def compose(self) -> ComposeResult:
        with Vertical(id="dialog") as dialog:
            dialog.border_title = "Load a model"
            yield OrderedInput("filter, or type a path, owner/name[:QUANT] or host:port")
            options = OptionList(compact=True)
            options.can_focus = False
            yield options
            yield Static(_HINT, classes="hint")

    def on_mount(self) -> None:
        self._offer(self._first or "")
        if self._first:
            self._choose()

    def on_input_changed(self, event: Input.Changed) -> None:
        self._checking = self._refused = None
        self._say(_HINT)
        self._offer(event.value.strip())

    def _offer(self, typed: str) -> None:
        matches = [name for name in self._known if typed.lower() in name.lower() and name != typed]
        # A path or an id is meant as typed; a bare word is more likely a filter.
        exact = [typed] if typed else []
        self._choices = (
            exact + matches if "/" in typed or is_address(typed) or typed in self._known else matches + exact
        )
        options = self.query_one(OptionList)
        options.clear_options()
        options.add_options(
            literal(one_line(name)).append(
                literal("  " + one_line(self._notes.get(name, "as typed"))).stylize("dim")
            )
            for name in self._choices
        )
        options.highlighted = 0

    def _chosen(self) -> str:
        return self._choices[self.query_one(OptionList).highlighted or 0]

    def action_move(self, step: int) -> None:
        options = self.query_one(OptionList)
        options.highlighted = ((options.highlighted or 0) + step) % len(self._choices)

    def action_ready_made(self) -> None:
        def take(model: str | None) -> None:
            if model:
                box = self.query_one(Input)
                box.value, box.cursor_position = model, len(model)

        if self._ready_made:
            self.app.push_screen(ReadyMade(self._chosen(), self._ready_made), take)

    def action_complete(self) -> None:
        box = self.query_one(Input)
        box.value = self._chosen()
        box.cursor_position = len(box.value)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        self._choose()

    def on_option_list_option_selected(self) -> None:
        self._choose()

    def _say(self, text: str, style: str = "") -> None:
        self.query_one(".hint", Static).update(literal(one_line(text)).stylize(style))

    def _choose(self) -> None:
        model, check = self._chosen(), self._check
        if check is None or model == self._refused:
            self.dismiss(model)
        elif model != self._checking:
            self._checking = model
            self._say("Checking it, while the loaded model stays. Esc closes")
            threading.Thread(target=self._run_check, args=[check, model], daemon=True).start()

    def _run_check(self, check: Callable[[str], None], model: str) -> None:
        problem = None
        try:
            check(model)
        except Problem as error:
            problem = error
        self.post_message(_Checked(model, problem))

    @on(_Checked)
    def _after_check(self, event: _Checked) -> None:
        if event.model != self._checking or not self.is_current:
            return
        self._checking = None
        if event.problem is None:
            self.dismiss(event.model)
            return
        way_on = _way_on(event.model, event.problem)
        self._refused = event.model if way_on else None
        self._say(f"{event.problem} The loaded model stays. {way_on}", "bold $error")
