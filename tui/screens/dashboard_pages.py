"""The main screen's keys that open another screen."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from gputop_llm.core.folds.state import Snapshot
from gputop_llm.tui.controller import Controller
from gputop_llm.tui.panels import draw_analysis, draw_devices, draw_runs
from gputop_llm.tui.screens.dashboard_panels import page_news
from gputop_llm.tui.screens.detail import Detail
from gputop_llm.tui.screens.live import LiveScreen
from gputop_llm.tui.widgets.panel import Draw

if TYPE_CHECKING:
    from gputop_llm.tui.screens.job_dialog import Job, JobDialog


class PagesScreen(LiveScreen):
    _controller: Controller

    def _hand_over(self, dialog: "JobDialog[Job]", screen: "Callable[[Job], LiveScreen]") -> None:
        before = self._controller.snapshot()

        def reload(_: None) -> None:
            if before.status != "empty" and before.requested:
                self._controller.load(before.requested)

        def start(job: "Job | None") -> None:
            if job is not None:
                self.app.push_screen(screen(job), reload)

        self.app.push_screen(dialog, start)

    def action_race(self) -> None:
        from gputop_llm.tui.screens.job_dialog import RACE_HINT, JobDialog, race_suggestion
        from gputop_llm.tui.screens.race import RaceScreen

        suggestion = race_suggestion(self._controller.snapshot())
        self._hand_over(JobDialog("Race", suggestion, RACE_HINT, self._controller.open_race), RaceScreen)

    def action_bench(self) -> None:
        from gputop_llm.tui.screens.bench import BenchScreen
        from gputop_llm.tui.screens.job_dialog import BENCH_HINT, JobDialog, bench_suggestion

        suggestion = bench_suggestion(self._controller.snapshot())
        self._hand_over(JobDialog("Bench", suggestion, BENCH_HINT, self._controller.open_bench), BenchScreen)

    def action_fit(self) -> None:
        from gputop_llm.tui.screens.fit import FitScreen

        self.app.push_screen(FitScreen(self._controller.predict, self._controller.snapshot()))

    def action_save(self) -> None:
        self.report(self._controller.save)

    def _open(self, *drawings: Draw[Snapshot]) -> None:
        self.app.push_screen(Detail(self._controller.snapshot, *drawings, depends=page_news))

    def action_explain(self) -> None:
        self._open(draw_analysis.explanation)

    def _can_time_steps(self) -> bool:
        model = self._controller.snapshot().model
        return self.replay_bar is None and not (model and model.server)

    def action_probe(self) -> None:
        if self._can_time_steps():
            self._controller.probe()
        self._open(draw_analysis.probe)

    def action_breakdown(self) -> None:
        from gputop_llm.tui.panels.draw_breakdown import step_parts

        if self._can_time_steps():
            self._controller.break_down()
        self._open(step_parts)

    def action_runs(self) -> None:
        self._open(draw_runs.runs)

    def action_pictures(self) -> None:
        self._open(draw_analysis.roofline, draw_analysis.timeline, draw_devices.memory)
