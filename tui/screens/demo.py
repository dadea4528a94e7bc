"""The demo: a race in large figures, and three captions that explain it."""

import time
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType

from gputop_llm.reports.words.demo import TITLES, Programme
from gputop_llm.tui.controller import RaceController
from gputop_llm.tui.panels import draw_demo
from gputop_llm.tui.panels.draw_demo import DemoView
from gputop_llm.tui.screens.live import LiveScreen
from gputop_llm.tui.screens.race import RaceScreen
from gputop_llm.tui.widgets.panel import Panel

_HOLD_S = 1.5


class _FullRace(RaceScreen):
    """The race's own screen. Leaving it must not end the session, which the demo still shows."""

    def action_leave(self) -> None:
        self.dismiss()


class DemoScreen(LiveScreen):
    AUTO_FOCUS = None
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("1", "page(1)", "bytes"),
        Binding("2", "page(2)", "speed"),
        Binding("3", "page(3)", "cost"),
        # A presenter's clicker sends the page keys.
        Binding("space,right,pagedown", "turn(1)", "next", key_display="space"),
        Binding("left,pageup", "turn(-1)", "previous", show=False),
        Binding("0", "page(0)", "race", show=False),
        Binding("r", "replay", "replay"),
        Binding("enter", "again", "race again"),
        Binding("d", "details", "details"),
        Binding("q,escape", "app.quit", "quit", show=False),
    ]

    def __init__(self, controller: RaceController, programme: Programme) -> None:
        super().__init__()
        self._controller, self._programme = controller, programme
        self._page = 0
        self._replay_started: float | None = None
        self._panels = (
            Panel(draw_demo.header, "header"),
            Panel(draw_demo.lanes, "demo-lanes"),
            Panel(draw_demo.caption, "demo-caption"),
        )

    def compose(self) -> ComposeResult:
        yield from self._panels
        yield from self.bottom_rows()

    def tick(self) -> None:
        race, replay_s = self._controller.snapshot(), None
        if self._replay_started is not None:
            elapsed = time.monotonic() - self._replay_started
            replay_s = min(elapsed, race.longest_s)
            if race.running or elapsed > race.longest_s + _HOLD_S:
                self._replay_started = replay_s = None
        for panel in self._panels:
            panel.show(DemoView(race, self._programme, self._page, replay_s))

    def action_page(self, page: int) -> None:
        self._page, self._replay_started = page, None
        self.tick()

    def action_turn(self, step: int) -> None:
        self.action_page(max(0, min(len(TITLES), self._page + step)))

    def action_replay(self) -> None:
        self._page, self._replay_started = 0, time.monotonic()

    def action_again(self) -> None:
        race = self._controller.snapshot()
        if not race.running:
            self._page = 0
            self._controller.race(race.prompt)

    def action_details(self) -> None:
        self.app.push_screen(_FullRace(self._controller, replays=False))
