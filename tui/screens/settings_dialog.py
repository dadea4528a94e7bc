"""Changing how the model is loaded and how it answers."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, Label, Static

from gputop_llm.core.errors import Problem
from gputop_llm.core.text import one_line, printable
from gputop_llm.tui.controller import Controller
from gputop_llm.tui.widgets.ordered_input import OrderedInput
from gputop_llm.tui.widgets.panel import literal

# Each field's label, what it means when empty, and a hint.
_FIELDS = {
    "temperature": ("temperature", "0.7", "0 is greedy"),
    "top_k": ("top k", "40", "0 is off"),
    "top_p": ("top p", "0.9", "1 is off"),
    "min_p": ("min p", "0", "0 is off"),
    "repeat_penalty": ("repeat penalty", "1", "1 is off"),
    "seed": ("seed", "random", ""),
    "max_tokens": ("max tokens", "512", "the longest answer"),
    "system": ("system prompt", "none", "text, or @path"),
    "context": ("context *", "automatic", "such as 8k"),
    "kv": ("cache type *", "f16", "f16, q8 or q4"),
    "threads": ("threads *", "automatic", "for llama.cpp"),
    "draft": ("draft *", "none", "ngram, or a small model"),
    "draft_tokens": ("draft tokens *", "adaptive", "1 to 32"),
}
# These stand for a newline and a tab in a field of one line.
_SHOWN, _MEANT = str.maketrans("\n\t", "⏎⇥"), str.maketrans("⏎⇥", "\n\t")


class SettingsDialog(ModalScreen[None]):
    AUTO_FOCUS = "Input"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss", "close"),
        Binding("up", "app.focus_previous", show=False, priority=True),
        Binding("down", "app.focus_next", show=False, priority=True),
    ]

    def __init__(self, controller: Controller) -> None:
        super().__init__()
        self._controller = controller
        self._before = {
            name: printable(text).translate(_SHOWN) for name, text in controller.settings().items()
        }
        model = controller.snapshot().model
        self._is_server = bool(model and model.server)
        in_force = {"context": model.known_context, "threads": model.threads} if model else {}
        self._fields = {
            name: OrderedInput(f"{empty}: {in_force[name]:,}" if in_force.get(name) else empty, f"set-{name}")
            for name, (label, empty, _) in _FIELDS.items()
            if not (self._is_server and label.endswith("*"))
        }

    def compose(self) -> ComposeResult:
        with Vertical(id="dialog") as dialog:
            dialog.border_title = "Settings"
            with VerticalScroll(can_focus=False):
                for name, field in self._fields.items():
                    label, _, hint = _FIELDS[name]
                    field.value = self._before[name]
                    hints = [Label(hint, classes="aside")] if self.app.size.width >= 70 else []
                    yield Horizontal(Label(label), field, *hints, classes="form")
            note = "The rest are the server's own." if self._is_server else "* reloads the model."
            yield Static(f"Enter applies, Esc closes. {note}", classes="hint")

    def on_descendant_focus(self) -> None:
        if isinstance(self.focused, Input):
            self.focused.action_end()

    def on_input_submitted(self, event: Input.Submitted) -> None:
        event.stop()
        changes = {
            name: field.value.translate(_MEANT).strip()
            for name, field in self._fields.items()
            if field.value != self._before[name]
        }
        try:
            reloads = bool(changes) and self._controller.adjust(**changes)
        except Problem as problem:
            self.query_one(".hint", Static).update(literal(one_line(str(problem))).stylize("bold $error"))
            return
        if changes:
            done = "Reloading the model." if reloads else "Changed, with no reload."
            self.notify(f"{done} Ctrl+R runs the last prompt again.", timeout=3)
        self.dismiss()
