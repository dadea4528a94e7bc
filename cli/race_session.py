"""Running a race's lanes one after another, each in a fresh worker."""

import contextlib
import os
import queue
import tempfile
import threading
import time
from collections.abc import Callable
from typing import BinaryIO

from gputop_llm.cli.race_export import save_all
from gputop_llm.cli.race_plan import RacePlan
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Compare, Generate, Score
from gputop_llm.core.race import RaceSnapshot, RaceState
from gputop_llm.engines.client import WorkerClient
from gputop_llm.models.storage import cache_dir
from gputop_llm.sensors.sampler import Sampler

_INTERVAL_S = 0.25


class _Stopped(Exception):
    pass


class _LaneFailed(Exception):
    pass


def _nameless_file() -> BinaryIO:
    """No name is left behind, however the program ends. /tmp is often RAM, so it is the last resort."""
    with contextlib.suppress(OSError):
        cache_dir().mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryFile(dir=cache_dir())
    return tempfile.TemporaryFile()


def _path_for_workers(file: BinaryIO) -> str:
    return f"/proc/{os.getpid()}/fd/{file.fileno()}"


class RaceSession:
    def __init__(
        self,
        plan: RacePlan,
        after: WorkerClient | None = None,
        listener: Callable[[ev.Event], None] | None = None,
    ) -> None:
        """`after` is a closed worker whose memory must be free before the first lane loads."""
        self._plan, self.last_worker, self._listener = plan, after, listener
        self._state = RaceState()
        self._lock = threading.Lock()
        self._prompts: queue.SimpleQueue[tuple[str, threading.Event] | None] = queue.SimpleQueue()
        self._stopping = threading.Event()
        self._inbox: queue.SimpleQueue[ev.Event] | None = None
        # The text's scores do not depend on the prompt, so a new race reuses them.
        self._scores: dict[int, ev.Scored] = {}
        self._text_logits, self._answer_logits = _nameless_file(), _nameless_file()
        self._sampler = Sampler(
            self._publish, lambda: self.last_worker.pid if self.last_worker else None, _INTERVAL_S
        )
        self._thread = threading.Thread(target=self._serve, name="race", daemon=True)
        self._sampler.start()
        self._thread.start()

    def snapshot(self) -> RaceSnapshot:
        with self._lock:
            return self._state.snapshot()

    def race(self, prompt: str) -> None:
        self.stop()
        self._stopping = threading.Event()
        self._prompts.put((prompt, self._stopping))

    def stop(self) -> None:
        self._stopping.set()

    def save(self, svg: str) -> str:
        return save_all(self.snapshot(), svg)

    def close(self) -> None:
        self.stop()
        self._prompts.put(None)

    def wait(self) -> None:
        """Until a closed race's last worker has ended."""
        self._thread.join(timeout=10)

    def _publish(self, event: ev.Event) -> None:
        with self._lock:
            self._state.apply(event)
            if self._listener:
                self._listener(event)
            if self._inbox:
                self._inbox.put(event)

    def _serve(self) -> None:
        with self._text_logits, self._answer_logits:
            while request := self._prompts.get():
                prompt, stopping = request
                self._publish(
                    ev.RaceStarted(
                        time.monotonic(), prompt, self._plan.labels, self._plan.settings.max_tokens
                    )
                )
                with contextlib.suppress(_Stopped):
                    for index in range(len(self._plan.loads)):
                        with contextlib.suppress(_LaneFailed):
                            self._lane(index, prompt, stopping)
                self._publish(ev.RaceEnded(time.monotonic(), stopping.is_set()))
        self._sampler.stop()

    def _lane(self, index: int, prompt: str, stopping: threading.Event) -> None:
        inbox: queue.SimpleQueue[ev.Event] = queue.SimpleQueue()

        def until(kind: type, patience: float | None = None) -> ev.Event | None:
            deadline = time.monotonic() + patience if patience else float("inf")
            while not stopping.is_set() and time.monotonic() < deadline:
                with contextlib.suppress(queue.Empty):
                    event = inbox.get(timeout=0.1)
                    if isinstance(event, ev.Failed):
                        raise _LaneFailed
                    if isinstance(event, kind):
                        return event
            if stopping.is_set():
                raise _Stopped
            return None

        load = self._plan.loads[index]
        self._publish(ev.LaneStarted(time.monotonic(), index))
        self._publish(ev.LoadStarted(time.monotonic(), load.model))
        self._inbox = inbox
        worker = self.last_worker = WorkerClient(load, self._publish, after=self.last_worker)
        try:
            until(ev.Loaded)
            self._publish(ev.Asked(time.monotonic(), prompt))
            worker.send(Generate(prompt, self._plan.settings))
            until(ev.RunEnded)
            until(ev.Sample, patience=2)  # However short the run, its memory is read once.
            self._publish(ev.ScoringStarted(time.monotonic()))
            if self._plan.text is not None:
                self._score(index, self._plan.text, worker, until)
        finally:
            self._inbox = None
            worker.close()
            worker.wait()

    def _score(
        self, index: int, text: str, worker: WorkerClient, until: Callable[[type], ev.Event | None]
    ) -> None:
        reference = self._scores.get(0)
        if index in self._scores:
            self._publish(self._scores[index])
        elif index and not (reference and reference.quality):
            why = reference.missing if reference else "The reference gave no logits to compare with."
            self._publish(ev.Scored(time.monotonic(), None, why))
        else:
            worker.send(Score(text, _path_for_workers(self._text_logits), is_reference=index == 0))
            if isinstance(scored := until(ev.Scored), ev.Scored):
                self._scores[index] = scored
        if index == 0:
            self._answer_logits.truncate(0)
        scored_now = self._scores.get(index)
        if scored_now and scored_now.quality and (index == 0 or self._reference_answered):
            worker.send(Compare(_path_for_workers(self._answer_logits), is_reference=index == 0))
            until(ev.Compared)

    @property
    def _reference_answered(self) -> bool:
        return (
            self.snapshot().lanes[0].finished_run is not None
            and os.fstat(self._answer_logits.fileno()).st_size > 0
        )
