"""A chat whose settings can change, which counts a prompt before it is sent and keeps its runs to compare."""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.commands import CountPrompt, Generate, Load, Settings
from gputop_llm.core.errors import BadInput, NoRoom, Problem
from gputop_llm.core.folds.state import KEPT_RUNS
from gputop_llm.core.prompt_count import PromptCount, estimated_tokens
from gputop_llm.runtime.base import Listener
from gputop_llm.runtime.chat import ChatSession
from gputop_llm.store.recorder import Recorder

if TYPE_CHECKING:
    from gputop_llm.core.reruns import Pair

_CHECK_TIMEOUT_S = 60
# Tokenizing far more than could ever fit would keep the worker busy for nothing.
_COUNTED_CONTEXTS = 4


class Workbench(ChatSession):
    def __init__(
        self,
        load: Load,
        settings: Settings,
        interval: float,
        listener: Listener | None = None,
        journal: Recorder | None = None,
        api_key: str | None = None,
    ) -> None:
        self._made_with: dict[int, tuple[Load, Settings, float | None]] = {}
        """By run number; the last is the decode rate's error."""
        self._sent_settings = settings
        self._arrivals: list[tuple[float, int]] = []
        self._counting: CountPrompt | None = None
        self._counted: ev.PromptCounted | None = None
        self._count_number = 0
        self._undo_reload: Callable[[], None] | None = None
        super().__init__(load, settings, interval, listener, journal, api_key)

    def publish(self, event: ev.Event) -> None:
        if isinstance(event, ev.PromptCounted):  # It wakes the screen, and is nothing to record.
            with self._lock:
                self._counted = event
                self._apply(event)
        else:
            super().publish(event)

    def count_tokens(self, prompt: str) -> PromptCount | None:
        """The size of the next turn. None while the worker counts: ask again after the next change."""
        with self._lock:
            snapshot = self.snapshot()
            model, request = snapshot.model, Generate(prompt, self._settings, snapshot.turns)
            context = model.known_context if model else None
            said = [request.settings.system or "", *(turn.prompt + turn.answer for turn in snapshot.turns)]
            earlier = snapshot.context_used or estimated_tokens("".join(said))
            estimate = PromptCount(earlier + estimated_tokens(prompt), False, context)
            can_count = snapshot.status == "ready" and model is not None and model.server is None
            if not can_count or (estimate.tokens or 0) > _COUNTED_CONTEXTS * (context or 0):
                return estimate
            asked, answer = self._counting, self._counted
            if asked and (answer is None or answer.number != asked.number):
                return None
            if asked and answer and asked.request == request:
                return estimate if answer.tokens is None else PromptCount(answer.tokens, True, context)
            self._count_number += 1
            self._counting = CountPrompt(self._count_number, request)
            if self.last_worker:
                self.last_worker.send(self._counting)
            return None

    def side_by_side(self) -> "Pair | None":
        """The last run beside the one to compare it with; None until there are two."""
        from gputop_llm.core.reruns import Attempt, latest_pair

        with self._lock:
            runs = [run for run in self.snapshot().runs if run.number in self._made_with]
            return latest_pair([Attempt(run, *self._made_with[run.number]) for run in runs])

    def _check(self, load: Load) -> None:
        """Wait for a second worker to try the model's name, headers and engine. Raises Problem."""
        from gputop_llm.engines.process.client import WorkerClient

        outcome: list[ev.Event] = []
        ended = threading.Event()

        def listen(event: ev.Event) -> None:
            if isinstance(event, ev.Checked | ev.Failed):
                outcome.append(event)
                ended.set()

        worker = WorkerClient(replace(load, check_only=True), listen, api_key=self._api_key)
        ended.wait(_CHECK_TIMEOUT_S)
        worker.close()
        worker.wait()
        if not outcome:
            raise Problem(f"{load.model} could not be checked in {_CHECK_TIMEOUT_S} s. Check the network.")
        if isinstance(outcome[0], ev.Failed):
            if outcome[0].no_room:
                raise NoRoom(outcome[0].message, outcome[0].fitting_context)
            raise (BadInput if outcome[0].bad_input else Problem)(outcome[0].message)

    def _reload(self, model: str, undo: Callable[[], None]) -> None:
        """Load the model again. If that fails, call `undo` and load it as it was."""
        with self._lock:
            self.load(model)
            self._undo_reload = undo

    def _generate(self, prompt: str, again: bool) -> None:
        self._sent_settings = self._settings
        super()._generate(prompt, again)

    def _react(self, event: ev.Event) -> None:
        match event:
            case ev.Token():
                self._arrivals.append((event.t, event.count))
            case ev.RunStarted():
                self._note_run_start()
            case ev.RunEnded():
                self._note_run_end()
            case ev.LoadStarted() | ev.Loaded() | ev.Unloaded():
                self._counting = self._undo_reload = None
        undo = self._undo_reload
        super()._react(event)
        if undo and isinstance(event, ev.Failed) and not event.in_parent:
            undo()
            self.load(self.snapshot().requested or "")
            self.publish(ev.Notice(time.monotonic(), f"The settings are as before. {event.message}"))

    def _note_run_start(self) -> None:
        self._arrivals = []
        if run := self.snapshot().run:
            self._made_with[run.number] = (self._load, self._sent_settings, None)
            self._made_with.pop(run.number - KEPT_RUNS - 1, None)

    def _note_run_end(self) -> None:
        from gputop_llm.core.reruns import decode_error

        run = self.snapshot().run
        if run and run.spread and self._arrivals and run.number in self._made_with:
            load, settings, _ = self._made_with[run.number]
            self._made_with[run.number] = (load, settings, decode_error(self._arrivals))
        self._arrivals = []
