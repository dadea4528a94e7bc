"""A child process that prints SM activity line by line, and the latest that it said of each GPU."""

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from gputop_llm.core.text import one_line

_STALE_S = 2.0
_ENDING_TIMEOUT_S = 0.5


class Line(NamedTuple):
    """What one line says of one GPU."""

    uuid: str
    activity: dict[str, float]
    """In percent, by the name of the Gpu field."""
    failure: str | None = None


class Program(NamedTuple):
    name: str
    command: tuple[str, ...]
    parse: Callable[[str], Line | None]
    explain: Callable[[str], str]
    """Turns what it printed besides its readings into why it ended."""
    variables: tuple[tuple[str, str], ...] = ()


class Feed:
    """The child dies with us even if we are killed: its next line meets a closed pipe."""

    def __init__(self, program: Program) -> None:
        self.name, self._program = program.name, program
        self._latest: dict[str, tuple[float, Line]] = {}
        self._ended_because: str | None = None
        self._child: subprocess.Popen[str] | None = None
        try:
            self._child = subprocess.Popen(
                program.command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | dict(program.variables),
                text=True,
                errors="replace",
                start_new_session=True,
            )
        except OSError as error:
            self._ended_because = f"{self.name} cannot be started ({error.strerror})"
        else:
            threading.Thread(target=self._follow, args=[self._child], name=self.name, daemon=True).start()

    def _follow(self, child: "subprocess.Popen[str]") -> None:
        other_text = ""
        with child:
            for text in child.stdout or ():
                line = self._program.parse(text)
                if line:
                    self._latest[line.uuid] = time.monotonic(), line
                else:
                    other_text = (other_text + text)[-1000:]
        self._ended_because = one_line(self._program.explain(other_text))

    def has_reported(self, uuid: str) -> bool:
        return uuid in self._latest and bool(self._latest[uuid][1].activity)

    def activity(self, uuid: str) -> dict[str, float]:
        t, line = self._latest.get(uuid, (0, None))
        return line.activity if line and time.monotonic() - t < _STALE_S else {}

    def failure(self, uuid: str) -> str | None:
        _, line = self._latest.get(uuid, (0, None))
        return (line and line.failure) or self._ended_because

    def close(self) -> None:
        if self._child:
            self._child.terminate()
            try:
                self._child.wait(_ENDING_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                self._child.kill()


_lock = threading.Lock()
_running: dict[Program, tuple[Feed, int]] = {}


@contextlib.contextmanager
def shared_feed(program: Program) -> Iterator[Feed]:
    """A GPU allows one profiler at a time, so the dashboard and a race inside it use the same child."""
    with _lock:
        feed, users = _running.get(program) or (Feed(program), 0)
        _running[program] = feed, users + 1
    try:
        yield feed
    finally:
        with _lock:
            _, users = _running.pop(program)
            if users > 1:
                _running[program] = feed, users - 1
            else:
                feed.close()
