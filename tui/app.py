"""The app, which tells the screen in front to show the latest snapshot, a few times a second at most."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import ClassVar

from textual.binding import Binding, BindingType
from textual.theme import Theme

from gputop_llm.core.display import Display
from gputop_llm.tui.internals.app_base import AppBase
from gputop_llm.tui.look import ACCENT, BACKGROUND, BAD, BAR, TEXT
from gputop_llm.tui.panels.columns import without_braille
from gputop_llm.tui.screens.live import LiveScreen

OnNextChange = Callable[[Callable[[], object]], None]
THEME = Theme(
    name="gputop",
    primary=ACCENT,
    accent=ACCENT,
    foreground=TEXT,
    background=BACKGROUND,
    surface=BACKGROUND,
    panel=BAR,
    error=BAD,
)


class GputopApp(AppBase):
    CSS_PATH = "app.tcss"
    TITLE = "gputop-llm"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "ctrl+c,ctrl+q", "quit", "quit", key_display="^c", priority=True, tooltip="Quit from anywhere"
        ),
        Binding("ctrl+l", "redraw", "redraw", show=False, tooltip="Redraw the screen"),
    ]

    def __init__(
        self, home: LiveScreen, display: Display | None = None, on_next_change: OnNextChange | None = None
    ) -> None:
        """With `on_next_change`, a screen that only waits for news is not drawn until the state changes."""
        self._look = display = display or Display()
        # Unless the theme is ANSI from the start, NO_COLOR gives greys on a painted background.
        super().__init__(ansi_color=None if display.colour else True)
        self._home, self._on_next_change = home, on_next_change
        self._frame: asyncio.TimerHandle | None = None
        self._frame_t = 0.0
        self.animation_level = "none"
        if display.colour:
            self.register_theme(THEME)
            self.theme = THEME.name
            self.stylesheet.set_variables(self.get_css_variables())
        if display.colour and display.light:
            from gputop_llm.tui.light import LightColours

            self.extra_filters = [LightColours()]

    def refresh_css(self, animate: bool = True) -> None:
        """Do nothing: the theme never changes, and Textual would parse every style a second time."""

    def get_default_screen(self) -> LiveScreen:
        return self._home

    def on_mount(self) -> None:
        if self._look.ascii:
            from gputop_llm.reports.ascii import to_ascii

            self.rewrite_output(to_ascii)
        elif self._look.blocks:  # For the curves; the charts draw blocks by themselves.
            self.rewrite_output(without_braille)
        self._ask_for_frame()

    def on_stirred(self) -> None:
        self._ask_for_frame()

    def _ask_for_frame(self) -> None:
        if self._frame is None:
            self._frame = asyncio.get_running_loop().call_at(
                self._frame_t + self._look.frame_s, self._draw_frame
            )

    def _draw_frame(self) -> None:
        self._frame, self._frame_t = None, asyncio.get_running_loop().time()
        if self.is_running and self.screen_stack:
            self.call_as_handler(self._show_and_wait)

    def _show_and_wait(self) -> None:
        self.show_latest()
        loop = asyncio.get_running_loop()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # The app has ended.
                loop.call_soon_threadsafe(self._ask_for_frame)

        if self._on_next_change and getattr(self.screen, "WAITS_FOR_NEWS", False):
            self._on_next_change(wake)
        else:
            self._ask_for_frame()

    def show_latest(self) -> None:
        screen = self.screen_stack[-1] if self.screen_stack else None
        if isinstance(screen, LiveScreen) and screen.is_mounted:
            screen.tick()

    def action_redraw(self) -> None:
        self.refresh(layout=True)
