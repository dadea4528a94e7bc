"""`gputop-llm run`: one answer on stdout, and its figures on stderr."""

import argparse
import sys

from gputop_llm.calls.run import run
from gputop_llm.cli.flags import add_flags, keywords
from gputop_llm.cli.output import StatusLine, print_outcome, say
from gputop_llm.cli.parser import Parser, add_json
from gputop_llm.core import events as ev
from gputop_llm.core.text import printable
from gputop_llm.requests.run import RunRequest
from gputop_llm.results.run import RunResult

_EPILOG = """\
examples:
  gputop-llm run HuggingFaceTB/SmolLM2-360M-Instruct -p "Why is the sky blue?"
  gputop-llm run HuggingFaceTB/SmolLM2-360M-Instruct:Q4_0 -p Hello --explain --probe --breakdown
  gputop-llm run ./model.gguf --prompt-file essay.txt --max-tokens 128 --json
"""


class _Printer:
    """Prints the answer on stdout as it comes, and progress, reasoning and notes on stderr."""

    def __init__(self, show_text: bool) -> None:
        self._show_text = show_text
        self._status = StatusLine()
        self._mid_line = self._reasoning = False
        self._notices: list[str] = []

    def show(self, event: ev.Event) -> None:
        match event:
            case ev.Token(reasoning=True) if self._show_text:
                opening, self._reasoning = "" if self._reasoning else "reasoning: ", True
                print(opening + printable(event.text), end="", file=sys.stderr, flush=True)
            case ev.Token() | ev.RunEnded() if self._show_text and event.text:
                self._end_reasoning()
                print(printable(event.text), end="", flush=True)
                self._mid_line = not event.text.endswith("\n")
            case ev.Progress():
                self._status.show(event.stage, event.amount)
            case ev.Notice():
                self._notices.append(event.text)
        if isinstance(event, ev.Loaded | ev.RunStarted | ev.RunEnded):
            self.finish()

    def finish(self) -> None:
        """End whatever line is open, and print the notes that waited for that."""
        self._status.close()
        self._end_reasoning()
        if self._mid_line:
            print(flush=True)
            self._mid_line = False
        while self._notices:
            say(f"note: {self._notices.pop(0)}")

    def _end_reasoning(self) -> None:
        if self._reasoning:
            say("\n")
            self._reasoning = False


def arguments() -> Parser:
    parser = Parser("gputop-llm run", "Generate once: text on stdout, figures on stderr.", _EPILOG)
    add_flags(parser, RunRequest)
    add_json(parser)
    return parser


def main(args: argparse.Namespace) -> int:
    printer = _Printer(show_text=not args.json)

    def run_and_print() -> RunResult:
        try:
            return run(**keywords(args, RunRequest), on_event=printer.show)
        finally:
            printer.finish()

    print_outcome(run_and_print, args.json, sys.stderr)
    return 0
