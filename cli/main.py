"""The entry point: picks a command, and turns its outcome into an exit code."""

import importlib
import os
import signal
import sys
import warnings
from typing import Any

from gputop_llm.cli.output import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_USAGE, print_json, say
from gputop_llm.cli.parser import apply_settings
from gputop_llm.cli.streams import discard_stdout, prepare_streams
from gputop_llm.core.errors import BadInput, InputNote, LateProblem, Problem
from gputop_llm.sensors.driver_wait import hanging_drivers
from gputop_llm.sensors.no_gpu import switch_gpus_off

COMMANDS = (
    "run", "race", "bench", "compare", "fit", "replay", "gpus", "quantize", "cache", "doctor", "completion",
    "demo", "tune",
)  # fmt: skip


def _refuse_mistyped(word: str, must_be_command: bool) -> None:
    from difflib import get_close_matches

    close = get_close_matches(word.lower(), (*COMMANDS, "help"), n=1)
    if close or must_be_command:
        hint = f"Did you mean `gputop-llm {close[0]}`?" if close else f"Use one of: {', '.join(COMMANDS)}."
        raise BadInput(f"'{word}' is no command{'' if must_be_command else ' and no model'}. {hint}")


def _command_and_words(argv: list[str]) -> tuple[str, list[str]]:
    first = argv[0] if argv else ""
    if first in COMMANDS:
        return first, argv[1:]
    if not first.isalpha() or first == "localhost" or os.path.exists(first):  # noqa: PTH110
        return "dashboard", argv
    if first != "help":
        _refuse_mistyped(first, must_be_command=False)
        return "dashboard", argv
    topic = argv[1] if argv[1:] and argv[1] not in ("help", "-h", "--help") else "dashboard"
    if topic not in (*COMMANDS, "dashboard"):
        _refuse_mistyped(topic, must_be_command=True)
    return topic, ["--help"]


def _print_notes() -> None:
    """From here on, each InputNote is one line on stderr."""
    said: set[str] = set()
    show_other = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
        if not issubclass(category, InputNote):
            show_other(message, category, *place, **more)
        elif str(message) not in said:
            said.add(str(message))
            say(f"note: {message}")

    warnings.simplefilter("always", InputNote)
    warnings.showwarning = show


def _dispatch(argv: list[str]) -> int:
    try:
        name, rest = _command_and_words(argv)
        # Imported on demand, so that each command pays only for its own libraries.
        command = importlib.import_module(f"gputop_llm.cli.{name}")
        parser = command.arguments()
        if not {"-h", "--help", "-V", "--version"} & set(rest):
            apply_settings(parser)
        args = parser.parse_words(rest)
        if args.no_gpu:
            switch_gpus_off()
        status: int = command.main(args)
    except Problem as problem:
        say(f"gputop-llm: {problem}")
        if "--json" in argv and problem.result is None and not isinstance(problem, LateProblem):
            print_json({"error": str(problem)})
        status = EXIT_USAGE if isinstance(problem, BadInput) else EXIT_FAILED
    sys.stdout.flush()
    for vendor in hanging_drivers():
        say(f"note: the {vendor} driver has not answered, so its GPUs were left out. See dmesg.")
    return status


def main(argv: list[str] | None = None) -> int:
    prepare_streams()
    # As for Ctrl+C, what is finished is still printed and saved. Under nohup, SIGHUP stays ignored.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            _print_notes()
            return _dispatch(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt as interruption:
        if str(interruption):
            say(f"gputop-llm: {interruption}")
        return EXIT_INTERRUPTED
    except OSError as error:
        discard_stdout()
        if isinstance(error, BrokenPipeError):
            return 0  # The reader, such as `head`, has had enough.
        say(f"gputop-llm: {error}")
        return EXIT_FAILED
