"""A worker as a task sees it: send a command, and wait for the event that ends it."""

import math
import queue
import threading
import time
from typing import TYPE_CHECKING

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Command

if TYPE_CHECKING:
    from gputop_llm.engines.process.client import WorkerClient

_STOP_POLL_S = 0.1
_SAMPLE_TIMEOUT_S = 2


class Stopped(Exception):
    """The task was told to stop."""


class WorkerFailed(Exception):
    """A Failed event came in place of the one awaited."""

    def __init__(self, failure: ev.Failed) -> None:
        self.fatal = failure.fatal


class BlockingWorker:
    def __init__(self, stopping: threading.Event) -> None:
        self._stopping = stopping
        self.inbox: queue.SimpleQueue[ev.Event] = queue.SimpleQueue()
        self.worker: WorkerClient | None = None

    def request(self, command: Command, ending: type) -> ev.Event | None:
        assert self.worker
        self.worker.send(command)
        return self.wait_for(ending)

    def wait_for(self, kind: type, timeout: float = math.inf) -> ev.Event | None:
        """The next event of that kind, or None after `timeout` seconds. Raises WorkerFailed or Stopped."""
        deadline = time.monotonic() + timeout
        while not self._stopping.is_set():
            if time.monotonic() >= deadline:
                return None
            try:
                event = self.inbox.get(timeout=_STOP_POLL_S)
            except queue.Empty:
                continue
            if isinstance(event, ev.Failed):
                raise WorkerFailed(event)
            if isinstance(event, kind):
                return event
        raise Stopped

    def wait_for_sample(self) -> None:
        """Wait for one sensor reading, so that even the shortest run has its memory read."""
        self.wait_for(ev.Sample, _SAMPLE_TIMEOUT_S)
