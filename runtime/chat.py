"""One model and a conversation with it: the runtime of the dashboard and of `run`."""

import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Cancel, Command, Generate, Load, Probe, Settings, TimeParts
from gputop_llm.core.folds.breakdown import can_break_down, mean_context
from gputop_llm.core.folds.state import Snapshot, State
from gputop_llm.runtime.base import Listener, Runtime
from gputop_llm.store.recorder import Recorder


class _Waiting(NamedTuple):
    action: Callable[[], None]
    typed: str | None
    """For a prompt, as the user wrote it."""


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
        self._waiting: deque[_Waiting] = deque()
        self._unsent: list[str] = []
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

    def ask(self, prompt: str, typed: str | None = None) -> None:
        """Send the next turn of the conversation. If it is never sent, `take_unsent` gives `typed` back."""
        self._last_prompt = prompt
        self._when_ready(lambda: self._generate(prompt, again=False), typed=typed)

    def take_unsent(self) -> list[str]:
        """The typed prompts that have waited in vain since the last call."""
        with self._lock:
            unsent, self._unsent = self._unsent, []
            return unsent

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
            self._drop_waiting()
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

    def _when_ready(
        self, action: Callable[[], None], interrupt: bool = False, typed: str | None = None
    ) -> None:
        with self._lock:
            if self._state.status == "ready":
                action()
            elif self._state.status != "empty":
                if interrupt and self._state.status != "loading":
                    self.stop()
                self._waiting.append(_Waiting(action, typed))
            elif typed:
                self._unsent.append(typed)

    def _drop_waiting(self) -> None:
        self._unsent += [each.typed for each in self._waiting if each.typed]
        self._waiting.clear()

    def _react(self, event: ev.Event) -> None:
        super()._react(event)
        if self._state.status == "empty":
            self._drop_waiting()
        while self._waiting and self._state.status == "ready":
            self._waiting.popleft().action()

    def _close_worker(self) -> None:
        with self._lock:
            self._drop_waiting()
            super()._close_worker()
