"""Keeping a command's events: in a file as they happen, and in memory for the key that saves them."""

import os
import queue
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import BinaryIO

import msgspec
from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.recording import FORMAT, VERSION, CommandName, Header, encode, without_text
from gputop_llm.store.provenance import now_text, program_version
from gputop_llm.store.text_files import user_path

# Writes are gathered for this long, so that a fast stream costs few system calls.
_GATHER_S = 0.05
_BLOCK_BYTES = 2**20
_HELD_BYTES = 2 * 2**20


def create_private(path: Path) -> BinaryIO:
    try:
        return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb")
    except FileExistsError:
        raise BadInput(f"{path} exists already. Choose another name, or remove it.") from None
    except OSError as error:
        raise BadInput(f"Cannot create {path}: {error.strerror}. Choose another folder.") from error


class Backlog:
    """Compressed blocks, the oldest dropped first. A block starts between runs, so any can come first."""

    def __init__(self, held_bytes: int = _HELD_BYTES) -> None:
        self._held_bytes = held_bytes
        self._sealed: deque[tuple[bytes, bytes]] = deque()
        self._loading = self._opening = b""
        self._packer, self._packed, self._size = zlib.compressobj(1), bytearray(), 0
        self._busy = self._in_job = self.partial = False

    def add(self, event: ev.Event, line: bytes) -> None:
        # An endless run is cut too in the end: the memory is bounded first.
        if self._size >= _BLOCK_BYTES and (
            len(self._packed) > self._held_bytes or not (self._busy or self._in_job)
        ):
            self._seal()
        self._packed += self._packer.compress(line)
        self._size += len(line)
        if type(event) is ev.Token:  # Nearly every event is one, and the checks below are slow.
            return
        if isinstance(event, (*ev.JOB_STARTS, *ev.JOB_ENDS)):
            self._in_job, self._loading = isinstance(event, ev.JOB_STARTS), b""
        elif isinstance(event, ev.LoadStarted | ev.Loaded):
            self._loading = line if isinstance(event, ev.LoadStarted) else self._loading + line
        elif isinstance(event, ev.Unloaded) or (isinstance(event, ev.Failed) and event.fatal):
            self._loading, self._busy = b"", False
        elif isinstance(event, ev.Asked | ev.RunEnded | ev.Failed):
            self._busy = isinstance(event, ev.Asked)

    def _seal(self) -> None:
        self._sealed.append((self._opening, bytes(self._packed) + self._packer.flush()))
        self._packer, self._packed, self._size = zlib.compressobj(1), bytearray(), 0
        self._opening = self._loading
        while len(self._sealed) > 1 and sum(len(block) for _, block in self._sealed) > self._held_bytes:
            self._sealed.popleft()
            self.partial = True

    def blocks(self) -> list[bytes]:
        """The first says which model was loaded when the rest begin."""
        blocks = [*self._sealed, (self._opening, bytes(self._packed) + self._packer.copy().flush())]
        return [zlib.compress(blocks[0][0]), *(block for _, block in blocks)]


class Recorder:
    """No method that takes an event waits for the disk."""

    def __init__(
        self,
        command: CommandName,
        file: str | None = None,
        text: bool = True,
        explain: bool = False,
        saves: bool = False,
    ) -> None:
        """With `saves`, there is a screen whose key may ask for what has happened so far."""
        self._header = Header(FORMAT, VERSION, "", command, now_text(), text, explain)
        self._backlog = Backlog() if saves else None
        self._path = user_path(file) if file else None
        self._lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._in_job = self._ended = False
        self._writer: threading.Thread | None = None
        self.failure: str | None = None
        """Why the file stops early, if it does."""
        self.on_failure: Callable[[str], None] = lambda message: None
        if self._path:
            output = create_private(self._path)
            self._lines.put(self._header_line(partial=False))
            self._writer = threading.Thread(target=self._write, args=[output], name="recorder", daemon=True)
            self._writer.start()

    def _header_line(self, partial: bool) -> bytes:
        """The version is looked up only for a file, since that takes a tenth of the monitor's start."""
        header = replace(self._header, program_version=program_version(), partial=partial)
        return msgspec.json.encode(header) + b"\n"

    def __enter__(self) -> "Recorder":
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        self.add(ev.Ended(time.monotonic(), isinstance(error, KeyboardInterrupt)))
        if self._writer:
            self._lines.put(None)
            self._writer.join(timeout=10)

    def add(self, event: ev.Event) -> None:
        """While a race or a bench runs, its own sensors' readings count and these do not."""
        if not (self._in_job and isinstance(event, ev.Sample)):
            self._keep(event)

    def add_from_job(self, event: ev.Event) -> None:
        self._in_job |= isinstance(event, ev.JOB_STARTS)
        if self._in_job:
            self._keep(event)
        self._in_job &= not isinstance(event, ev.JOB_ENDS)

    def _keep(self, event: ev.Event) -> None:
        with self._lock:
            if self._ended or not (self._writer or self._backlog):
                return
            self._ended = type(event) is ev.Ended
            line = encode(event if self._header.text else without_text(event))
            if self._writer and not self.failure:
                self._lines.put(line)
            if self._backlog:
                self._backlog.add(event, line)

    def _write(self, file: BinaryIO) -> None:
        try:
            with file:
                while line := self._lines.get():
                    file.write(line)
                    if self._lines.empty():
                        file.flush()
                        time.sleep(_GATHER_S)
        except OSError as error:
            self.failure = (
                f"The recording {self._path} stops early: {error.strerror}. What it holds still replays; "
                "free some space for the next."
            )
            self.on_failure(self.failure)

    def save(self, path: Path) -> None:
        assert self._backlog
        with self._lock:
            blocks, partial = self._backlog.blocks(), self._backlog.partial
        try:
            with create_private(path) as file:
                file.write(self._header_line(partial))
                file.writelines(map(zlib.decompress, blocks))
                file.write(encode(ev.Ended(time.monotonic())))
        except OSError as error:
            path.unlink(missing_ok=True)
            raise Problem(f"Cannot write {path}: {error.strerror}. Free some space.") from error
