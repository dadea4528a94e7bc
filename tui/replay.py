"""The app over a recording: the same screens, with a bar that says so and keys that move through time."""

from collections.abc import Callable
from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType

from gputop_llm.core.display import Display
from gputop_llm.core.folds.replay import View
from gputop_llm.core.playback import Playback
from gputop_llm.core.text import one_line
from gputop_llm.core.units import clock
from gputop_llm.tui import look
from gputop_llm.tui.app import GputopApp
from gputop_llm.tui.controller import Player, view_only
from gputop_llm.tui.monitor.view import View as MonitorView
from gputop_llm.tui.screens.bench import BenchScreen
from gputop_llm.tui.screens.dashboard import Dashboard
from gputop_llm.tui.screens.live import LiveScreen
from gputop_llm.tui.screens.race import RaceScreen
from gputop_llm.tui.screens.tune import TuneScreen
from gputop_llm.tui.widgets.panel import Drawing, Panel

_STEP_S = 5


def _state_word(playback: Playback) -> str:
    if playback.seeking:
        return "seeking"
    if playback.position_s >= playback.length_s:
        return "end"
    return "paused" if playback.paused else f"{playback.speed:.3g}x"


def replay_bar(playback: Playback, width: int, height: int) -> Drawing:
    left = Text.assemble(
        (" REPLAY ", f"bold reverse {look.COLOURS['overhead']}"),
        f" {clock(playback.position_s)}/{clock(playback.length_s)} ",
        (f"{_state_word(playback):<7}", "bold"),
    )
    notes = Text(one_line(", ".join(playback.notes)), f"bold {look.BAD}")
    date = look.muted(one_line(playback.date.replace("T", " ").replace("Z", " UTC")))
    spare = width - left.cell_len - 10
    right = look.fit(filter(None, [notes, date]), spare, "  ") if notes or date.cell_len <= spare else Text()
    room = max(4, width - left.cell_len - right.cell_len - 2)
    bar = look.bar(
        playback.position_s / playback.length_s if playback.length_s else 1, room, look.ACCENT, "━"
    )
    return Drawing([Text(" ").join([left, bar, right])])


class ReplayApp(GputopApp):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("space,Z", "toggle_play", "pause", key_display="space", tooltip="Pause or play"),
        Binding("left", "step(-1)", "seek", show=False, tooltip="Back 5 s, times the speed"),
        Binding("right", "step(1)", "seek", key_display="←→", tooltip="On 5 s, times the speed"),
        Binding("plus,equals_sign", "faster(2)", "speed", key_display="+-", tooltip="Twice as fast"),
        Binding("minus", "faster(0.5)", "slower", show=False, tooltip="Half as fast"),
        Binding(
            "home", "jump(0)", "start", show=False, tooltip="To the start; 1 to 9 go to tenths of the way"
        ),
        Binding("end", "jump(1)", "end", show=False, tooltip="To the end"),
        *(Binding(str(tenth), f"jump({tenth / 10})", show=False) for tenth in range(10)),
        Binding("q", "quit", "quit", show=False),
    ]

    def __init__(self, player: Player, display: Display) -> None:
        self._player = player
        recorded = MonitorView(blocks=display.blocks, live=False)
        self._makers: dict[View, Callable[[], LiveScreen]] = {
            "dashboard": lambda: Dashboard(view_only(player.snapshot), None, view=recorded),
            "race": lambda: RaceScreen(view_only(player.race), replays=False),
            "tune": lambda: TuneScreen(view_only(player.tune)),
            "bench": lambda: BenchScreen(view_only(player.bench)),
        }
        self._bars: dict[View, Panel[Playback]] = {}
        self._view = self._first_view = player.playback().view
        super().__init__(self._screen_for(self._view), display)

    def _screen_for(self, view: View) -> LiveScreen:
        screen = self._makers[view]()
        screen.replay_bar = self._bars[view] = Panel(replay_bar, "replay")
        return screen

    def show_latest(self) -> None:
        playback = self._player.playback()
        if playback.view != self._view:
            self._view = playback.view
            while len(self.screen_stack) > 1:
                self.pop_screen()
            if self._view != self._first_view:
                self.push_screen(self._screen_for(self._view))
        elif self._bars[self._view].is_mounted:
            bar = self._bars[self._view]
            if bar.screen is self.screen:  # Any change to a covered screen redraws all of the one in front.
                bar.show(playback)
            super().show_latest()

    def action_toggle_play(self) -> None:
        self._player.toggle()

    def action_step(self, direction: int) -> None:
        playback = self._player.playback()
        self._player.seek(playback.position_s + direction * _STEP_S * playback.speed)

    def action_faster(self, factor: float) -> None:
        self._player.faster(factor)

    def action_jump(self, share: float) -> None:
        self._player.seek(share * self._player.playback().length_s)
