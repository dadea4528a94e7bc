"""A program on a pseudo-terminal, with its screen readable as text."""

import contextlib
import fcntl
import os
import pty
import select
import struct
import subprocess
import termios
import time
from collections.abc import Callable
from functools import cached_property
from typing import Any


class Terminal:
    def __init__(
        self,
        command: list[str],
        columns: int = 80,
        rows: int = 24,
        env: dict[str, str] | None = None,
        term: str | None = "xterm-256color",
    ) -> None:
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))
        self._first_size = columns, rows
        self._shown = 0
        self.output = bytearray()
        self.process = subprocess.Popen(
            command, stdin=slave, stdout=slave, stderr=slave, start_new_session=True,
            env=(env or dict(os.environ)) | ({"TERM": term} if term else {}),
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )  # fmt: skip
        os.close(slave)

    @cached_property
    def _stream(self) -> Any:
        import pyte  # The GPU check never reads the screen, and runs where this is not installed.

        return pyte.ByteStream(pyte.Screen(*self._first_size))

    @property
    def _screen(self) -> Any:
        return self._stream.listener

    def type(self, keys: bytes) -> None:
        os.write(self._master, keys)

    def resize(self, columns: int, rows: int) -> None:
        self._catch_up()
        self._screen.resize(rows, columns)
        fcntl.ioctl(self._master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))

    def drain(self, seconds: float) -> None:
        """Takes the output without interpreting it, which would cost the program CPU time."""
        deadline = time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0 and select.select([self._master], [], [], left)[0]:
            try:
                self.output += os.read(self._master, 1 << 16)
            except OSError:
                return

    def _catch_up(self) -> None:
        self._stream.feed(bytes(self.output[self._shown :]))
        self._shown = len(self.output)

    @property
    def cells(self) -> list[list[tuple[object, ...]]]:
        """Each with as much of its style as shows."""
        self._catch_up()
        rows = (
            [self._screen.buffer[y][x] for x in range(self._screen.columns)]
            for y in range(self._screen.lines)
        )
        return [
            [tuple(cell) if cell.data != " " or cell.reverse else (" ", cell.bg) for cell in row]
            for row in rows
        ]

    @property
    def text(self) -> str:
        return "\n".join("".join(str(cell[0]) for cell in row) for row in self.cells)

    def wait_for(self, wanted: str | Callable[[str], object], seconds: float = 60) -> None:
        deadline = time.monotonic() + seconds
        while not (wanted in self.text if isinstance(wanted, str) else wanted(self.text)):
            if time.monotonic() > deadline:
                raise TimeoutError(f"{wanted!r} did not appear:\n{self.text}")
            self.drain(0.1)

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self._master)
        self._master = -1

    def __enter__(self) -> "Terminal":
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self.hang_up()
