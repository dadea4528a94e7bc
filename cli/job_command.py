"""Seeing a race or a bench through as a command: on a screen if there is one, and else in plain text."""

import argparse
import queue
from collections.abc import Callable
from typing import Any

from gputop_llm.cli.display import prepare_display
from gputop_llm.cli.job import Job
from gputop_llm.cli.output import EXIT_INTERRUPTED, EXITS, has_terminal
from gputop_llm.core.display import Display
from gputop_llm.core.events import Event

Events = queue.SimpleQueue[Event]


class JobCommand:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._events = args, Events()
        self.on_screen = has_terminal() and not args.json and not args.plain
        self.listener = None if self.on_screen else self._events.put

    def see_through(
        self,
        job: Job[Any],
        start: Callable[[], None],
        show: Callable[[Display], str],
        follow: Callable[[Events], None],
    ) -> int:
        """Returns once the job's last worker has ended; with 0, unless it was interrupted or crashed."""
        try:
            start()
            if self.on_screen:
                return EXITS[show(prepare_display(self._args))]
            follow(self._events)
            return 0
        except KeyboardInterrupt:
            return EXIT_INTERRUPTED
        finally:
            job.close()
            job.wait()
