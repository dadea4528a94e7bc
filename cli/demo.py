"""`gputop-llm demo`: a race that chooses its own lanes, and explains itself to a room."""

import argparse
import sys
from functools import partial

from gputop_llm.calls.demo_show import perform_demo
from gputop_llm.cli.display import add_display, prepare_display, raise_unless_quit
from gputop_llm.cli.flags import add_flags, keywords
from gputop_llm.cli.output import EXIT_FAILED, has_terminal, print_outcome, say, wants_screen
from gputop_llm.cli.parser import Parser, add_plain
from gputop_llm.cli.race import Commentary
from gputop_llm.core import events as ev
from gputop_llm.reports.words.demo import Programme
from gputop_llm.requests.base import flags_of
from gputop_llm.requests.common import ServerAccess
from gputop_llm.requests.demo import DemoRequest
from gputop_llm.runtime.race import RaceSession

_EPILOG = """\
On the screen, 1, 2 and 3 show the captions. Sampling is greedy, and --max-tokens is 128.

examples:
  gputop-llm demo --prepare     beforehand, with a network
  gputop-llm demo               on stage
  gputop-llm demo HuggingFaceTB/SmolLM2-135M-Instruct --plain
"""


def arguments() -> Parser:
    parser = Parser("gputop-llm demo", "Show what quantization gains and costs, on this machine.", _EPILOG)
    add_flags(parser, DemoRequest, only=flags_of(DemoRequest).keys() - flags_of(ServerAccess).keys())
    add_plain(parser)
    add_display(parser)
    return parser


def _show(args: argparse.Namespace, session: RaceSession, prompt: str, programme: Programme) -> None:
    display = prepare_display(args)
    from gputop_llm.tui.screens.demo import DemoScreen
    from gputop_llm.tui.terminal import show_screen

    raise_unless_quit(show_screen(lambda: DemoScreen(session, programme), display))


def _may_install(engine: str) -> bool:
    print(f"Install {engine} with pip now? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def main(args: argparse.Namespace) -> int:
    commentary = Commentary()

    def tell(event: ev.Event) -> None:
        if isinstance(event, ev.Notice):
            say(event.text)
        commentary.show(event)

    request = DemoRequest(**keywords(args, DemoRequest), on_event=tell)
    screen = partial(_show, args) if wants_screen(args) else None
    perform = partial(perform_demo, request, screen, _may_install if has_terminal() else None)
    result = print_outcome(perform, args.json)
    return EXIT_FAILED if any(lane.error for lane in result.lanes) else 0
