"""The bench: a table and two charts that fill in as the cells finish."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal

from gputop_llm.core.folds.bench import BenchSnapshot
from gputop_llm.reports.words.bench import INCLUDES
from gputop_llm.tui.controller import BenchController
from gputop_llm.tui.panels import draw_bench
from gputop_llm.tui.screens.detail import Detail
from gputop_llm.tui.screens.help import help_screen
from gputop_llm.tui.screens.live import LiveScreen
from gputop_llm.tui.svg import screen_svg
from gputop_llm.tui.widgets.panel import Drawing, Panel


def _results(bench: BenchSnapshot) -> object:
    return bench.rows, bench.current, bench.failure, bench.notice


class BenchScreen(LiveScreen):
    LIVE_ONLY = ("leave", "again", "save")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "leave", "stop/back", tooltip="Stop, keeping the finished cells; when idle, leave"),
        Binding("ctrl+r,r", "again", "again", key_display="^r", tooltip="Run the whole sweep again"),
        Binding(
            "f5,e", "report", "every figure", key_display="f5", tooltip="Show every figure and the set-up"
        ),
        Binding("f9,v", "charts", "charts", key_display="f9", tooltip="Show the charts at full size"),
        Binding(
            "ctrl+s,s",
            "save",
            "save",
            key_display="^s",
            tooltip="Save JSON, CSV, Markdown, an SVG and the recording",
        ),
        Binding("f1,question_mark,h", "help", "help", key_display="f1", tooltip="Show this page"),
        Binding("q", "app.quit", "quit", show=False, tooltip="Quit"),
    ]

    def __init__(self, controller: BenchController) -> None:
        super().__init__()
        self._controller = controller
        self._panels = [
            Panel(draw_bench.header, "header"),
            Panel(draw_bench.progress, "progress"),
            Panel(self._draw_table, "table", lambda bench: (_results(bench), self.app.size.height)),
            Panel(draw_bench.throughput, "throughput", _results),
            Panel(draw_bench.depth, "depth", _results),
            Panel(draw_bench.sentences, "findings", _results),
        ]

    def compose(self) -> ComposeResult:
        yield from self._panels[:3]
        yield Horizontal(*self._panels[3:5], id="curves")
        yield self._panels[5]
        yield from self.bottom_rows()

    def _draw_table(self, bench: BenchSnapshot, width: int, _: int) -> Drawing:
        return draw_bench.table(bench, width, max(5, self.app.size.height * 2 // 5))

    def tick(self) -> None:
        bench = self._controller.snapshot()
        for panel in self._panels:
            panel.show(bench)

    def action_leave(self) -> None:
        if self._controller.snapshot().running:
            self._controller.stop()
        else:
            self.leave(self._controller.close)

    def action_again(self) -> None:
        self._controller.start()

    def action_report(self) -> None:
        drawings = (*draw_bench.PARTS, draw_bench.sentences, draw_bench.setup)
        self.app.push_screen(Detail(self._controller.snapshot, *drawings))

    def action_charts(self) -> None:
        self.app.push_screen(Detail(self._controller.snapshot, draw_bench.throughput, draw_bench.depth))

    def action_save(self) -> None:
        self.report(lambda: self._controller.save(screen_svg(self.app)))

    def action_help(self) -> None:
        self.app.push_screen(help_screen(self, INCLUDES))
