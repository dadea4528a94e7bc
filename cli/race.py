"""`gputop-llm race`: speed, memory and damage of several models, side by side."""

import argparse
from functools import partial

from gputop_llm.calls.race import perform_race
from gputop_llm.cli.display import add_display, prepare_display, raise_unless_quit
from gputop_llm.cli.flags import add_flags, keywords
from gputop_llm.cli.output import EXIT_FAILED, print_outcome, say, wants_screen
from gputop_llm.cli.parser import Parser, add_plain
from gputop_llm.core import events as ev
from gputop_llm.requests.race import RaceRequest
from gputop_llm.runtime.race import RaceSession

_EPILOG = """\
In a race, sampling is greedy unless --temperature is given, and --max-tokens is 128.

examples:
  gputop-llm race HuggingFaceTB/SmolLM2-360M-Instruct --quants F16,Q8_0,Q4_0
  gputop-llm race HuggingFaceTB/SmolLM2-360M-Instruct --quants F16,8.0bpw,4.0bpw
  gputop-llm race turboderp/Llama-3.1-8B-Instruct-exl2 --quants 8bpw,4bpw,3bpw
  gputop-llm race model.gguf --kv f16,q8,q4 --text essay.txt --export result.md
"""


class Commentary:
    """Says what each lane is doing, once per stage."""

    def __init__(self) -> None:
        self._labels: tuple[str, ...] = ()
        self._lane = self._said = ""

    def show(self, event: ev.Event) -> None:
        if isinstance(event, ev.RaceStarted):
            self._labels = event.labels
        elif isinstance(event, ev.LaneStarted):
            self._lane = self._labels[event.index]
        elif isinstance(event, ev.Progress | ev.RunStarted):
            line = f"{self._lane}: {event.stage if isinstance(event, ev.Progress) else 'Answering'}"
            if line != self._said:
                say(line)
                self._said = line


def _show(args: argparse.Namespace, session: RaceSession, prompt: str) -> None:
    display = prepare_display(args)
    from gputop_llm.tui.terminal import show_race

    raise_unless_quit(show_race(session, prompt, display))


def arguments() -> Parser:
    parser = Parser(
        "gputop-llm race", "Race two to six models on one prompt: speed, memory and damage.", _EPILOG
    )
    add_flags(parser, RaceRequest)
    add_plain(parser)
    add_display(parser)
    return parser


def main(args: argparse.Namespace) -> int:
    request = RaceRequest(**keywords(args, RaceRequest), on_event=Commentary().show)
    screen = partial(_show, args) if wants_screen(args) else None
    # The result is printed after a screen too, so that it stays in the scrollback.
    result = print_outcome(partial(perform_race, request, screen), args.json)
    return EXIT_FAILED if any(lane.error for lane in result.lanes) else 0
