"""Letting Textual take over an alternate screen that is open already, without clearing it."""

from typing import Any

from textual.drivers.linux_driver import LinuxDriver

_OPEN_ALTERNATE_SCREEN = "\x1b[?1049h"


def open_screen_driver(usual_modes: list[Any]) -> type[LinuxDriver]:
    class OpenScreenDriver(LinuxDriver):
        _has_taken_over = False

        def start_application_mode(self) -> None:
            """It finds the modes that held the keys, which an editor must not be left with."""
            super().start_application_mode()  # type: ignore[no-untyped-call]
            self.attrs_before = usual_modes

        def write(self, data: str) -> None:
            """Opening it again would blank the first frame until Textual's own is ready."""
            if data == _OPEN_ALTERNATE_SCREEN and not self._has_taken_over:
                self._has_taken_over = True
            else:
                super().write(data)

    return OpenScreenDriver
