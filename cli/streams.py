"""Standard streams that cannot end a measurement, even when they are closed or full."""

import io
import os
import sys
from typing import Any


class _LenientFile(io.FileIO):
    """Drops what it cannot write."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data) or len(data)
        except OSError:
            return len(data)


def _fill_closed_streams() -> None:
    """Otherwise the next file to be opened would take the stream's number, and its text."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            null = open(os.devnull, mode)  # noqa: PTH123, SIM115
            os.set_inheritable(null.fileno(), True)
            setattr(sys, name, null)


def prepare_streams() -> None:
    _fill_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    original = sys.__stderr__
    if sys.stderr is original and original is not None:
        file = _LenientFile(original.fileno(), "w", closefd=False)
        sys.stderr = io.TextIOWrapper(file, original.encoding, "backslashreplace", write_through=True)


def discard_stdout() -> None:
    """After a failed write. Python flushes stdout once more as it exits, and would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
