"""`gputop-llm gpus`: one report."""

import argparse
import gc
import importlib
import sys

from gputop_llm.cli.output import EXIT_FAILED, print_result, say
from gputop_llm.cli.parser import Parser, add_json, argument_type
from gputop_llm.requests.access import AUTH_FILE_HELP, METRICS_KEY_VARIABLE
from gputop_llm.requests.gpus import gpu_count, gpu_numbers, memory_size

_EPILOG = """\
"busy" is the time with any kernel running. "SM" is true SM activity; before Hopper it
needs DCGM or CUPTI (see `gputop-llm doctor`). "mem" is the memory controller's load.

examples:
  gputop-llm gpus --json
  gpus=$(gputop-llm gpus --pick 2 --min-free 20GiB) && CUDA_VISIBLE_DEVICES=$gpus ./train
  gputop-llm gpus --dcgm node1 --dcgm node2
"""


def add_fleet(parser: Parser, ca_file: bool = False) -> None:
    add = parser.add_argument_group(f"many machines (a key is read from {METRICS_KEY_VARIABLE})").add_argument
    add("--dcgm", action="append", default=[], metavar="URL", help="a dcgm-exporter; repeatable")
    add("--prometheus", action="append", default=[], metavar="URL", help="a Prometheus that scrapes them")
    if ca_file:
        add("--ca-file", metavar="PEM", help="trust this certificate authority, for https")
        add("--auth-file", metavar="FILE", help=AUTH_FILE_HELP)


def arguments() -> Parser:
    parser = Parser("gputop-llm gpus", "Print one report of every GPU and the host.", _EPILOG)
    add_json(parser)
    add = parser.add_argument
    add("--full", action="store_true", help="print every reading, as a pipe gets it, not a table")
    add("--only", type=argument_type(gpu_numbers), metavar="N,N", help="only the GPUs with these numbers")
    add("--pick", type=argument_type(gpu_count), metavar="N", help="print the UUIDs of the N freest GPUs")
    add("--min-free", type=argument_type(memory_size), metavar="SIZE", help="with --pick: such as 20GiB")
    add_fleet(parser, ca_file=True)
    return parser


def _import_msgspec_alone() -> None:
    """It takes the optional typing_extensions if it can, and with it `inspect`: a twelfth of a report."""
    if "typing_extensions" not in sys.modules:
        sys.modules["typing_extensions"] = None  # type: ignore[assignment]
        try:
            importlib.import_module("msgspec")
        finally:
            del sys.modules["typing_extensions"]


def main(args: argparse.Namespace) -> int:
    if not args.dcgm and not args.prometheus:
        gc.disable()  # Nothing here makes garbage, and the process ends at once.
        from gputop_llm.sensors.head_start import start_counters

        start_counters()  # A rate needs two samples some way apart, so the other imports come between them.
        _import_msgspec_alone()
    from gputop_llm.calls.gpus import gpus

    given = vars(args)
    names = ("dcgm", "prometheus", "ca_file", "auth_file", "only", "pick", "min_free")
    keywords = {name: given[name] for name in names if name in given}
    result = gpus(**keywords, full=given.get("full") or not sys.stdout.isatty())
    print_result(result, args.json)
    if result.error:
        say(f"gputop-llm: {result.error}")
    gc.freeze()
    return EXIT_FAILED if result.error else 0
