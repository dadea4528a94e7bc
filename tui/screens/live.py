"""The base of the screens that follow a changing state."""

from collections.abc import Callable, Sequence
from typing import ClassVar, Literal

from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.message import Message
from textual.screen import Screen
from textual.widget import Widget
from textual.widgets import Label

from gputop_llm.core.errors import Problem
from gputop_llm.core.text import one_line
from gputop_llm.tui.widgets.key_bar import KeyBar


class Stirred(Message):
    """Tells the app that the screen in front has changed, and needs a frame."""


class LiveScreen(Screen[None]):
    AUTO_FOCUS: ClassVar[str | None] = "VerticalScroll"
    LIVE_ONLY: ClassVar[Sequence[str]] = ()
    """The actions that make something happen, and so are off in a replay."""

    WAITS_FOR_NEWS = False
    """Nothing on it moves unless an event arrives."""

    replay_bar: Widget | None = None

    def tick(self) -> None:
        """Take the latest snapshot and show it. The app calls this on the screen in front."""
        raise NotImplementedError

    def bottom_rows(self, prompt: Widget | None = None) -> ComposeResult:
        if self.replay_bar is not None:
            yield self.replay_bar
        elif prompt is not None:
            yield Horizontal(Label("> "), prompt, id="prompt-row")
        yield KeyBar()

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
            self.tell(save())
        except Problem as problem:
            self.tell(str(problem), "error")

    def tell(self, text: str, severity: Literal["information", "error"] = "information") -> None:
        self.notify(one_line(text), severity=severity, markup=False)

    def on_mount(self) -> None:
        self.tick()

    def on_screen_resume(self) -> None:
        self.app.post_message(Stirred())

    on_screen_suspend = on_screen_resume

    def set_flags(self, **flags: bool) -> None:
        """Turn CSS classes on and off in one step, since each change restyles the whole screen."""
        named = {name.replace("_", "-"): on for name, on in flags.items()}
        classes = {name for name in self.classes | named.keys() if named.get(name, True)}
        if classes != self.classes:
            self.set_classes(classes)

    def size_flags(self) -> dict[str, bool]:
        width, height = self.app.size
        roomy = width >= 110 and height >= 38
        return {
            "roomy": roomy,
            "wide": roomy and width >= 150 and height >= 46,
            "tiny": height < 22 or width < 60,
            "short": height < 20,
        }

    def on_resize(self) -> None:
        self.set_flags(**self.size_flags())
