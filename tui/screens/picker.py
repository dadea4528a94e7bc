"""Choosing a model: one from the hub cache, or any typed path or id."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from gputop_llm.core.address import is_address
from gputop_llm.core.commands import SUGGESTED
from gputop_llm.core.text import one_line
from gputop_llm.tui.widgets.ordered_input import OrderedInput
from gputop_llm.tui.widgets.panel import literal


class Picker(ModalScreen[str | None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss", "close"),
        Binding("up", "move(-1)", "previous", show=False),
        Binding("down", "move(1)", "next", show=False),
        Binding("tab", "complete", "complete", show=False, priority=True),
    ]

    def __init__(self, recent: list[str], cached: list[str], servers: dict[str, str]) -> None:
        super().__init__()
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
            yield Static("Enter loads, Tab copies a name (to add :Q4_0, say), Esc closes", classes="hint")

    def on_mount(self) -> None:
        self._offer("")

    def on_input_changed(self, event: Input.Changed) -> None:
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

    def action_complete(self) -> None:
        box = self.query_one(Input)
        box.value = self._chosen()
        box.cursor_position = len(box.value)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        self.dismiss(self._chosen())

    def on_option_list_option_selected(self) -> None:
        self.dismiss(self._chosen())
