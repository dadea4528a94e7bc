"""Old functions that printed a result, over today's reports."""

import argparse
import sys
from typing import TYPE_CHECKING

from gputop_llm.calls.bench import bench_result
from gputop_llm.calls.gpus import read_fleet
from gputop_llm.calls.race import race_result
from gputop_llm.calls.server_traffic import server_traffic
from gputop_llm.cli.output import EXIT_FAILED, print_result, say, width_of
from gputop_llm.core.events import ProbeStep, Sample
from gputop_llm.core.folds.bench import BenchSnapshot
from gputop_llm.core.folds.race import RaceSnapshot
from gputop_llm.core.folds.run import Run
from gputop_llm.old_imports.arguments import load_request
from gputop_llm.reports.gpus import sample_text
from gputop_llm.reports.run_text import run_text

if TYPE_CHECKING:
    from gputop_llm.sensors.fleets.polling import Sources


def print_bench(bench: BenchSnapshot, as_json: bool) -> None:
    print_result(bench_result(bench), as_json)
    if bench.failure:
        say(f"gputop-llm: {bench.failure.message}")


def print_race(race: RaceSnapshot, as_json: bool) -> None:
    print_result(race_result(race), as_json)


def print_sample(sample: Sample) -> None:
    say(sample_text(sample, width_of(sys.stdout)), sys.stdout)


def print_figures(run: Run, explained: bool, probe: tuple[ProbeStep, ...]) -> None:
    say(run_text(run, explained, probe, width_of(sys.stderr)))


def report_fleet(sources: "Sources", as_json: bool) -> int:
    result = read_fleet(sources)
    print_result(result, as_json)
    if result.error:
        say(f"gputop-llm: {result.error}")
    return EXIT_FAILED if result.error else 0


def report_server(args: argparse.Namespace) -> int:
    print_result(server_traffic(load_request(args), None), args.json)
    return 0
