"""The last run beside an earlier one, with the keys to change something and try again."""

from typing import ClassVar

from textual.binding import Binding, BindingType

from gputop_llm.core.reruns import Pair
from gputop_llm.reports.words.reruns import pair_text
from gputop_llm.tui.controller import Controller
from gputop_llm.tui.panels.draw_pair import side_by_side
from gputop_llm.tui.screens.copy_dialog import CopyDialog
from gputop_llm.tui.screens.detail import Detail
from gputop_llm.tui.screens.settings_dialog import SettingsDialog


class SideBySide(Detail[tuple[Pair, bool]]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,q,ctrl+d", "dismiss", "back", key_display="esc"),
        Binding("ctrl+r,r", "rerun", "rerun", key_display="^r"),
        Binding("ctrl+t,t", "settings", "settings", key_display="^t"),
        Binding("ctrl+y,y", "copy", "copy", key_display="^y"),
    ]

    def __init__(self, controller: Controller, pair: Pair) -> None:
        super().__init__(self._latest_pair, lambda shown, width, _: side_by_side(shown[0], width, shown[1]))
        self._controller, self._pair = controller, pair
        self._last_runs = controller.snapshot().runs[-1:]
        self._said = (controller.snapshot().notice, controller.snapshot().failure)

    def _latest_pair(self) -> tuple[Pair, bool]:
        snapshot = self._controller.snapshot()
        if snapshot.runs[-1:] != self._last_runs:
            self._last_runs, self._pair = snapshot.runs[-1:], self._controller.side_by_side() or self._pair
        if (snapshot.notice, snapshot.failure) != self._said:  # The dashboard's line for these is covered.
            self._said = snapshot.notice, snapshot.failure
            if message := snapshot.failure.message if snapshot.failure else snapshot.notice:
                self.tell(message)
        return self._pair, snapshot.status in ("loading", "generating")

    def action_rerun(self) -> None:
        self._controller.rerun()

    def action_settings(self) -> None:
        self.app.push_screen(SettingsDialog(self._controller))

    def action_copy(self) -> None:
        self.app.push_screen(CopyDialog({"comparison": pair_text(self._pair)}, self._controller.save_text))
