"""Wiring a worker and the sensors to one State."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from msgspec.structs import replace

from gputop_llm.cli.journal import Journal
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Cancel, Command, Generate, Load, Probe, Settings
from gputop_llm.core.folds.state import Snapshot, State
from gputop_llm.sensors.sampler import Sampler

if TYPE_CHECKING:
    from gputop_llm.engines.process.client import WorkerClient

_Self = TypeVar("_Self", bound="Session")


class Session:
    """No method waits for the worker. What is asked while it is busy is done when it is ready."""

    def __init__(
        self,
        load: Load,
        settings: Settings,
        interval: float,
        listener: Callable[[ev.Event], None] | None = None,
        journal: Journal | None = None,
    ) -> None:
        self._load, self._settings, self._listener = load, settings, listener
        self._state, self._journal = State(), journal
        if journal:
            journal.on_failure = lambda message: self._publish(ev.Notice(time.monotonic(), message))
        self._lock = threading.RLock()
        self._worker: WorkerClient | None = None
        self._current: object = None
        self._snapshot: Snapshot | None = None
        self._wake: Callable[[], object] | None = None
        self._waiting: deque[Callable[[], None]] = deque()
        self._last_prompt: str | None = None
        self._sampler = Sampler(self._publish, self._watched_pid, interval)

    def __enter__(self: _Self) -> _Self:
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._close_worker()
        self._sampler.stop()
        if self._worker:
            self._worker.wait()

    def snapshot(self) -> Snapshot:
        with self._lock:
            self._snapshot = self._snapshot or self._state.snapshot()
            return self._snapshot

    def on_next_change(self, wake: Callable[[], object]) -> None:
        with self._lock:
            self._wake = wake if self._snapshot else None
            if self._snapshot is None:
                wake()

    def end(self, interrupted: bool) -> Snapshot:
        """The state at the very event on which the recording ends."""
        with self._lock:
            self._publish(ev.Ended(time.monotonic(), interrupted))
            return self._state.snapshot()

    def load(self, model: str) -> None:
        from gputop_llm.engines.process.client import WorkerClient  # A monitor starts sooner without it.

        with self._lock:
            self._close_worker()
            self._current = this_worker = object()

            def publish(event: ev.Event) -> None:
                with self._lock:
                    if self._current is this_worker:
                        self._publish(event)

            self._publish(ev.LoadStarted(time.monotonic(), model))
            self._worker = WorkerClient(replace(self._load, model=model), publish, after=self._worker)

    def unload(self) -> None:
        with self._lock:
            self._close_worker()
            self._publish(ev.Unloaded(time.monotonic()))

    def ask(self, prompt: str) -> None:
        """The next turn of the conversation."""
        self._last_prompt = prompt
        self._when_ready(lambda: self._generate(prompt, again=False))

    def rerun(self) -> None:
        """The last turn once more, with nothing cached, so that the two runs can be compared."""

        def again() -> None:
            turns = self._state.snapshot().turns
            if prompt := turns[-1].prompt if turns else self._last_prompt:
                self._generate(prompt, again=bool(turns))

        self._when_ready(again, interrupt=True)

    def clear(self) -> None:
        with self._lock:
            if self._state.status == "generating":
                self._when_ready(self.clear, interrupt=True)
            else:
                self._publish(ev.Cleared(time.monotonic()))

    def probe(self) -> None:
        self._when_ready(lambda: self._send(ev.ProbeStarted(time.monotonic()), Probe()))

    def stop(self) -> None:
        with self._lock:
            self._waiting.clear()
            if self._state.status == "loading":
                self.unload()
            elif self._worker:
                self._worker.send(Cancel())

    def _watched_pid(self) -> int | None:
        """The worker from its start, or else a server's own process."""
        if self._state.status == "loading" and self._worker:
            return self._worker.pid
        return self._state.worker_pid

    def _generate(self, prompt: str, again: bool) -> None:
        turns = self._state.snapshot().turns
        earlier = turns[:-1] if again else turns
        request = Generate(prompt, self._settings, earlier, reuse_cache=bool(earlier) and not again)
        self._send(ev.Asked(time.monotonic(), prompt, replaces_last=again), request)

    def _send(self, announcement: ev.Event, command: Command) -> None:
        self._publish(announcement)
        if self._worker:
            self._worker.send(command)

    def _when_ready(self, action: Callable[[], None], interrupt: bool = False) -> None:
        with self._lock:
            if self._state.status == "ready":
                action()
            elif self._state.status != "empty":
                if interrupt and self._state.status != "loading":
                    self.stop()
                self._waiting.append(action)

    def _publish(self, event: ev.Event) -> None:
        with self._lock:
            self._state.apply(event)
            self._snapshot, wake, self._wake = None, self._wake, None
            if wake:
                wake()
            if self._journal:
                self._journal.add(event)
            if self._listener:
                self._listener(event)
            if self._state.status == "empty":
                self._waiting.clear()
            while self._waiting and self._state.status == "ready":
                self._waiting.popleft()()

    def _close_worker(self) -> None:
        with self._lock:
            self._current = None
            self._waiting.clear()
            if self._worker:
                self._worker.close()
