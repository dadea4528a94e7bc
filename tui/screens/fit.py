"""Fit: a form, and predictions that follow it key by key."""

import threading
import time
import warnings
from collections.abc import Callable
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container, Horizontal
from textual.widgets import Input, Label

from gputop_llm.core.errors import InputNote, Problem
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.text import one_line
from gputop_llm.reports.words.fit import FitReport
from gputop_llm.tui.panels import draw_fit
from gputop_llm.tui.panels.draw_fit import FitView
from gputop_llm.tui.screens.detail import Detail
from gputop_llm.tui.screens.help import FIT_TERMS, help_screen
from gputop_llm.tui.screens.live import LiveScreen
from gputop_llm.tui.widgets.ordered_input import OrderedInput
from gputop_llm.tui.widgets.panel import Panel

_TYPING_S = 0.7
# By row: each field's flag and what it means when empty.
_FORM = (
    {"model": "llama-3-8b", "quant": "its own", "gpu": "all"},
    {"context": "4096", "batch": "1", "kv": "f16"},
    {"count": "1", "split": "layer", "price": "launch"},
    {"engine": "auto", "users": "", "min_tok_s": "", "budget": "", "ram": "own", "ram_bandwidth": "own"},
)
_LABELS = {"min_tok_s": "tok/s", "ram_bandwidth": "GB/s"}
_ANY_MODEL = ("any", "all")
_MORE_TERMS = (
    ("any", "as the model: the well-known ones that run on the gpu"),
    ("engine", "llamacpp, exllamav2, vllm or sglang; the last two take FP8, AWQ, NVFP4 and kv fp8"),
    ("users, tok/s", "find the cheapest cards that give so many at once this rate each"),
    ("budget", "list only what so many dollars buy"),
    ("ram, GB/s", "the RAM for what does not fit, such as 64G, and its measured read rate"),
)
# Catching warnings changes the whole process, so two forms must not do it at once.
_CATCHING = threading.Lock()


class FitScreen(LiveScreen):
    AUTO_FOCUS = "#fit-quant"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss", "back", tooltip="Back to the dashboard"),
        Binding("tab", "app.focus_next", "field", priority=True, tooltip="Next field; Shift+Tab goes back"),
        Binding("shift+tab", "app.focus_previous", show=False, priority=True),
        Binding("up", "move(-1)", "card", show=False, priority=True),
        Binding(
            "down",
            "move(1)",
            "card",
            key_display="↑↓",
            priority=True,
            tooltip="Select a card; also Up, PageUp and PageDown",
        ),
        Binding("pageup", "move(-10)", show=False, priority=True),
        Binding("pagedown", "move(10)", show=False, priority=True),
        Binding(
            "enter",
            "compare",
            "compare",
            priority=True,
            tooltip="Mark this card, or compare it with the marked one",
        ),
        Binding("f1", "help", "help", tooltip="Show this page"),
    ]

    def __init__(self, predict: Callable[[dict[str, str]], FitReport], snapshot: Snapshot) -> None:
        super().__init__()
        self._predict, self._view = predict, FitView()
        self._typed_until = 0.0
        self._asked: dict[str, str] | None = None
        self._answer: FitReport | Problem | None = None
        self._input_notes: tuple[str, ...] = ()
        self._working: threading.Thread | None = None
        self._fields = {
            name: OrderedInput(empty, f"fit-{name}") for row in _FORM for name, empty in row.items()
        }
        model = snapshot.model
        self._fields["model"].value = (
            one_line(snapshot.requested or "") if model is None or model.shape else ""
        )
        self._fields["context"].value = str(model.known_context or "") if model else ""
        self._panels = [
            Panel(draw_fit.header, "header"),
            Panel(draw_fit.chart, "fit-chart"),
            Panel(draw_fit.details, "fit-details"),
            Panel(draw_fit.comparison, "fit-comparison"),
        ]

    def compose(self) -> ComposeResult:
        yield self._panels[0]
        first, *middle, last = map(self._form_row, _FORM)
        yield first
        yield Container(*middle, id="fit-form")
        yield last
        yield Container(self._panels[1], Container(*self._panels[2:], id="fit-side"), id="fit-body")
        yield from self.bottom_rows()

    def _form_row(self, names: dict[str, str]) -> Horizontal:
        parts = (part for name in names for part in (Label(_LABELS.get(name, name)), self._fields[name]))
        return Horizontal(*parts, classes="form")

    def tick(self) -> None:
        """One prediction at a time, on a thread, since a header may have to come from the hub."""
        if self._working is None or not self._working.is_alive():
            if isinstance(self._answer, FitReport):
                self._view = self._view._replace(
                    report=self._answer, error=None, input_notes=self._input_notes
                )
            elif self._answer:
                self._view = self._view._replace(error=str(self._answer))
            fields = {name: field.value.strip() for name, field in self._fields.items()}
            fields["model"] = fields["model"] or _FORM[0]["model"]
            if fields != self._asked and time.monotonic() >= self._typed_until:
                self._asked, self._working = (
                    fields,
                    threading.Thread(target=self._work, args=[fields], daemon=True),
                )
                self._working.start()
        for panel in self._panels:
            panel.show(self._view)

    def on_input_changed(self, event: Input.Changed) -> None:
        # A hub id that is still being typed must not become a request per key.
        if event.input is self._fields["model"] and self._asked:
            self._typed_until = time.monotonic() + _TYPING_S

    def _work(self, fields: dict[str, str]) -> None:
        if fields["model"].lower() in _ANY_MODEL:
            fields = fields | {"model": "", "gpu": fields["gpu"] or "local"}
        with _CATCHING, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", InputNote)
            try:
                self._answer = self._predict(fields)
            except Problem as problem:
                self._answer = problem
        notes = (str(each.message) for each in caught if issubclass(each.category, InputNote))
        self._input_notes = tuple(dict.fromkeys(notes))

    def action_move(self, rows: int) -> None:
        last = len(self._view.report.rows) - 1 if self._view.report else 0
        self._view = self._view._replace(selected=max(0, min(last, min(last, self._view.selected) + rows)))
        self.tick()

    def action_compare(self) -> None:
        row, rival = self._view.row, self._view.rival
        if self._view.report and not self._view.report.model:
            return  # These rows are models, and the comparison is of cards.
        if row is None or rival is None or row is rival:
            self._view = self._view._replace(pinned=(row.label, row.quant) if row and not rival else None)
            self.tick()
        else:
            self.app.push_screen(Detail(lambda: self._view, draw_fit.comparison))

    def action_help(self) -> None:
        self.app.push_screen(help_screen(self, (*FIT_TERMS, *_MORE_TERMS)))
