"""`gputop-llm bench`: a sweep over lengths, depth and batch size, with repeats."""

import argparse
import contextlib
import sys
import time
from functools import partial

from gputop_llm.cli import options
from gputop_llm.cli.bench_export import SUFFIXES, bench_file, bench_json, bench_text
from gputop_llm.cli.bench_plan import add_sweep_options, plan_bench
from gputop_llm.cli.bench_session import BenchSession
from gputop_llm.cli.display import add_display
from gputop_llm.cli.export import export_paths, write_new
from gputop_llm.cli.job_command import Events, JobCommand
from gputop_llm.cli.journal import Journal
from gputop_llm.cli.output import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_USAGE, StatusLine, print_json, say
from gputop_llm.cli.server_options import add_server
from gputop_llm.core import events as ev
from gputop_llm.core.display import Display
from gputop_llm.core.folds.bench import NOT_RUN, BenchSnapshot
from gputop_llm.reports.words.bench import doing, time_left

_EPILOG = """\
With no list, the sweep is sized to take about a minute. With lists, every combination is measured.

examples:
  gputop-llm bench HuggingFaceTB/SmolLM2-360M-Instruct --export before.json
  gputop-llm bench model.gguf --prompt-tokens 128,512 --gen-tokens 64 --batch 1,4 --export out.csv
  gputop-llm bench model.gguf --batch 1,2,4,8,16 --max-ttft 500ms --min-tok-s 20
  gputop-llm bench localhost:8000 --rate 1,2,4 --max-ttft 500ms
"""


def arguments() -> options.Parser:
    parser = options.Parser("gputop-llm bench", "Measure speed over lengths, depth and batch size.", _EPILOG)
    add_sweep_options(parser)
    options.add_results(parser, SUFFIXES)
    options.add_recording(parser)
    add_server(parser)
    options.add_loading(parser)
    add_display(parser)
    return parser


def _show(session: BenchSession, display: Display) -> str:
    from gputop_llm.tui.terminal import show_bench

    return show_bench(session, display)


def _follow(session: BenchSession, events: Events) -> None:
    with contextlib.closing(StatusLine()) as status:
        while not isinstance(event := events.get(), ev.BenchEnded):
            bench = session.snapshot()
            if isinstance(event, ev.Progress) and bench.current is None:
                # The snapshot may be past this stage already, and a download's stage states its size.
                status.show(event.stage, event.amount)
            elif bench.running and bench.current is not None:
                status.show(doing(bench), time_left(bench))


def print_bench(bench: BenchSnapshot, as_json: bool) -> None:
    if as_json:
        print_json(bench_json(bench))
    elif bench.rows:
        say(bench_text(bench), sys.stdout)
    if bench.failure:
        say(f"gputop-llm: {bench.failure.message}")


def _status(bench: BenchSnapshot) -> int:
    if bench.failure:
        return EXIT_USAGE if bench.failure.bad_input else EXIT_FAILED
    return EXIT_FAILED if any(row.error not in (None, NOT_RUN) for row in bench.rows) else 0


def main(args: argparse.Namespace) -> int:
    plan, paths = plan_bench(args, options.load_request(args)), export_paths(args.export, SUFFIXES)
    command = JobCommand(args)
    with Journal("bench", args, saves=command.on_screen) as journal:
        session = BenchSession(plan, listener=command.listener, journal=journal)
        status = command.see_through(
            session, session.start, partial(_show, session), partial(_follow, session)
        )
        bench = session.snapshot()
        journal.add(ev.Ended(time.monotonic(), bench.stopped))
        try:
            # First, since the terminal may be gone.
            for path in paths if bench.rows else ():
                write_new(path, bench_file(bench, path.suffix.lower()))
        finally:
            print_bench(bench, args.json)
    return status or (EXIT_INTERRUPTED if bench.stopped else _status(bench))
