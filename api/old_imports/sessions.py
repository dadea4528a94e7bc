"""Old classes that drove workers and recordings, over today's runtime."""

import argparse
import math
import queue
from collections.abc import Callable
from types import TracebackType
from typing import Any

from gputop_llm.cli.dashboard_controller import DashboardController
from gputop_llm.cli.display import prepare_display
from gputop_llm.cli.flags import keywords
from gputop_llm.cli.output import EXIT_INTERRUPTED, EXITS, say, wants_screen
from gputop_llm.core.commands import Command
from gputop_llm.core.display import Display
from gputop_llm.core.errors import LateProblem
from gputop_llm.core.events import Event
from gputop_llm.core.recording import CommandName
from gputop_llm.engines.process.client import WorkerClient
from gputop_llm.requests.run import DashboardRequest
from gputop_llm.runtime.base import Fold, Listener, Runtime, Shown
from gputop_llm.runtime.blocking_worker import BlockingWorker
from gputop_llm.store.recorder import Recorder

Events = queue.SimpleQueue[Event]


class Journal(Recorder):
    def __init__(self, command: CommandName, args: argparse.Namespace, saves: bool = False) -> None:
        super().__init__(command, args.record, not args.no_text, getattr(args, "explain", False), saves)

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        super().__exit__(kind, error, trace)
        if self.failure and error:
            say(f"gputop-llm: {self.failure}")
        elif self.failure:
            raise LateProblem(self.failure)


class Errand(BlockingWorker):
    def do(self, command: Command, ending: type) -> Event | None:
        return self.request(command, ending)

    def until(self, kind: type, patience: float = math.inf) -> Event | None:
        return self.wait_for(kind, patience)


class Job(Runtime[Shown]):
    def __init__(
        self,
        fold: Fold[Shown],
        after: WorkerClient | None,
        listener: Listener | None,
        journal: Recorder | None,
    ) -> None:
        super().__init__(fold, (journal.add_from_job if journal else None, listener), after=after)
        self.open()


class JobCommand:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._events = args, Events()
        self.on_screen = wants_screen(args)
        self.listener = None if self.on_screen else self._events.put

    def see_through(
        self,
        job: Runtime[Any],
        start: Callable[[], None],
        show: Callable[[Display], str],
        follow: Callable[[Events], None],
    ) -> int:
        with job:
            try:
                start()
                if self.on_screen:
                    return EXITS[show(prepare_display(self._args))]
                follow(self._events)
            except KeyboardInterrupt:
                return EXIT_INTERRUPTED
        return 0


class DashboardSession(DashboardController):
    def __init__(self, args: argparse.Namespace, journal: Recorder) -> None:
        given = keywords(
            argparse.Namespace(**vars(args) | {"prompt": None, "prompt_file": None}), DashboardRequest
        )
        request = DashboardRequest(**given, dcgm=args.dcgm, prometheus=args.prometheus)
        super().__init__(request, journal, args.low_bandwidth)
