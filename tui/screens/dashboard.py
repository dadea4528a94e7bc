"""The main screen: its panels, and what its keys do."""

from collections.abc import Callable
from functools import partial
from typing import ClassVar

from msgspec.structs import replace
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Container

from gputop_llm.core.events import Failed
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.tui.controller import Controller
from gputop_llm.tui.monitor import draw_card
from gputop_llm.tui.monitor.draw_processes import process_page
from gputop_llm.tui.monitor.view import Picture, View, charted_gpu, next_charted, shown_gpus
from gputop_llm.tui.monitor.widget import Monitor
from gputop_llm.tui.panels import (
    draw_analysis,
    draw_charts,
    draw_devices,
    draw_runs,
    draw_traffic,
    draw_verdict,
)
from gputop_llm.tui.screens.dashboard_keys import KEYS, MODEL_ACTIONS
from gputop_llm.tui.screens.detail import Detail
from gputop_llm.tui.screens.help import DASHBOARD_TERMS, MONITOR_TERMS, help_screen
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


def _host_news(shown: Picture) -> object:
    return _sampled(shown.snapshot), shown.view.paused


def _has_only_gpus(snapshot: Snapshot) -> bool:
    return snapshot.status == "empty" and not snapshot.turns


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
    BINDINGS: ClassVar[list[BindingType]] = KEYS

    def __init__(
        self,
        controller: Controller,
        first_prompt: str | None,
        on_fleet: bool = False,
        view: View | None = None,
    ) -> None:
        super().__init__()
        self._monitor = Monitor(controller, view or View(), self._redraw)
        self._monitor_header = Panel(draw_card.header, "host", _host_news)
        self._wants_monitor = False
        self._load_started_t: float | None = None
        self._opens_on_fleet = on_fleet
        self._controller = controller
        self._recent: list[str] = []
        self._warned: Failed | None = None
        self._shown: Snapshot | None = None
        self._prompt, self._transcript = PromptBox(first_prompt), Transcript()
        self._message: Panel[Snapshot] = Panel(
            draw_verdict.message,
            "message",
            lambda snapshot: (snapshot.failure, snapshot.notice, snapshot.sensor_note, snapshot.model),
        )
        self._panels: list[Panel[Snapshot]] = []

    def compose(self) -> ComposeResult:
        # Before there is anything to restyle, which halves the work of the first frame.
        first = self._controller.snapshot()
        self.set_flags(**_flags(first), **self.size_flags(), monitor=self._is_monitoring(first))
        self._prompt.disabled = first.status == "empty" and self.replay_bar is None
        yield self._monitor_header
        yield self._monitor
        yield Panel(draw_verdict.header, "header", _verdicts)
        yield Panel(draw_traffic.traffic, "traffic", lambda s: (s.traffic, s.model, s.run is None))
        with Container(id="verdicts"):
            yield Panel(draw_verdict.decode, "decode", _verdicts)
            yield Panel(draw_verdict.prefill, "prefill", _verdicts)
        with Container(id="middle"):
            with Container(id="charts"):
                yield Panel(
                    partial(draw_charts.speed, blocks=self._monitor.view.blocks), "chart-speed", _sampled
                )
                for chart in (draw_charts.use, draw_charts.memory, draw_charts.power):
                    yield Panel(partial(self._draw_chart, chart), f"chart-{chart.__name__}", self._chart_news)
            yield self._transcript
            with Container(id="analysis"):
                yield Panel(draw_analysis.roofline, "roofline", _verdicts)
                yield Panel(draw_analysis.timeline, "timeline", _verdicts)
                yield Panel(draw_devices.memory, "memory", _sampled)
        yield Panel(partial(draw_runs.runs, most=3), "runs", lambda snapshot: snapshot.runs[-1:])
        yield Panel(self._draw_devices, "devices", lambda snapshot: (_sampled(snapshot), snapshot.failure))
        yield self._message
        yield from self.bottom_rows(self._prompt)

    def on_mount(self) -> None:
        if self._opens_on_fleet:
            self.call_after_refresh(self.action_fleet)

    def _chart_news(self, snapshot: Snapshot) -> object:
        return _sampled(snapshot), self._monitor.view.gpu

    def _draw_chart(
        self,
        chart: Callable[[Snapshot, int, int, bool], Drawing],
        snapshot: Snapshot,
        width: int,
        height: int,
    ) -> Drawing:
        view = self._monitor.view
        gpu = charted_gpu(snapshot, view)
        return chart(draw_charts.on_card(snapshot, gpu) if gpu else snapshot, width, height, view.blocks)

    def _chosen_gpus(self, snapshot: Snapshot) -> Snapshot:
        """Without the GPUs that `--only` leaves out."""
        gpus = shown_gpus(snapshot, self._monitor.view)
        return (
            replace(snapshot, sample=replace(snapshot.sample, gpus=gpus))
            if snapshot.sample and gpus
            else snapshot
        )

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
        return draw_devices.devices(self._chosen_gpus(snapshot), width, rows)

    def tick(self) -> None:
        snapshot = self._controller.snapshot()
        if snapshot is self._shown:
            return
        self._shown = snapshot
        if snapshot.load_started_t not in (None, self._load_started_t):
            self._load_started_t, self._wants_monitor = snapshot.load_started_t, False
            self._monitor.view = self._monitor.view._replace(gpu=None, pid=None)
        is_monitoring = self._is_monitoring(snapshot)
        self.set_flags(**_flags(snapshot), monitor=is_monitoring)
        self._place_focus(snapshot.status == "empty", is_monitoring)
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
        if is_monitoring:
            self._monitor_header.show(self._monitor.show(snapshot))
            self._message.show(snapshot)
            return
        self._monitor.view = self._monitor.view._replace(paused=False, typing=False)
        self._panels = self._panels or list(self.query(Panel).exclude("#replay, #keys, #host, #monitor *"))
        for panel in self._panels:
            panel.show(snapshot)

    def _is_monitoring(self, snapshot: Snapshot) -> bool:
        return self._wants_monitor or _has_only_gpus(snapshot)

    def _place_focus(self, is_empty: bool, is_monitoring: bool) -> None:
        has_prompt = self.replay_bar is None
        changed = has_prompt and self._prompt.disabled != is_empty
        if changed:
            self._prompt.disabled = is_empty
        usual = self._prompt if has_prompt and not is_empty else None
        wanted = self._monitor if is_monitoring else usual
        is_misplaced = (self.focused is self._monitor) != is_monitoring or (wanted and not self.focused)
        if changed or is_misplaced:
            self.set_focus(wanted)
            self.refresh_bindings()

    def _redraw(self) -> None:
        self._shown = None
        self.tick()

    def action_monitor(self) -> None:
        self._wants_monitor = not self._wants_monitor
        self._redraw()

    def action_chart(self, step: int) -> None:
        self._monitor.change(next_charted(self._controller.snapshot(), self._monitor.view, step))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """With no model, the key bar drops the keys that need one."""
        if action == "monitor":
            return self._wants_monitor or not _has_only_gpus(self._controller.snapshot())
        possible = action not in ("stop", "rerun", "explain", "probe") or not self._prompt.disabled
        return possible and super().check_action(action, parameters)

    def on_monitor_opened(self, event: Monitor.Opened) -> None:
        self.app.push_screen(Detail(lambda: event.row, process_page))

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
        self.app.push_screen(
            Detail(lambda: self._chosen_gpus(self._controller.snapshot()), draw_devices.device_details)
        )

    def action_fleet(self) -> None:
        from gputop_llm.tui.screens.fleet import FleetScreen

        if self._opens_on_fleet or self._controller.snapshot().fleet:
            self.app.push_screen(FleetScreen(self._controller.snapshot))
        else:
            self.notify("There is no fleet: start with --dcgm URL or --prometheus URL.")

    def action_pictures(self) -> None:
        self._open(draw_analysis.roofline, draw_analysis.timeline, draw_devices.memory)

    def action_help(self) -> None:
        if self.has_class("monitor"):
            keys = self._monitor.offered_bindings()
            self.app.push_screen(help_screen(self, MONITOR_TERMS, *keys, without=MODEL_ACTIONS))
        else:
            prompt_keys = PromptBox.BINDINGS if self.replay_bar is None else ()
            self.app.push_screen(help_screen(self, DASHBOARD_TERMS, *prompt_keys))
