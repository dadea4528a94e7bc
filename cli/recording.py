"""The recording format, which docs/formats.md describes, and reading it back."""

import contextlib
import io
from collections import deque
from collections.abc import Iterator
from typing import Literal, TextIO

import msgspec
from msgspec.structs import replace

from gputop_llm.cli.text_files import encoding_of, opened
from gputop_llm.core import events as ev
from gputop_llm.core.errors import BadInput
from gputop_llm.engines.process.protocol import decode_event

FORMAT, VERSION = "gputop-llm recording", 1
MAX_LINE = 64 * 2**20
_LEFT_OUT = "[left out]"
_UNREADABLE = (ValueError, RecursionError)
IMPOSSIBLE = (ArithmeticError, ValueError, LookupError)
"""What figures of the right types, but edited into nonsense, can raise in the fold or a report."""

CommandName = Literal["dashboard", "run", "race", "bench"]


class _Label(msgspec.Struct, frozen=True):
    """What every version of the format starts with."""

    format: str
    version: int
    program_version: str = "unknown"


class Header(_Label, frozen=True):
    command: CommandName = "dashboard"
    date: str = ""
    text: bool = True
    explain: bool = False
    partial: bool = False
    """Saved by a key, when the earliest events were no longer held."""


def without_text(event: ev.Event) -> ev.Event:
    match event:
        case ev.Token() | ev.RunEnded():
            return replace(event, text="")
        case ev.Asked() | ev.RaceStarted():
            return replace(event, prompt="")
        case ev.Compared():
            return replace(event, tokens=tuple(replace(diff, reference=(), lane=()) for diff in event.tokens))
        case ev.Failed() if event.quote:
            return replace(event, message=event.message.replace(event.quote, _LEFT_OUT), quote="")
    return event


class Recording:
    """Events are read as they are needed, so a long recording takes no more memory than a short one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._closing = contextlib.ExitStack()
        raw = self._closing.enter_context(opened(name, "the recording's name"))
        self._file: TextIO = io.TextIOWrapper(raw, encoding_of(raw.peek(4)), "surrogateescape")
        try:
            self.header = self._read_header()
        except BadInput:
            self.close()
            raise
        self._read_before = False

    def close(self) -> None:
        self._closing.close()

    def _lines(self) -> Iterator[str]:
        with contextlib.suppress(UnicodeError):  # UTF-16 that was cut inside a character.
            while line := self._file.readline(MAX_LINE):
                if len(line) == MAX_LINE:
                    raise BadInput(
                        f"{self.name} has a line of over {MAX_LINE >> 20} MiB, so it is no recording."
                    )
                yield line

    def _read_header(self) -> Header:
        line = next(self._lines(), "")
        try:
            label = msgspec.json.decode(line, type=_Label)
            if label.format == FORMAT and label.version > VERSION:
                raise BadInput(
                    f"{self.name} is a recording of format version {label.version}, from gputop-llm "
                    f"{label.program_version}. This release reads up to version {VERSION}: upgrade "
                    "gputop-llm."
                )
            if (label.format, label.version) == (FORMAT, VERSION):
                return msgspec.json.decode(line, type=Header)
        except _UNREADABLE:
            pass
        what = "is not a gputop-llm recording" if line else "is empty"
        raise BadInput(f"{self.name} {what}. Make one with --record FILE; `compare` reads saved results.")

    def _from_start(self) -> Iterator[str]:
        if self._read_before:
            if not self._file.seekable():
                raise BadInput(
                    f"{self.name} is a pipe, and the screens need to seek. Save it, or add --json."
                )
            self._file.seek(0)
            next(self._lines(), None)
        self._read_before = True
        return self._lines()

    def events(self) -> Iterator[ev.Event]:
        """A last line that is not whole is where a crash cut the file; any other bad line is damage."""
        lines = self._from_start()
        for number, line in enumerate(lines, 2):
            try:
                event = decode_event(line)
            except _UNREADABLE as error:
                if not line.strip():
                    continue
                if any(rest.strip("\0\n \t") for rest in lines):
                    raise BadInput(
                        f"{self.name} is damaged at line {number:,} ({str(error)[:100]}). Delete that "
                        "line, or "
                        f"keep what is before it with `head -n {number - 1}`."
                    ) from None
                return
            yield event

    def impossible(self) -> BadInput:
        return BadInput(f"{self.name} holds figures that no run can give. Use the file as it was recorded.")

    def span(self) -> tuple[float, float, bool]:
        """The first and last stamps, and whether the recording is whole."""
        first = next(self.events(), None)
        last: list[ev.Event] = []
        for line in deque(filter(str.strip, self._from_start()), maxlen=2):
            with contextlib.suppress(*_UNREADABLE):
                last.append(decode_event(line))
        if first is None or not last:
            return 0, 0, False
        return first.t, max(first.t, last[-1].t), isinstance(last[-1], ev.Ended)
