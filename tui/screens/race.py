"""The race: each lane live in turn, then all of them replayed together."""

import time
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container

from gputop_llm.tui.controller import RaceController
from gputop_llm.tui.panels import draw_race
from gputop_llm.tui.panels.draw_race import RaceView
from gputop_llm.tui.screens.damage import Damage
from gputop_llm.tui.screens.detail import Detail
from gputop_llm.tui.screens.help import RACE_TERMS, help_screen
from gputop_llm.tui.screens.live import LiveScreen
from gputop_llm.tui.svg import screen_svg
from gputop_llm.tui.widgets.panel import Panel
from gputop_llm.tui.widgets.prompt_box import PromptBox

# The finish stays on screen this long before the bars turn from progress to speed.
_HOLD_S = 1.5


def _results(view: RaceView) -> object:
    return (
        view.race.number,
        view.race.running,
        [
            (lane.status, lane.quality, lane.quality_note, lane.memory_bytes, lane.kl_floor)
            for lane in view.race.lanes
        ],
    )


class RaceScreen(LiveScreen):
    AUTO_FOCUS = "#prompt"
    LIVE_ONLY = ("leave", "save")
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "escape",
            "leave",
            "stop/back",
            tooltip="Stop the race or the replay; when idle, leave this screen",
        ),
        Binding("ctrl+r", "replay", "replay", tooltip="Replay the lanes together, at their recorded pace"),
        Binding("f5", "damage", "damage", tooltip="Colour the reference's answer by a lane's disagreement"),
        Binding("f9", "report", "chart", tooltip="Show the chart, and every figure and sentence"),
        Binding(
            "ctrl+s",
            "save",
            "save",
            tooltip="Save the result here as JSON, Markdown, an SVG and the recording",
        ),
        Binding("f1", "help", "help", tooltip="Show this page"),
    ]

    def __init__(
        self, controller: RaceController, first_prompt: str | None = None, replays: bool = True
    ) -> None:
        super().__init__()
        self._controller, self._replays = controller, replays
        self._prompt = PromptBox(first_prompt, "type a prompt to race again")
        self._replayed = 0
        self._replay_started: float | None = None
        self._panels = {
            "header": Panel(draw_race.header, "header"),
            "lanes": Panel(draw_race.lanes, "lanes"),
            "table": Panel(draw_race.table, "table", _results),
            "sentences": Panel(draw_race.sentences, "sentences", _results),
            "chart": Panel(draw_race.chart, "race-chart", _results),
        }

    def compose(self) -> ComposeResult:
        panels = self._panels
        yield from (panels["header"], panels["lanes"], panels["table"])
        yield Container(panels["sentences"], panels["chart"], id="outcome")
        yield from self.bottom_rows(self._prompt)

    def _view(self) -> RaceView:
        race = self._controller.snapshot()
        if self._replays and not race.running and race.number != self._replayed:
            self._replayed = race.number
            if sum(lane.status == "done" for lane in race.lanes) > 1 and all(
                lane.status != "stopped" for lane in race.lanes
            ):
                self.action_replay()
        elapsed = None if self._replay_started is None else time.monotonic() - self._replay_started
        if elapsed is None or race.running or elapsed > race.longest_s + _HOLD_S:
            self._replay_started = None
            return RaceView(race, recorded=self.replay_bar is not None)
        return RaceView(race, min(elapsed, race.longest_s))

    def tick(self) -> None:
        view = self._view()
        for panel in self._panels.values():
            panel.show(view)

    def on_prompt_box_sent(self, event: PromptBox.Sent) -> None:
        self._controller.race(event.prompt)

    def action_leave(self) -> None:
        if self._controller.snapshot().running:
            self._controller.stop()
        elif self._replay_started is not None:
            self._replay_started = None
        else:
            self.leave(self._controller.close)

    def action_replay(self) -> None:
        self._replay_started = time.monotonic()

    def action_damage(self) -> None:
        self.app.push_screen(Damage(self._controller.snapshot))

    def action_report(self) -> None:
        drawings = (draw_race.chart, draw_race.sentences, draw_race.table, draw_race.damage_table)
        self.app.push_screen(Detail(lambda: RaceView(self._controller.snapshot()), *drawings))

    def action_save(self) -> None:
        self.report(lambda: self._controller.save(screen_svg(self.app)))

    def action_help(self) -> None:
        self.app.push_screen(help_screen(self, RACE_TERMS))
