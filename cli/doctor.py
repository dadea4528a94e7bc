"""`gputop-llm doctor`: what is installed, what is missing, and the command that fixes it."""

import argparse
import sys

import msgspec

from gputop_llm.cli import options
from gputop_llm.cli.output import EXIT_FAILED, print_json, print_rows
from gputop_llm.engines.checks import check_engines, check_machine

_EPILOG = "The exit code is 0 if at least one engine can run, and 1 if none can."


_EXAMPLES = "\n\nexamples:\n  gputop-llm doctor --json"


def arguments() -> options.Parser:
    parser = options.Parser(
        "gputop-llm doctor", "Check the driver, the engines and the caches.", _EPILOG + _EXAMPLES
    )
    options.add_json(parser)
    return parser


def main(args: argparse.Namespace) -> int:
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
