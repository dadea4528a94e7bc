"""`gputop-llm run`: one answer on stdout, and its figures on stderr."""

import argparse
import contextlib
import math
import queue
import sys
import time

from gputop_llm.cli import options
from gputop_llm.cli.journal import Journal
from gputop_llm.cli.output import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_USAGE, StatusLine, print_json, say
from gputop_llm.cli.prompt import read_prompt
from gputop_llm.cli.run_json import run_json
from gputop_llm.cli.run_text import print_figures
from gputop_llm.cli.server_options import add_server
from gputop_llm.cli.session import Session
from gputop_llm.core import events as ev
from gputop_llm.core.errors import BadInput
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.text import printable

# Short enough that a one-second run still has a power figure.
_INTERVAL_S = 0.25
_CANCEL_GRACE_S = 3
_EPILOG = """\
examples:
  gputop-llm run HuggingFaceTB/SmolLM2-360M-Instruct -p "Why is the sky blue?"
  gputop-llm run HuggingFaceTB/SmolLM2-360M-Instruct:Q4_0 -p Hello --explain --probe
  gputop-llm run ./model.gguf --prompt-file essay.txt --max-tokens 128 --json
"""


def arguments() -> options.Parser:
    parser = options.Parser("gputop-llm run", "Generate once: text on stdout, figures on stderr.", _EPILOG)
    parser.add_argument("model", type=options.model_name, metavar="MODEL", help=options.MODEL_HELP)
    options.add_prompt(parser)
    options.add_json(parser)
    parser.add_argument("--explain", action="store_true", help="show the arithmetic behind each verdict")
    parser.add_argument("--probe", action="store_true", help="test the decode verdict by experiment")
    options.add_recording(parser)
    add_server(parser)
    options.add_loading(parser)
    options.add_generation(parser)
    return parser


class _Printer:
    """Prints events on the main thread, so that a slow reader never holds up the measuring ones."""

    def __init__(self, show_text: bool) -> None:
        self.events: queue.SimpleQueue[ev.Event] = queue.SimpleQueue()
        self._show_text = show_text
        self._status = StatusLine()
        self._mid_line = self._reasoning = False
        self._notices: list[str] = []

    def follow(self, *endings: type, patience: float = math.inf) -> None:
        """Until one of the endings or a failure, for at most `patience` seconds."""
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                event = self.events.get(timeout=1)
                self._show(event)
                if isinstance(event, (*endings, ev.Failed)):
                    return

    def finish(self) -> None:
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

    def _show(self, event: ev.Event) -> None:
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
            case ev.Loaded() | ev.RunStarted():
                self.finish()


def _generate(args: argparse.Namespace, prompt: str, journal: Journal) -> tuple[Snapshot, bool]:
    """The final state, and whether the user interrupted."""
    printer, interrupted = _Printer(show_text=not args.json), False
    load, settings = options.load_request(args), options.settings(args)
    with Session(load, settings, _INTERVAL_S, printer.events.put, journal) as session:
        try:
            session.load(args.model)
            session.ask(prompt)
            printer.follow(ev.RunEnded)
            printer.finish()
            if args.probe and session.snapshot().failure is None:
                session.probe()
                printer.follow(ev.ProbeEnded)
        except KeyboardInterrupt:
            interrupted = True
            session.stop()
            if session.snapshot().status in ("generating", "probing"):
                printer.follow(ev.RunEnded, ev.ProbeEnded, patience=_CANCEL_GRACE_S)
        snapshot = session.end(interrupted)
    printer.finish()
    return snapshot, interrupted


def main(args: argparse.Namespace) -> int:
    prompt = read_prompt(args)
    if prompt is None:
        raise BadInput("There is no prompt. Give -p TEXT, -p - for stdin, or --prompt-file FILE.")
    with Journal("run", args) as journal:
        snapshot, interrupted = _generate(args, prompt, journal)
        run = snapshot.latest_run
        if args.json:
            print_json(run_json(snapshot, run, interrupted, args.explain))
        elif run:
            print_figures(run, args.explain, snapshot.probe)
    if snapshot.failure:
        say(f"gputop-llm: {snapshot.failure.message}")
        return EXIT_USAGE if snapshot.failure.bad_input else EXIT_FAILED
    return EXIT_INTERRUPTED if interrupted else 0
