"""A search for settings: its contenders as they take turns, and the best so far."""

from typing import ClassVar, Protocol

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from gputop_llm.core.folds.tune import TuneSnapshot
from gputop_llm.reports.words.tune import TERMS
from gputop_llm.tui.controller import JobController
from gputop_llm.tui.panels import draw_tune
from gputop_llm.tui.screens.detail import Detail
from gputop_llm.tui.screens.help import help_screen
from gputop_llm.tui.screens.live import LiveScreen
from gputop_llm.tui.svg import screen_svg
from gputop_llm.tui.widgets.panel import Drawing, Panel


class TuneController(JobController, Protocol):
    def snapshot(self) -> TuneSnapshot: ...


def _results(tune: TuneSnapshot) -> object:
    return tune.contenders, tune.turn, tune.cell, tune.skipped, tune.notices, tune.failure, tune.running


class TuneScreen(LiveScreen):
    DEFAULT_CSS = "TuneScreen #best { height: auto; max-height: 45vh; } TuneScreen #notes { height: 1fr; }"
    LIVE_ONLY = ("leave", "save")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "leave", "stop/leave", tooltip="Stop, keeping the best so far; when idle, leave"),
        Binding("f5,e", "report", "everything", key_display="f5", tooltip="Show every contender and note"),
        Binding(
            "ctrl+s,s", "save", "save", key_display="^s", tooltip="Save the result, an SVG and the recording"
        ),
        Binding("f1,question_mark,h", "help", "help", key_display="f1", tooltip="Show this page"),
        Binding("q", "app.quit", "quit", show=False, tooltip="Quit"),
    ]

    def __init__(self, controller: TuneController) -> None:
        super().__init__()
        self._controller = controller
        self._panels = [
            Panel(draw_tune.header, "header"),
            Panel(draw_tune.progress, "progress"),
            Panel(self._draw_table, "table", lambda tune: (_results(tune), self.app.size.height)),
            Panel(draw_tune.outcome, "best", _results),
            Panel(draw_tune.remarks, "notes", _results),
        ]

    def compose(self) -> ComposeResult:
        yield from self._panels
        yield from self.bottom_rows()

    def _draw_table(self, tune: TuneSnapshot, width: int, _: int) -> Drawing:
        height = self.app.size.height
        return draw_tune.table(tune, width, max(3, height // 3, height - 26))

    def tick(self) -> None:
        tune = self._controller.snapshot()
        for panel in self._panels:
            panel.show(tune)

    def action_leave(self) -> None:
        if self._controller.snapshot().running:
            self._controller.stop()
        else:
            self.leave(self._controller.close)

    def action_report(self) -> None:
        drawings = draw_tune.whole_table, draw_tune.outcome, draw_tune.remarks
        self.app.push_screen(Detail(self._controller.snapshot, *drawings))

    def action_save(self) -> None:
        self.report(lambda: self._controller.save(screen_svg(self.app)))

    def action_help(self) -> None:
        self.app.push_screen(help_screen(self, TERMS))
