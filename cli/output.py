"""Writing results, messages and progress."""

import argparse
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, TextIO, TypeVar

from gputop_llm.cli.streams import discard_stdout
from gputop_llm.core.errors import Interrupted, LateProblem, Problem
from gputop_llm.core.text import one_line, printable
from gputop_llm.reports.formats import UNLIMITED_WIDTH, json_text, labelled

if TYPE_CHECKING:
    from gputop_llm.results.base import Result

Returned = TypeVar("Returned", bound="Result")
EXIT_FAILED, EXIT_USAGE, EXIT_INTERRUPTED = 1, 2, 130
EXITS = {"quit": 0, "signal": EXIT_INTERRUPTED, "crash": EXIT_FAILED}
"""By how a screen ended."""


def has_terminal() -> bool:
    """Textual reads stdin and draws on stderr."""
    return all(map(os.isatty, (0, 1, 2))) and os.environ.get("TERM") != "dumb"


def wants_screen(args: argparse.Namespace) -> bool:
    return has_terminal() and not args.json and not args.plain


def width_of(file: TextIO) -> int:
    return shutil.get_terminal_size().columns if file.isatty() else UNLIMITED_WIDTH


def print_json(fields: Mapping[str, object]) -> None:
    print(json_text(fields), flush=True)


def say(text: str, file: TextIO | None = None) -> None:
    print(printable(text), file=file or sys.stderr, flush=True)


def print_rows(rows: Iterable[tuple[str, str]], file: TextIO, indent: str = "", wrap: bool = True) -> None:
    """Print each name beside its text; on a terminal, wrapped under itself."""
    for line in labelled(rows, width_of(file) if wrap else UNLIMITED_WIDTH, indent):
        say(line, file)


def print_result(result: "Result", as_json: bool, file: TextIO | None = None) -> None:
    """JSON goes to stdout, and text to `file`, which is stdout unless given."""
    if as_json:
        print_json(result.to_dict())
        return
    text = result.to_text(width_of(file or sys.stdout))
    if text:
        say(text, file or sys.stdout)


def _print_or_save(result: "Result", as_json: bool, file: TextIO | None) -> None:
    """A measurement that cannot be printed is saved as JSON. A reader that has left is no failure."""
    try:
        print_result(result, as_json, file)
    except BrokenPipeError:
        raise
    except Exception as error:
        from pathlib import Path

        from gputop_llm.store.exports import save_elsewhere

        discard_stdout()
        saved = save_elsewhere(Path("gputop-llm.json"), json_text(result.to_dict()) + "\n")
        where = f"It is saved as {saved}." if saved else "It could not be saved either."
        raise LateProblem(f"Cannot print the result: {error}. {where}") from error


def print_outcome(call: Callable[[], Returned], as_json: bool, file: TextIO | None = None) -> Returned:
    """Call the library and print its result, even the partial one of a failed or interrupted call."""
    try:
        result = call()
    except (Problem, Interrupted) as ending:
        if ending.result:
            _print_or_save(ending.result, as_json, file)
        raise
    _print_or_save(result, as_json, file)
    return result


class StatusLine:
    """Progress on stderr: one line that changes on a terminal, and a line per stage in a log."""

    def __init__(self) -> None:
        self._shown: tuple[str, str] | None = None

    def show(self, stage: str, amount: str = "") -> None:
        line = one_line(f"{stage}, {amount}" if amount else stage)
        if sys.stderr.isatty() and self._shown != (stage, amount):
            print(f"\r{line[: width_of(sys.stderr) - 1]}\x1b[K", end="", file=sys.stderr, flush=True)
        elif not self._shown or self._shown[0] != stage:
            say(line if amount.endswith("left") else stage)
        self._shown = stage, amount

    def close(self) -> None:
        if self._shown and sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
        self._shown = None
