"""`gputop-llm bench`: a sweep over lengths, depth and batch size, with repeats."""

import argparse
import contextlib
from functools import partial

from gputop_llm.calls.bench import perform_bench
from gputop_llm.cli.display import add_display, prepare_display, raise_unless_quit
from gputop_llm.cli.flags import add_flags, keywords
from gputop_llm.cli.output import EXIT_FAILED, StatusLine, print_outcome, wants_screen
from gputop_llm.cli.parser import Parser, add_plain
from gputop_llm.core.events import Event, Progress
from gputop_llm.core.folds.bench import NOT_RUN, BenchSnapshot
from gputop_llm.reports.words.bench import doing, time_left
from gputop_llm.requests.bench import BenchRequest
from gputop_llm.results.bench import BenchResult
from gputop_llm.runtime.bench import BenchSession

_EPILOG = """\
With no list, the sweep is sized to take about a minute. With lists, every combination is measured.

examples:
  gputop-llm bench HuggingFaceTB/SmolLM2-360M-Instruct --export before.json
  gputop-llm bench model.gguf --prompt-tokens 128,512 --gen-tokens 64 --batch 1,4 --export out.csv
  gputop-llm bench model.gguf --batch 1,2,4,8,16 --max-ttft 500ms --min-tok-s 20
  gputop-llm bench model.gguf --threads 4,8 --flash-attn on,off --depth 2048
  gputop-llm bench localhost:8000 --rate 1,2,4 --max-ttft 500ms
"""


def _show(args: argparse.Namespace, session: BenchSession) -> None:
    display = prepare_display(args)
    from gputop_llm.tui.terminal import show_bench

    raise_unless_quit(show_bench(session, display))


def _show_progress(status: StatusLine, event: Event, bench: BenchSnapshot) -> None:
    if isinstance(event, Progress) and bench.current is None:
        # The snapshot may be past this stage already, and a download's stage states its size.
        status.show(event.stage, event.amount)
    elif bench.running and bench.current is not None:
        status.show(doing(bench), time_left(bench))


def _measure(args: argparse.Namespace) -> BenchResult:
    request = BenchRequest(**keywords(args, BenchRequest))
    if wants_screen(args):
        return perform_bench(request, screen=partial(_show, args))
    with contextlib.closing(StatusLine()) as status:
        return perform_bench(request, on_progress=partial(_show_progress, status))


def arguments() -> Parser:
    parser = Parser("gputop-llm bench", "Measure speed over lengths, depth and batch size.", _EPILOG)
    add_flags(parser, BenchRequest)
    add_plain(parser)
    add_display(parser)
    return parser


def main(args: argparse.Namespace) -> int:
    result = print_outcome(partial(_measure, args), args.json)
    if args.check and not result.passed:
        return EXIT_FAILED
    return EXIT_FAILED if any(row.error not in (None, NOT_RUN) for row in result.rows) else 0
