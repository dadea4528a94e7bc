"""`gputop-llm doctor`: what is installed, what is missing, and the command that fixes it."""

import argparse
import sys
import time

import msgspec

from gputop_llm.cli.output import EXIT_FAILED, StatusLine, print_json, say, width_of
from gputop_llm.cli.parser import Parser, add_json
from gputop_llm.core.engines import ENGINES
from gputop_llm.core.errors import BadInput
from gputop_llm.core.events import Progress
from gputop_llm.core.units import clock
from gputop_llm.engines.plugin import Check
from gputop_llm.engines.setup.checks import check_engines, check_machine
from gputop_llm.reports.formats import UNLIMITED_WIDTH, labelled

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


def _print_checks(checks: list[Check]) -> None:
    width, longest_name = width_of(sys.stdout), max(len(check.name) for check in checks)
    for check in checks:
        finding = f"{'ok' if check.ok else 'NO'}  {check.detail}"
        lines = labelled([(check.name, finding)], width, longest_name=longest_name)
        if check.fix:
            fix_width = UNLIMITED_WIDTH if "`" in check.fix else width  # A command must paste as one line.
            lines += labelled([("", f"fix: {check.fix}")], fix_width, longest_name=longest_name)
        for line in lines:
            say(line, sys.stdout)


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
        _print_checks(checks)
    return 0 if usable else EXIT_FAILED
