"""The main screen: its panels, and what its keys do."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container

from gputop_llm.core.events import Failed
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.tui.controller import Controller
from gputop_llm.tui.panels import (
    draw_analysis,
    draw_charts,
    draw_devices,
    draw_runs,
    draw_traffic,
    draw_verdict,
)
from gputop_llm.tui.screens.detail import Detail
from gputop_llm.tui.screens.help import DASHBOARD_TERMS, help_screen
from gputop_llm.tui.screens.job_dialog import (
    BENCH_HINT,
    RACE_HINT,
    Job,
    JobDialog,
    bench_suggestion,
    race_suggestion,
)
from gputop_llm.tui.screens.live import LiveScreen
from gputop_llm.tui.widgets.panel import Draw, Drawing, Panel
from gputop_llm.tui.widgets.prompt_box import PromptBox
from gputop_llm.tui.widgets.transcript import Transcript


def _sampled(snapshot: Snapshot) -> object:
    return snapshot.sample and snapshot.sample.t, snapshot.status


def _verdicts(snapshot: Snapshot) -> object:
    """The figures move with the samples, not with every token: steadier to read, and less to send."""
    run = snapshot.run
    stage = run and (run.number, run.prefilled_tokens, min(run.generated_tokens, 2))
    return _sampled(snapshot), snapshot.progress, stage, len(snapshot.turns)


def _flags(snapshot: Snapshot) -> dict[str, bool]:
    return {
        "no_model": snapshot.status == "empty",
        "no_run": snapshot.run is None,
        "no_turns": not snapshot.turns,
        "no_runs": not snapshot.runs,
        "failed": snapshot.failure is not None,
        "server": bool(snapshot.model and snapshot.model.server),
    }


class Dashboard(LiveScreen):
    AUTO_FOCUS = ""
    WAITS_FOR_NEWS = True
    LIVE_ONLY = ("stop", "rerun", "clear", "pick", "race", "bench", "fit", "save")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "escape", "stop", "stop", tooltip="Stop the answer or the load; when idle, leave the prompt box"
        ),
        Binding(
            "ctrl+r,r",
            "rerun",
            "rerun",
            key_display="^r",
            tooltip="Run the last prompt again, with nothing cached",
        ),
        Binding("ctrl+n,n", "clear", "new", show=False, tooltip="Start a fresh conversation"),
        Binding(
            "ctrl+o,o",
            "pick",
            "model",
            key_display="^o",
            tooltip="Load a model; the conversation stays, for a rerun",
        ),
        Binding("f2", "race", "race", tooltip="Race quantizations; the model is unloaded meanwhile"),
        Binding("f3", "bench", "bench", tooltip="Sweep lengths, depth and batch size, in a fresh worker"),
        Binding("f4", "fit", "fit", tooltip="Predict what fits on which card, and how fast it would run"),
        Binding(
            "f5,e", "explain", "explain", key_display="f5", tooltip="Show the arithmetic behind the verdicts"
        ),
        Binding("f6,p", "probe", "probe", show=False, tooltip="Test the decode verdict by experiment"),
        Binding("f7,l", "runs", "runs", show=False, tooltip="List the runs so far"),
        Binding(
            "f8,g",
            "devices",
            "GPUs",
            show=False,
            tooltip="Show every GPU in full: clocks, traffic, processes",
        ),
        Binding(
            "f9,v",
            "pictures",
            "pictures",
            show=False,
            tooltip="Show the roofline, the timeline and the memory",
        ),
        Binding(
            "tab",
            "app.focus_next",
            "focus",
            show=False,
            tooltip="Switch between the prompt and the output, which scrolls",
        ),
        Binding("ctrl+f,f", "fleet", "fleet", show=False, tooltip="Show the GPUs of --dcgm and --prometheus"),
        Binding(
            "ctrl+s,s", "save", "save", show=False, tooltip="Save what has happened so far, for `replay`"
        ),
        Binding("f1,question_mark,h", "help", "help", key_display="f1", tooltip="Show this page"),
        Binding("q", "app.quit", "quit", show=False, tooltip="Quit"),
    ]

    def __init__(self, controller: Controller, first_prompt: str | None, on_fleet: bool = False) -> None:
        super().__init__()
        self._opens_on_fleet = on_fleet
        self._controller = controller
        self._recent: list[str] = []
        self._warned: Failed | None = None
        self._shown: Snapshot | None = None
        self._prompt, self._transcript = PromptBox(first_prompt), Transcript()
        self._panels: list[Panel[Snapshot]] = []

    def compose(self) -> ComposeResult:
        # Before there is anything to restyle, which halves the work of the first frame.
        first = self._controller.snapshot()
        self.set_flags(**_flags(first), **self.size_flags())
        self._prompt.disabled = first.status == "empty" and self.replay_bar is None
        yield Panel(draw_verdict.header, "header", _verdicts)
        yield Panel(draw_traffic.traffic, "traffic", lambda s: (s.traffic, s.model, s.run is None))
        with Container(id="verdicts"):
            yield Panel(draw_verdict.decode, "decode", _verdicts)
            yield Panel(draw_verdict.prefill, "prefill", _verdicts)
        with Container(id="middle"):
            with Container(id="charts"):
                for chart in (draw_charts.speed, draw_charts.use, draw_charts.memory, draw_charts.power):
                    yield Panel(chart, f"chart-{chart.__name__}", _sampled)
            yield self._transcript
            with Container(id="analysis"):
                yield Panel(draw_analysis.roofline, "roofline", _verdicts)
                yield Panel(draw_analysis.timeline, "timeline", _verdicts)
                yield Panel(draw_devices.memory, "memory", _sampled)
        yield Panel(partial(draw_runs.runs, most=3), "runs", lambda snapshot: snapshot.runs[-1:])
        yield Panel(self._draw_devices, "devices", lambda snapshot: (_sampled(snapshot), snapshot.failure))
        yield Panel(
            draw_verdict.message,
            "message",
            lambda snapshot: (snapshot.failure, snapshot.notice, snapshot.sensor_note, snapshot.model),
        )
        yield from self.bottom_rows(self._prompt)

    def on_mount(self) -> None:
        if self._opens_on_fleet:
            self.call_after_refresh(self.action_fleet)

    def _draw_devices(self, snapshot: Snapshot, width: int, _: int) -> Drawing:
        height = self.app.size.height
        model, tiny, short = snapshot.model, height < 22, self.size_flags()["short"]
        if snapshot.status == "empty":
            rows = height - (5 if short else 11) - (3 if snapshot.failure else 0)
        elif model and model.server and not snapshot.turns:
            rows = height - (10 if short else 13 if tiny else 17)
        else:
            rows = (height - 15) // 3
        rows = max(1 if height < 16 else 2, rows)
        return draw_devices.devices(snapshot, width, rows)

    def tick(self) -> None:
        snapshot = self._controller.snapshot()
        if snapshot is self._shown:
            return
        self._shown = snapshot
        self._panels = self._panels or list(self.query(Panel).exclude("#replay, #keys"))
        empty = snapshot.status == "empty"
        self.set_flags(**_flags(snapshot))
        if self.replay_bar is None and (self._prompt.disabled != empty or not (empty or self.focused)):
            self._prompt.disabled = empty
            self.set_focus(None if empty else self._prompt)
            self.refresh_bindings()
        if snapshot.model and snapshot.requested and self._recent[:1] != [snapshot.requested]:
            self._recent.insert(0, snapshot.requested)
        if (
            snapshot.failure
            and snapshot.failure.no_room
            and snapshot.failure != self._warned
            and self.replay_bar is None
        ):
            from gputop_llm.tui.screens.room_dialog import RoomDialog

            self._warned = snapshot.failure
            self.app.push_screen(RoomDialog(snapshot.failure, self._controller))
        for panel in self._panels:
            panel.show(snapshot)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """With no model, the key bar drops the keys that need one."""
        possible = action not in ("stop", "rerun", "explain", "probe") or not self._prompt.disabled
        return possible and super().check_action(action, parameters)

    def on_prompt_box_sent(self, event: PromptBox.Sent) -> None:
        if self._controller.snapshot().status != "ready":
            self.notify("It will be sent as soon as the model is free.", timeout=3)
        self._controller.ask(event.prompt)

    def action_stop(self) -> None:
        if self._controller.snapshot().status in ("loading", "generating", "probing"):
            self._controller.stop()
        elif not self._prompt.disabled:
            self.set_focus(self._transcript if self._prompt.has_focus else self._prompt)

    def action_rerun(self) -> None:
        self._controller.rerun()

    def action_clear(self) -> None:
        self._controller.clear()

    def action_pick(self) -> None:
        from gputop_llm.tui.screens.picker import Picker

        def load(model: str | None) -> None:
            if model:
                self._controller.load(model)

        self.app.push_screen(
            Picker(self._recent, self._controller.cached_models(), self._controller.local_servers()), load
        )

    def _hand_over(self, dialog: JobDialog[Job], screen: Callable[[Job], LiveScreen]) -> None:
        before = self._controller.snapshot()

        def reload(_: None) -> None:
            if before.status != "empty" and before.requested:
                self._controller.load(before.requested)

        def start(job: Job | None) -> None:
            if job is not None:
                self.app.push_screen(screen(job), reload)

        self.app.push_screen(dialog, start)

    def action_race(self) -> None:
        from gputop_llm.tui.screens.race import RaceScreen

        suggestion = race_suggestion(self._controller.snapshot())
        self._hand_over(JobDialog("Race", suggestion, RACE_HINT, self._controller.open_race), RaceScreen)

    def action_bench(self) -> None:
        from gputop_llm.tui.screens.bench import BenchScreen

        suggestion = bench_suggestion(self._controller.snapshot())
        self._hand_over(JobDialog("Bench", suggestion, BENCH_HINT, self._controller.open_bench), BenchScreen)

    def action_fit(self) -> None:
        from gputop_llm.tui.screens.fit import FitScreen

        self.app.push_screen(FitScreen(self._controller.predict, self._controller.snapshot()))

    def action_save(self) -> None:
        self.report(self._controller.save)

    def _open(self, *drawings: Draw[Snapshot]) -> None:
        self.app.push_screen(Detail(self._controller.snapshot, *drawings))

    def action_explain(self) -> None:
        self._open(draw_analysis.explanation)

    def action_probe(self) -> None:
        if self.replay_bar is None:
            self._controller.probe()
        self._open(draw_analysis.probe)

    def action_runs(self) -> None:
        self._open(draw_runs.runs)

    def action_devices(self) -> None:
        self._open(draw_devices.device_details)

    def action_fleet(self) -> None:
        from gputop_llm.tui.screens.fleet import FleetScreen

        if self._opens_on_fleet or self._controller.snapshot().fleet:
            self.app.push_screen(FleetScreen(self._controller.snapshot))
        else:
            self.notify("There is no fleet: start with --dcgm URL or --prometheus URL.")

    def action_pictures(self) -> None:
        self._open(draw_analysis.roofline, draw_analysis.timeline, draw_devices.memory)

    def action_help(self) -> None:
        self.app.push_screen(help_screen(self, DASHBOARD_TERMS, *PromptBox.BINDINGS))
