"""Writing plain text and JSON."""

import json
import os
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping
from typing import TextIO

from gputop_llm.core.text import printable

SCHEMA = 1
EXIT_FAILED, EXIT_USAGE, EXIT_INTERRUPTED = 1, 2, 130
EXITS = {"quit": 0, "signal": EXIT_INTERRUPTED, "crash": EXIT_FAILED}
"""By how a screen ended."""
_NAME_WIDTH = 12


def has_terminal() -> bool:
    """Textual reads stdin and draws on stderr."""
    return all(map(os.isatty, (0, 1, 2))) and os.environ.get("TERM") != "dumb"


def json_text(fields: Mapping[str, object]) -> str:
    # ASCII only: no control character of a model's reaches a terminal unescaped.
    return json.dumps({"schema": SCHEMA, **fields}, indent=2).replace("\x7f", "\\u007f")


def print_json(fields: Mapping[str, object]) -> None:
    print(json_text(fields))


def say(text: str, file: TextIO | None = None) -> None:
    print(printable(text), file=file or sys.stderr, flush=True)


def print_rows(rows: Iterable[tuple[str, str]], file: TextIO, indent: str = "") -> None:
    """A name, then its text; on a terminal, wrapped under itself."""
    width = shutil.get_terminal_size().columns if file.isatty() else 10_000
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
