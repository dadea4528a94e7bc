"""`gputop-llm compare`: two saved results side by side, and a regression gate."""

import argparse

from gputop_llm.calls.compare import compare, read_ratio
from gputop_llm.cli.output import EXIT_FAILED, print_outcome
from gputop_llm.cli.parser import Parser, add_json, argument_type
from gputop_llm.requests.exports import EXPORT

_EPILOG = """\
Each file is the JSON or the recording of a bench, a run or a race.
Only a bench has repeats to judge noise by.

example:
  gputop-llm bench model.gguf --like old.json --export new.json
  gputop-llm compare old.json new.json --fail-below 0.95
"""


def arguments() -> Parser:
    parser = Parser("gputop-llm compare", "Set two saved results side by side.", _EPILOG)
    parser.add_argument("old", metavar="OLD")
    parser.add_argument("new", metavar="NEW")
    parser.add_argument(
        "--fail-below",
        type=argument_type(read_ratio),
        metavar="RATIO",
        help="exit with 1 if NEW / OLD is below this, even inconclusively, or if a cell fails now",
    )
    parser.add_argument("--export", action="append", default=[], metavar="FILE", help=EXPORT.help)
    add_json(parser)
    return parser


def main(args: argparse.Namespace) -> int:
    result = print_outcome(
        lambda: compare(args.old, args.new, fail_below=args.fail_below, export=args.export), args.json
    )
    return EXIT_FAILED if result.passed is False else 0
