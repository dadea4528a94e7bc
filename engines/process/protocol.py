"""The wire between the program and its worker: one JSON object a line, commands down and events up."""

import threading
import time
from typing import BinaryIO

import msgspec

from gputop_llm.core.commands import Command
from gputop_llm.core.events import Event, Notice, Progress
from gputop_llm.core.recording import encode

_PROGRESS_GAP_S = 0.05
# A shorter key could be any word, or part of the JSON itself.
_SHORTEST_SECRET = 8

decode_command = msgspec.json.Decoder(Command).decode


def _without(value: object, secret: str) -> object:
    if isinstance(value, dict):
        return {key: item if key == "type" else _without(item, secret) for key, item in value.items()}
    if isinstance(value, list):
        return [_without(item, secret) for item in value]
    return value.replace(secret, "[key]") if isinstance(value, str) else value


class Outlet:
    """The worker's end of the event pipe."""

    def __init__(self, events: BinaryIO) -> None:
        self._events = events
        self._writing = threading.Lock()
        self._last_progress = Progress(0, "")
        self._secrets: list[str] = []

    def hide(self, secret: str | None) -> None:
        """Remove this secret from every later event: a server may echo it."""
        if secret and len(secret) >= _SHORTEST_SECRET:
            self._secrets.append(secret)

    def _line(self, event: Event) -> bytes:
        line = encode(event)
        for secret in self._secrets:
            if msgspec.json.encode(secret)[1:-1] in line:
                line = msgspec.json.encode(_without(msgspec.json.decode(line), secret)) + b"\n"
        return line

    def emit(self, event: Event) -> None:
        self._write(self._line(event))

    def emit_all(self, events: list[Event]) -> None:
        """In one write, which costs a fast stream far less than one for each token."""
        self._write(b"".join(map(self._line, events)))

    def _write(self, lines: bytes) -> None:
        with self._writing:
            self._events.write(lines)
            self._events.flush()

    def report(
        self, stage: str, done: float | None = None, total: float | None = None, in_bytes: bool = False
    ) -> None:
        event, last = Progress(time.monotonic(), stage, done, total, in_bytes), self._last_progress
        if stage != last.stage or event.t - last.t >= _PROGRESS_GAP_S:
            self._last_progress = event
            self.emit(event)

    def notify(self, text: str) -> None:
        self.emit(Notice(time.monotonic(), text))
