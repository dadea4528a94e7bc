"""The entry point: picks a command, and turns its outcome into an exit code."""

import importlib
import io
import os
import signal
import sys

from gputop_llm.cli.output import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_USAGE, print_json, say
from gputop_llm.cli.parser import apply_settings
from gputop_llm.core.errors import BadInput, LateProblem, Problem
from gputop_llm.sensors.no_gpu import switch_gpus_off

COMMANDS = (
    "run", "race", "bench", "compare", "fit", "replay", "gpus", "quantize", "cache", "doctor", "completion",
)  # fmt: skip


def _dispatch(argv: list[str]) -> int:
    name, rest = (argv[0], argv[1:]) if argv and argv[0] in COMMANDS else ("dashboard", argv)
    try:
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
    return status


def main(argv: list[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    # As for Ctrl+C, what is finished is still printed and saved. Under nohup, SIGHUP stays ignored.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        return _dispatch(sys.argv[1:] if argv is None else argv)
    except KeyboardInterrupt as interruption:
        if str(interruption):
            say(f"gputop-llm: {interruption}")
        return EXIT_INTERRUPTED
    except OSError as error:
        # Python flushes stdout once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 0  # The reader, such as `head`, has had enough.
        say(f"gputop-llm: {error}")
        return EXIT_FAILED
