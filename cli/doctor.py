"""`gputop-llm doctor`: what is installed, what is missing, and the command that fixes it."""

import argparse
import sys
import time

import msgspec

from gputop_llm.cli.output import EXIT_FAILED, StatusLine, print_json, print_rows, say
from gputop_llm.cli.parser import Parser, add_json
from gputop_llm.core.engines import ENGINES
from gputop_llm.core.errors import BadInput
from gputop_llm.core.events import Progress
from gputop_llm.core.units import clock
from gputop_llm.engines.setup.checks import check_engines, check_machine

_EPILOG = """\
The exit code is 0 if at least one engine can run, and 1 if none can.

examples:
  gputop-llm doctor --json
  gputop-llm doctor --install"""


def arguments() -> Parser:
    parser = Parser("gputop-llm doctor", "Check the driver, the engines and the caches.", _EPILOG)
    add_json(parser)
    parser.add_argument(
        "--install", action="store_true", help="first install the best engine for this machine, with pip"
    )
    parser.add_argument("--engine", choices=list(ENGINES), help="the engine for --install")
    return parser


def install_engine(engine: str | None, cuda: bool = True, retry: bool = False) -> str:
    """Installs it behind one line of progress on stderr."""
    from gputop_llm.engines.setup import provision

    status, started = StatusLine(), time.monotonic()

    def report(
        stage: str, done: float | None = None, total: float | None = None, in_bytes: bool = False
    ) -> None:
        amount = Progress(0, stage, done, total, in_bytes).amount
        status.show(stage, ", ".join(filter(None, [amount, clock(time.monotonic() - started)])))

    def notify(text: str) -> None:
        status.close()
        say(text)

    try:
        return provision.install_engine(engine, report, notify, cuda, retry)
    finally:
        status.close()


def main(args: argparse.Namespace) -> int:
    if getattr(args, "install", False):
        install_engine(args.engine, retry=True)
    elif getattr(args, "engine", None):
        raise BadInput("--engine names what to install. Add --install.")
    engines = check_engines()
    checks, usable = [*check_machine(), *engines], any(check.ok for check in engines)
    if args.json:
        print_json({"ok": usable, "checks": msgspec.to_builtins(checks)})
    else:
        for check in checks:
            print_rows([(check.name, f"{'ok' if check.ok else 'NO'}  {check.detail}")], sys.stdout)
            if check.fix:  # A command must paste as one line.
                print_rows([("", f"fix: {check.fix}")], sys.stdout, wrap="`" not in check.fix)
    return 0 if usable else EXIT_FAILED
