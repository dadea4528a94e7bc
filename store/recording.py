"""Reading a recording back."""

import contextlib
import io
from collections import deque
from collections.abc import Iterator
from typing import TextIO

import msgspec

from gputop_llm.core import events as ev
from gputop_llm.core.errors import BadInput
from gputop_llm.core.folds.replay import ReplayState
from gputop_llm.core.recording import FORMAT, VERSION, FormatLabel, Header, decode_event
from gputop_llm.store.text_files import encoding_of, opened

MAX_LINE = 64 * 2**20
_UNREADABLE = (ValueError, RecursionError)
IMPOSSIBLE = (ArithmeticError, ValueError, LookupError)
"""What figures of the right types, but edited into nonsense, can raise in the fold or a report."""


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
            label = msgspec.json.decode(line, type=FormatLabel)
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

    @contextlib.contextmanager
    def refusing_nonsense(self) -> Iterator[None]:
        """Turn what edited figures raise in a fold or a report into one message."""
        try:
            yield
        except IMPOSSIBLE:
            raise self.impossible() from None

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


def folded(recording: Recording) -> tuple[ReplayState, bool]:
    """The state at the end of the recording, and whether that was cut short."""
    state, t = ReplayState(), 0.0
    for event in recording.events():
        state.apply(event)
        t = event.t
    if state.ended is None:
        state.cut(t)
    return state, state.ended is None
