"""The app: on a timer, it has the screen in front show the latest snapshot."""

import os
from typing import ClassVar

from rich.traceback import Traceback
from textual.app import App
from textual.binding import Binding, BindingType

from gputop_llm.tui.live import LiveScreen
from gputop_llm.tui.look import THEME

FRAME_S = 0.125


class GputopApp(App[None]):
    CSS_PATH = "app.tcss"
    TITLE = "gputop-llm"
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(
            "ctrl+c,ctrl+q", "quit", "quit", key_display="^c", priority=True, tooltip="Quit from anywhere"
        ),
        Binding("ctrl+l", "redraw", "redraw", show=False, tooltip="Redraw the screen"),
    ]

    def __init__(self, home: LiveScreen) -> None:
        # Unless the theme is ANSI from the start, NO_COLOR gives greys on a painted background.
        colourless = "NO_COLOR" in os.environ
        super().__init__(ansi_color=True if colourless else None)
        self._home = home
        self.animation_level = "none"
        if not colourless:
            self.register_theme(THEME)
            self.theme = THEME.name

    def get_default_screen(self) -> LiveScreen:
        return self._home

    def on_mount(self) -> None:
        self.set_interval(FRAME_S, self.show_latest)

    def show_latest(self) -> None:
        screen = self.screen_stack[-1] if self.screen_stack else None
        if isinstance(screen, LiveScreen) and screen.is_mounted:
            with self.batch_update():
                screen.tick()

    def _fatal_error(self) -> None:
        """Textual's own report lists every local variable, and a key or a prompt may be among them."""
        self._exit_renderables.append(Traceback(show_locals=False, width=None))
        self._close_messages_no_wait()

    def action_redraw(self) -> None:
        self.refresh(layout=True)
