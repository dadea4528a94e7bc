"""What a race and a bench share: a thread that drives one worker after another, with sensors of its own."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, TypeVar

from gputop_llm.cli.journal import Journal
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Command, Load
from gputop_llm.core.sweep import Cell
from gputop_llm.engines.process.client import WorkerClient
from gputop_llm.sensors.sampler import Sampler

_INTERVAL_S = 0.25

Shown = TypeVar("Shown", covariant=True)
Listener = Callable[[ev.Event], None]


class Fold(Protocol[Shown]):
    def apply(self, event: ev.Event) -> None: ...
    def snapshot(self) -> Shown: ...


class Stopped(Exception):
    pass


class WorkerFailed(Exception):
    def __init__(self, failure: ev.Failed) -> None:
        self.fatal = failure.fatal


class Errand:
    """A worker, for a thread that can wait for it."""

    def __init__(self, stopping: threading.Event) -> None:
        self._stopping = stopping
        self.inbox: queue.SimpleQueue[ev.Event] = queue.SimpleQueue()
        self.worker: WorkerClient | None = None

    def do(self, command: Command, ending: type) -> ev.Event | None:
        assert self.worker
        self.worker.send(command)
        return self.until(ending)

    def until(self, kind: type, patience: float = float("inf")) -> ev.Event | None:
        deadline = time.monotonic() + patience
        while not self._stopping.is_set() and time.monotonic() < deadline:
            with contextlib.suppress(queue.Empty):
                event = self.inbox.get(timeout=0.1)
                if isinstance(event, ev.Failed):
                    raise WorkerFailed(event)
                if isinstance(event, kind):
                    return event
        if self._stopping.is_set():
            raise Stopped
        return None


class Job(Generic[Shown]):
    def __init__(
        self,
        fold: Fold[Shown],
        after: WorkerClient | None,
        listener: Listener | None,
        journal: Journal | None,
    ) -> None:
        """`after` is a closed worker whose memory must be free before the first of ours loads."""
        self._fold, self.last_worker, self._listener, self._journal = fold, after, listener, journal
        self._lock = threading.Lock()
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._errand: Errand | None = None
        self._pid: int | None = None
        self._sampler = Sampler(self._publish, lambda: self._pid, _INTERVAL_S)
        self._thread = threading.Thread(target=self._serve, name="job", daemon=True)
        self._sampler.start()
        self._thread.start()

    def snapshot(self) -> Shown:
        with self._lock:
            return self._fold.snapshot()

    def stop(self) -> None:
        self._stopping.set()

    def close(self) -> None:
        self.stop()
        self._tasks.put(None)

    def wait(self) -> None:
        """Until a closed job's last worker has ended."""
        self._thread.join(timeout=10)

    def _begin(self, task: Callable[[threading.Event], None]) -> None:
        """In place of whatever runs now. The task gets the flag that stops it."""
        self.stop()
        self._stopping = stopping = threading.Event()
        self._tasks.put(lambda: task(stopping))

    def _publish(self, event: ev.Event) -> None:
        with self._lock:
            self._fold.apply(event)
            if isinstance(event, ev.Loaded | ev.Described):
                self._pid = event.worker_pid
            if self._journal:
                self._journal.add_from_job(event)
            if self._listener:
                self._listener(event)
            if self._errand:
                self._errand.inbox.put(event)

    def _serve(self) -> None:
        while task := self._tasks.get():
            task()
        self._sampler.stop()

    @contextlib.contextmanager
    def _loaded(self, load: Load, stopping: threading.Event, cell: Cell | None = None) -> Iterator[Errand]:
        self._publish(ev.LoadStarted(time.monotonic(), load.model))
        errand = self._errand = Errand(stopping)
        worker = errand.worker = self.last_worker = WorkerClient(load, self._publish, self.last_worker, cell)
        try:
            errand.until(ev.Loaded)
            yield errand
        finally:
            self._errand = self._pid = None
            worker.close()
            worker.wait()
