"""`gputop-llm gpus`: one report."""

import argparse
import gc

from gputop_llm.cli.output import EXIT_FAILED, print_result, say
from gputop_llm.cli.parser import Parser, add_json
from gputop_llm.requests.access import METRICS_KEY_VARIABLE

_EPILOG = """\
"busy" is the time with any kernel running. "SM" is true SM activity, which Hopper and newer report.

examples:
  gputop-llm gpus --json
  gputop-llm gpus --dcgm node1 --dcgm node2
"""


def add_fleet(parser: Parser, ca_file: bool = False) -> None:
    add = parser.add_argument_group(f"many machines (a key is read from {METRICS_KEY_VARIABLE})").add_argument
    add("--dcgm", action="append", default=[], metavar="URL", help="a dcgm-exporter; repeatable")
    add("--prometheus", action="append", default=[], metavar="URL", help="a Prometheus that scrapes them")
    if ca_file:
        add("--ca-file", metavar="PEM", help="trust this certificate authority, for https")


def arguments() -> Parser:
    parser = Parser("gputop-llm gpus", "Print one report of every GPU and the host.", _EPILOG)
    add_json(parser)
    add_fleet(parser, ca_file=True)
    return parser


def main(args: argparse.Namespace) -> int:
    if not args.dcgm and not args.prometheus:
        from gputop_llm.sensors.nvidia.gpm import prime

        gc.disable()  # Nothing here makes garbage, and the process ends at once.
        prime()  # Activity needs two samples some way apart, so the other imports come between them.
    from gputop_llm.calls.gpus import gpus

    result = gpus(dcgm=args.dcgm, prometheus=args.prometheus, ca_file=args.ca_file)
    print_result(result, args.json)
    if result.error:
        say(f"gputop-llm: {result.error}")
    gc.freeze()
    return EXIT_FAILED if result.error else 0
