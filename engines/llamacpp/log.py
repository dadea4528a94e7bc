"""llama.cpp's log, which is the only place where it says why a call failed or where a layer went."""

import contextlib
import ctypes
import re
import sys
from collections.abc import Callable, Iterator

import llama_cpp

_ERROR = 4
_listeners: list["Captured"] = []


def _forward(level: int, raw: bytes, _: object) -> None:
    text = raw.decode(errors="replace")
    if all(listener.echo for listener in _listeners):
        with contextlib.suppress(OSError):
            sys.stderr.write(text)
    for listener in _listeners:
        listener(level, text)


_callback = llama_cpp.llama_log_callback(_forward)
llama_cpp.llama_log_set(_callback, ctypes.c_void_p(0))


class Captured:
    def __init__(self, on_line: Callable[[str], None] | None = None, echo: bool = True) -> None:
        self.echo = echo
        self.lines: list[str] = []
        self._errors: list[str] = []
        self._on_line = on_line

    def __call__(self, level: int, text: str) -> None:
        self.lines.append(text)
        if level == _ERROR:
            self._errors.append(text)
        if self._on_line:
            self._on_line(text)

    @property
    def cause(self) -> str:
        """The first error, without the name of the function that logged it."""
        return re.sub(r"^\w+: ", "", self._errors[0].strip())[:300] if self._errors else "no reason given"


@contextlib.contextmanager
def capture(on_line: Callable[[str], None] | None = None, echo: bool = True) -> Iterator[Captured]:
    """Without `echo`, the lines stay off stderr, which outside a worker is the user's."""
    captured = Captured(on_line, echo)
    _listeners.append(captured)
    try:
        yield captured
    finally:
        _listeners.remove(captured)
