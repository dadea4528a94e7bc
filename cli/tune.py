"""`gputop-llm tune`: the fastest settings for this machine and a job."""

import argparse
import contextlib
from functools import partial

from gputop_llm.calls.tune import perform_tune
from gputop_llm.cli.display import add_display, prepare_display, raise_unless_quit
from gputop_llm.cli.flags import add_flags, keywords
from gputop_llm.cli.output import StatusLine, print_outcome, wants_screen
from gputop_llm.cli.parser import Parser, add_plain
from gputop_llm.core.folds.tune import TuneSnapshot
from gputop_llm.reports.words.tune import doing, time_left
from gputop_llm.requests.tune import TuneRequest
from gputop_llm.results.tune import TuneResult
from gputop_llm.runtime.tune import TuneSession

_EPILOG = """\
The loading flags are the starting point. Esc keeps the best so far.

examples:
  gputop-llm tune HuggingFaceTB/SmolLM2-360M-Instruct
  gputop-llm tune model.gguf --context 16k --depth 8k --budget 5m
  gputop-llm tune model.gguf --for prefill --engine llama-server
  gputop-llm tune model-F16.gguf --max-kl 0.01 --prompt-file typical.txt
"""


def _show(args: argparse.Namespace, session: TuneSession) -> None:
    display = prepare_display(args)
    from gputop_llm.tui.terminal import show_tune

    raise_unless_quit(show_tune(session, display))


def _show_progress(status: StatusLine, tune: TuneSnapshot) -> None:
    if tune.running:
        status.show(doing(tune), time_left(tune))


def _search(args: argparse.Namespace) -> TuneResult:
    request = TuneRequest(**keywords(args, TuneRequest))
    if wants_screen(args):
        return perform_tune(request, screen=partial(_show, args))
    with contextlib.closing(StatusLine()) as status:
        return perform_tune(request, on_progress=partial(_show_progress, status))


def arguments() -> Parser:
    parser = Parser("gputop-llm tune", "Find the fastest settings for this machine and a job.", _EPILOG)
    add_flags(parser, TuneRequest)
    add_plain(parser)
    add_display(parser)
    return parser


def main(args: argparse.Namespace) -> int:
    print_outcome(partial(_search, args), args.json)
    return 0
