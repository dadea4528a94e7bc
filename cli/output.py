"""Writing plain text and JSON."""

import json
import os
import shutil
import sys
import textwrap
import time
from collections.abc import Iterable, Mapping, Sequence
from typing import TextIO

from gputop_llm.core.text import one_line, printable

SCHEMA = 1
EXIT_FAILED, EXIT_USAGE, EXIT_INTERRUPTED = 1, 2, 130
EXITS = {"quit": 0, "signal": EXIT_INTERRUPTED, "crash": EXIT_FAILED}
"""By how a screen ended."""
_NAME_WIDTH = 12


def has_terminal() -> bool:
    """Textual reads stdin and draws on stderr."""
    return all(map(os.isatty, (0, 1, 2))) and os.environ.get("TERM") != "dumb"


def program_version() -> str:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version("gputop-llm")
    except PackageNotFoundError:  # The GPU check runs from a bare checkout.
        return "unknown"


def now_text() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def json_text(fields: Mapping[str, object]) -> str:
    # ASCII only: no control character of a model's reaches a terminal unescaped.
    return json.dumps({"schema": SCHEMA, **fields}, indent=2, allow_nan=False).replace("\x7f", "\\u007f")


def print_json(fields: Mapping[str, object]) -> None:
    print(json_text(fields))


def say(text: str, file: TextIO | None = None) -> None:
    print(printable(text), file=file or sys.stderr, flush=True)


def aligned(rows: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """A table whose columns after the first `left` hold figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join((text.ljust if n < left else text.rjust)(widths[n]) for n, text in enumerate(row)).rstrip()
        for row in rows
    ]


class StatusLine:
    """Progress on stderr: one line that changes on a terminal, and a line per stage in a log."""

    def __init__(self) -> None:
        self._shown: tuple[str, str] | None = None

    def show(self, stage: str, amount: str = "") -> None:
        line = one_line(f"{stage}, {amount}" if amount else stage)
        if sys.stderr.isatty() and self._shown != (stage, amount):
            print(
                f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K",
                end="",
                file=sys.stderr,
                flush=True,
            )
        elif not self._shown or self._shown[0] != stage:
            say(line if amount.endswith("left") else stage)
        self._shown = stage, amount

    def close(self) -> None:
        if self._shown and sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        self._shown = None


def print_rows(rows: Iterable[tuple[str, str]], file: TextIO, indent: str = "", wrap: bool = True) -> None:
    """A name, then its text; on a terminal, wrapped under itself."""
    width = shutil.get_terminal_size().columns if wrap and file.isatty() else 10_000
    for name, text in rows:
        opening = f"{indent}{name:<{_NAME_WIDTH - len(indent) - 1}} "
        hanging = " " * _NAME_WIDTH
        say(
            textwrap.fill(
                text,
                max(width, 40),
                initial_indent=opening,
                subsequent_indent=hanging,
                break_long_words=False,
                break_on_hyphens=False,
            ),
            file,
        )
