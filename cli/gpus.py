"""`gputop-llm gpus`: one report."""

import argparse
import gc

from gputop_llm.cli import options
from gputop_llm.cli.output import print_json
from gputop_llm.cli.server_options import add_fleet, fleet_sources

_EPILOG = (
    '"busy" is the time with any kernel running. "SM" is true SM activity, which Hopper and newer report.'
)


_EXAMPLES = "\n\nexamples:\n  gputop-llm gpus --json\n  gputop-llm gpus --dcgm node1 --dcgm node2"


def arguments() -> options.Parser:
    parser = options.Parser(
        "gputop-llm gpus", "Print one report of every GPU and the host.", _EPILOG + _EXAMPLES
    )
    options.add_json(parser)
    add_fleet(parser, ca_file=True)
    return parser


def main(args: argparse.Namespace) -> int:
    if sources := fleet_sources(args):
        from gputop_llm.cli.fleet_report import report_fleet

        return report_fleet(sources, args.json)
    from gputop_llm.sensors.nvidia.gpm import prime

    gc.disable()  # Nothing here makes garbage, and the process ends at once.
    prime()  # Activity needs two samples some way apart, so the other imports come between them.
    from gputop_llm.cli.gpu_report import print_sample, sample_json
    from gputop_llm.sensors.sampler import sample_once

    sample = sample_once()
    if args.json:
        print_json(sample_json(sample))
    else:
        print_sample(sample)
    gc.freeze()
    return 0
