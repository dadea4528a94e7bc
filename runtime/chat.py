"""One model and a conversation with it: the runtime of the dashboard and of `run`."""

import time
from collections import deque
from collections.abc import Callable

from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Cancel, Command, Generate, Load, Probe, Settings, TimeParts
from gputop_llm.core.folds.breakdown import can_break_down, mean_context
from gputop_llm.core.folds.state import Snapshot, State
from gputop_llm.runtime.base import Listener, Runtime
from gputop_llm.store.recorder import Recorder


class ChatSession(Runtime[Snapshot]):
    """What is asked while the worker is busy is done when it is ready."""

    def __init__(
        self,
        load: Load,
        settings: Settings,
        interval: float,
        listener: Listener | None = None,
        journal: Recorder | None = None,
        api_key: str | None = None,
    ) -> None:
        self._load, self._settings, self._recorder = load, settings, journal
        self._state = State()
        self._waiting: deque[Callable[[], None]] = deque()
        self._last_prompt: str | None = None
        super().__init__(self._state, (journal.add if journal else None, listener), interval, api_key=api_key)
        if journal:
            journal.on_failure = self.notify

    def notify(self, text: str) -> None:
        self.publish(ev.Notice(time.monotonic(), text))

    def end(self, interrupted: bool) -> Snapshot:
        """End the recording, and return the state at exactly that event."""
        with self._lock:
            self.publish(ev.Ended(time.monotonic(), interrupted))
            return self.snapshot()

    def load(self, model: str) -> None:
        self._start_worker(replace(self._load, model=model))

    def unload(self) -> None:
        with self._lock:
            self._close_worker()
            self.publish(ev.Unloaded(time.monotonic()))

    def ask(self, prompt: str) -> None:
        """Send the next turn of the conversation."""
        self._last_prompt = prompt
        self._when_ready(lambda: self._generate(prompt, again=False))

    def rerun(self) -> None:
        """Run the last turn once more, with nothing cached, so that the two runs can be compared."""

        def again() -> None:
            turns = self.snapshot().turns
            prompt = turns[-1].prompt if turns else self._last_prompt
            if prompt:
                self._generate(prompt, again=bool(turns))

        self._when_ready(again, interrupt=True)

    def clear(self) -> None:
        with self._lock:
            if self._state.status == "generating":
                self._when_ready(self.clear, interrupt=True)
            else:
                self.publish(ev.Cleared(time.monotonic()))

    def probe(self) -> None:
        self._when_ready(lambda: self._send(ev.ProbeStarted(time.monotonic()), Probe()))

    def break_down(self) -> None:
        """Time the parts of the last run's decode step."""

        def start() -> None:
            run = self.snapshot().run
            if run and can_break_down(run):
                request = TimeParts(int(mean_context(run)), self._settings.sampling)
                self._send(ev.BreakdownStarted(time.monotonic()), request)

        self._when_ready(start)

    def stop(self) -> None:
        """Stop a load, an answer or a probe, and drop whatever waits for it."""
        with self._lock:
            self._waiting.clear()
            if self._state.status == "loading":
                self.unload()
            elif self.last_worker:
                self.last_worker.send(Cancel())

    def _watched_pid(self) -> int | None:
        if self._state.status == "loading" and self.last_worker:
            return self.last_worker.pid  # The screen shows a load's CPU and memory too.
        return self._state.worker_pid

    def _generate(self, prompt: str, again: bool) -> None:
        turns = self.snapshot().turns
        earlier = turns[:-1] if again else turns
        request = Generate(prompt, self._settings, earlier, reuse_cache=bool(earlier) and not again)
        self._send(ev.Asked(time.monotonic(), prompt, replaces_last=again), request)

    def _send(self, announcement: ev.Event, command: Command) -> None:
        self.publish(announcement)
        if self.last_worker:
            self.last_worker.send(command)

    def _when_ready(self, action: Callable[[], None], interrupt: bool = False) -> None:
        with self._lock:
            if self._state.status == "ready":
                action()
            elif self._state.status != "empty":
                if interrupt and self._state.status != "loading":
                    self.stop()
                self._waiting.append(action)

    def _react(self, event: ev.Event) -> None:
        super()._react(event)
        if self._state.status == "empty":
            self._waiting.clear()
        while self._waiting and self._state.status == "ready":
            self._waiting.popleft()()

    def _close_worker(self) -> None:
        with self._lock:
            self._waiting.clear()
            super()._close_worker()
