"""Letting Textual take over an alternate screen that is open already, without clearing it."""

from textual.drivers.linux_driver import LinuxDriver

_OPEN_ALTERNATE_SCREEN = "\x1b[?1049h"


class OpenScreenDriver(LinuxDriver):
    _has_taken_over = False

    def write(self, data: str) -> None:
        """Opening it again would blank the first frame until Textual's own is ready."""
        if data == _OPEN_ALTERNATE_SCREEN and not self._has_taken_over:
            self._has_taken_over = True
        else:
            super().write(data)
