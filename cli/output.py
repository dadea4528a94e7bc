"""Writing plain text and JSON."""

import json
import shutil
import sys
import textwrap
from collections.abc import Iterable, Mapping
from typing import TextIO

from gputop_llm.core.text import printable

SCHEMA = 1
EXIT_FAILED, EXIT_USAGE, EXIT_INTERRUPTED = 1, 2, 130
_NAME_WIDTH = 12


def print_json(fields: Mapping[str, object]) -> None:
    # ASCII only: no control character of a model's reaches a terminal unescaped.
    print(json.dumps({"schema": SCHEMA, **fields}, indent=2).replace("\x7f", "\\u007f"))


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
