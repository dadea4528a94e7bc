"""The one runtime: a fold, fed by the sensors and by one worker at a time."""

import contextlib
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Generic, Protocol, TypeVar

from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.sweep import Cell
from gputop_llm.runtime.blocking_worker import BlockingWorker, Stopped, WorkerFailed
from gputop_llm.sensors.sampler import Sampler

if TYPE_CHECKING:
    from gputop_llm.engines.process.client import WorkerClient

# Short enough that a one-second run still has a power figure.
MEASURING_INTERVAL_S = 0.25
_CLOSING_TIMEOUT_S = 10

Shown = TypeVar("Shown", covariant=True)
Listener = Callable[[ev.Event], None]
Task = Callable[[threading.Event], None]
"""Gets a flag that is set when it should stop."""
_Self = TypeVar("_Self", bound="Runtime[object]")


class Fold(Protocol[Shown]):
    def apply(self, event: ev.Event) -> None: ...
    def snapshot(self) -> Shown: ...


def _describe_crash(error: Exception) -> str:
    if isinstance(error, Problem):
        return str(error)
    summary = str(error).strip().partition("\n")[0][:300]
    return f"gputop-llm failed with {type(error).__name__}: {summary}. Please report this."


def _without_commands(event: ev.Event) -> ev.Event:
    """Listeners record what they get, so only the fold sees other processes' command lines."""
    if type(event) is ev.Sample:
        return replace(event, gpus=tuple(gpu.without_commands() for gpu in event.gpus))
    return event


class Runtime(Generic[Shown]):
    """Only `wait` blocks. An exception on any of its threads becomes a Failed event, and ends the worker."""

    def __init__(
        self,
        fold: Fold[Shown],
        listeners: Iterable[Listener | None] = (),
        interval: float = MEASURING_INTERVAL_S,
        after: "WorkerClient | None" = None,
        api_key: str | None = None,
    ) -> None:
        """`after` is a closed worker whose memory must be free before the first of ours loads."""
        self.last_worker = after
        self.crash: ev.Failed | None = None
        """The last exception of our own code, as opposed to a worker's failure."""
        self._fold, self._api_key = fold, api_key
        self._listeners = [*filter(None, listeners), self._react]
        self._lock = threading.RLock()
        self._snapshot: Shown | None = None
        self._wake: Callable[[], object] | None = None
        self._worker_token: object = None
        self._model_pid: int | None = None
        self._blocking_worker: BlockingWorker | None = None
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._resources = contextlib.ExitStack()
        self._sampler = Sampler(self.publish, self._watched_pid, interval, self.report_crash)
        self._thread = threading.Thread(target=self._serve, name="tasks", daemon=True)

    def open(self) -> None:
        """Start the sensors and the thread that runs tasks, unless they have started."""
        if self._thread.ident is None:
            self._sampler.start()
            self._thread.start()

    def stop(self) -> None:
        """Stop the task that is running."""
        self._stopping.set()

    def close(self) -> None:
        self._stopping.set()
        self._close_worker()
        self._tasks.put(None)

    def wait(self) -> None:
        """After `close`, wait until the last worker has ended."""
        self._thread.join(_CLOSING_TIMEOUT_S)

    def __enter__(self: _Self) -> _Self:
        self.open()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        self.wait()

    def snapshot(self) -> Shown:
        with self._lock:
            if self._snapshot is None:
                self._snapshot = self._fold.snapshot()
            return self._snapshot

    def on_next_change(self, wake: Callable[[], object]) -> None:
        """Call `wake` once, on any thread, as soon as the last snapshot is out of date."""
        with self._lock:
            if self._snapshot is None:
                self._wake = None
                wake()
            else:
                self._wake = wake

    def publish(self, event: ev.Event) -> None:
        """Give the event to the fold and every listener, even if one of them raises."""
        with self._lock:
            failure, storable = None, _without_commands(event)
            try:
                self._apply(event)
            except Exception as error:
                failure = error
            for receive in self._listeners:
                try:
                    receive(storable)
                except Exception as error:
                    failure = failure or error
            if failure and event is not self.crash:
                self.report_crash(failure)

    def report_crash(self, error: Exception) -> None:
        with self._lock:
            self._close_worker()
            self.crash = ev.Failed(
                time.monotonic(),
                _describe_crash(error),
                isinstance(error, BadInput),
                fatal=True,
                in_parent=True,
            )
            self.publish(self.crash)

    def _apply(self, event: ev.Event) -> None:
        self._snapshot, wake, self._wake = None, self._wake, None
        self._fold.apply(event)
        if wake:
            wake()

    def _react(self, event: ev.Event) -> None:
        """Runs last, so that whatever it publishes follows this event everywhere."""
        # For each token of a fast stream, isinstance would cost several times as much.
        if type(event) is ev.Loaded or type(event) is ev.Described:
            self._model_pid = event.worker_pid
        elif type(event) is ev.Failed and event.fatal:
            self._model_pid = None
        if self._blocking_worker:
            self._blocking_worker.inbox.put(event)

    def _watched_pid(self) -> int | None:
        """The process whose CPU and memory the sensors read: the worker, or a server's own."""
        return self._model_pid

    def _start_worker(self, load: Load, cell: Cell | None = None) -> "WorkerClient":
        from gputop_llm.engines.process.client import WorkerClient  # A monitor starts sooner without it.

        token = object()

        def publish_unless_replaced(event: ev.Event) -> None:
            with self._lock:
                if self._worker_token is token:
                    self.publish(event)

        with self._lock:
            self._close_worker()
            self._worker_token = token
            self.publish(ev.LoadStarted(time.monotonic(), load.model))
            self.last_worker = WorkerClient(
                load, publish_unless_replaced, self.last_worker, cell, self._api_key
            )
            return self.last_worker

    def _close_worker(self) -> None:
        with self._lock:
            self._worker_token = self._model_pid = None
            if self.last_worker:
                self.last_worker.close()

    def _start_task(self, task: Task, last_event: Callable[[float, bool], ev.Event]) -> None:
        """Run `task` in place of the current one. However it ends, `last_event(time, stopped)` follows."""
        self.stop()
        self._stopping = stopping = threading.Event()

        def run() -> None:
            try:
                task(stopping)
            except (Stopped, WorkerFailed):
                pass  # The events say so already.
            except Exception as error:
                self.report_crash(error)
            self.publish(last_event(time.monotonic(), stopping.is_set()))

        self._tasks.put(run)

    def _serve(self) -> None:
        with self._resources:
            while task := self._tasks.get():
                task()
        self._sampler.stop()
        if self.last_worker:
            self.last_worker.wait()

    @contextlib.contextmanager
    def _loaded(
        self, load: Load, stopping: threading.Event, cell: Cell | None = None
    ) -> Iterator[BlockingWorker]:
        """For a task: a worker with its model loaded, which has ended when the block has."""
        blocking = self._blocking_worker = BlockingWorker(stopping)
        client = blocking.worker = self._start_worker(load, cell)
        try:
            blocking.wait_for(ev.Loaded)
            yield blocking
        finally:
            self._blocking_worker = None
            self._close_worker()
            client.wait()
