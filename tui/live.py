"""The base of the screens that follow a changing state."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.screen import Screen
from textual.widget import Widget
from textual.widgets import Footer, Label

from gputop_llm.core.errors import Problem


class LiveScreen(Screen[None]):
    AUTO_FOCUS: ClassVar[str | None] = "VerticalScroll"
    LIVE_ONLY: ClassVar[Sequence[str]] = ()
    """The actions that make something happen, and so are off in a replay."""

    replay_bar: Widget | None = None

    def tick(self) -> None:
        """Take the latest snapshot and show it. The app calls this on the screen in front."""
        raise NotImplementedError

    def bottom_rows(self, prompt: Widget | None = None) -> ComposeResult:
        if self.replay_bar is not None:
            yield self.replay_bar
        elif prompt is not None:
            yield Horizontal(Label("> "), prompt, id="prompt-row")
        yield Footer(compact=True, show_command_palette=False)

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return self.replay_bar is None or action not in self.LIVE_ONLY

    def leave(self, close: Callable[[], None]) -> None:
        if len(self.app.screen_stack) > 1:
            close()
            self.dismiss()
        else:
            self.app.exit()

    def report(self, save: Callable[[], str]) -> None:
        try:
            self.notify(save(), markup=False)
        except Problem as problem:
            self.notify(str(problem), severity="error", markup=False)

    def on_mount(self) -> None:
        self.tick()

    def on_resize(self) -> None:
        width, height = self.app.size
        roomy = width >= 110 and height >= 38
        self.set_class(roomy, "roomy")
        self.set_class(roomy and width >= 150 and height >= 46, "wide")
        self.set_class(height < 22 or width < 60, "tiny")
