"""The main screen: a model's panels, or the monitor in their place."""

from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType

from gputop_llm.core.events import Failed
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.tui.controller import Controller
from gputop_llm.tui.monitor import draw_card
from gputop_llm.tui.monitor.draw_processes import process_page
from gputop_llm.tui.monitor.view import Picture, View, next_charted
from gputop_llm.tui.monitor.widget import Monitor
from gputop_llm.tui.panels import draw_devices, draw_verdict
from gputop_llm.tui.screens.dashboard_keys import KEYS, LIVE_ACTIONS, MODEL_ACTIONS
from gputop_llm.tui.screens.dashboard_pages import PagesScreen
from gputop_llm.tui.screens.dashboard_panels import ModelPanels, page_news, sampled
from gputop_llm.tui.screens.dashboard_workbench import WorkbenchScreen
from gputop_llm.tui.screens.detail import Detail
from gputop_llm.tui.screens.help import DASHBOARD_TERMS, MONITOR_TERMS, help_screen
from gputop_llm.tui.widgets.panel import Panel
from gputop_llm.tui.widgets.prompt_box import PromptBox
from gputop_llm.tui.widgets.transcript import Transcript

_NEED_A_MODEL = ("stop", "rerun", "explain", "probe", "breakdown")


def _host_news(shown: Picture) -> object:
    return sampled(shown.snapshot), shown.view.paused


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


class Dashboard(WorkbenchScreen, PagesScreen):
    AUTO_FOCUS = ""
    WAITS_FOR_NEWS = True
    LIVE_ONLY = LIVE_ACTIONS
    BINDINGS: ClassVar[list[BindingType]] = KEYS

    def __init__(
        self,
        controller: Controller,
        first_prompt: str | None,
        on_fleet: bool = False,
        view: View | None = None,
    ) -> None:
        super().__init__(controller, first_prompt)
        self._monitor = Monitor(controller, view or View(), self._redraw)
        self._monitor_header = Panel(draw_card.header, "host", _host_news)
        self._wants_monitor = False
        self._load_started_t: float | None = None
        self._opens_on_fleet = on_fleet
        self._model_panels = ModelPanels(self, self._monitor)
        self._warned: Failed | None = None
        self._shown: Snapshot | None = None
        self._transcript = Transcript()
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
        yield from self._model_panels.compose(self._transcript)
        yield self._message
        yield from self.bottom_rows(self._prompt)

    def on_mount(self) -> None:
        if self._opens_on_fleet:
            self.call_after_refresh(self.action_fleet)

    def tick(self) -> None:
        snapshot = self._controller.snapshot()
        if self.replay_bar is None:
            self._follow(snapshot)
        if snapshot is self._shown:
            return
        self._shown = snapshot
        if snapshot.load_started_t not in (None, self._load_started_t):
            self._load_started_t, self._wants_monitor = snapshot.load_started_t, False
            self._monitor.view = self._monitor.view._replace(gpu=None, pid=None)
        is_monitoring = self._is_monitoring(snapshot)
        self.set_flags(**_flags(snapshot), monitor=is_monitoring)
        self._place_focus(snapshot.status == "empty", is_monitoring)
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
        self._panels = self._panels or list(
            self.query(Panel).exclude("#replay, #keys, #prompt, #host, #monitor *")
        )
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
        if action == "settings" and self.has_class("monitor"):
            return False
        possible = action not in _NEED_A_MODEL or not self._prompt.disabled
        return possible and super().check_action(action, parameters)

    def on_monitor_opened(self, event: Monitor.Opened) -> None:
        self.app.push_screen(Detail(lambda: event.row, process_page))

    def on_monitor_watched(self, event: Monitor.Watched) -> None:
        snapshot, server = self._controller.snapshot(), event.server
        if snapshot.model is None:
            self._controller.load(server.address)
        elif server.pid in (snapshot.worker_pid, *snapshot.model.server_pids):  # It is our model already.
            self.action_monitor()
        else:
            self.action_pick(server.address)

    def action_stop(self) -> None:
        if self._controller.snapshot().status in ("loading", "generating", "probing"):
            self._controller.stop()
        elif not self._prompt.disabled:
            self.set_focus(self._transcript if self._prompt.has_focus else self._prompt)

    def action_scroll_output(self, direction: int) -> None:
        self._transcript.action_page(direction)

    def action_devices(self) -> None:
        def source() -> Snapshot:
            return self._model_panels.chosen_gpus(self._controller.snapshot())

        self.app.push_screen(Detail(source, draw_devices.device_details, depends=page_news))

    def action_fleet(self) -> None:
        from gputop_llm.tui.screens.fleet import FleetScreen

        if self._opens_on_fleet or self._controller.snapshot().fleet:
            self.app.push_screen(FleetScreen(self._controller.snapshot))
        else:
            self.notify("There is no fleet: start with --dcgm URL or --prometheus URL.")

    def action_help(self) -> None:
        if self.has_class("monitor"):
            keys = self._monitor.offered_bindings()
            without = MODEL_ACTIONS if self.check_action("monitor", ()) else (*MODEL_ACTIONS, "monitor")
            self.app.push_screen(help_screen(self, MONITOR_TERMS, *keys, without=without))
        else:
            prompt_keys = PromptBox.BINDINGS if self.replay_bar is None else ()
            self.app.push_screen(help_screen(self, DASHBOARD_TERMS, *prompt_keys))
