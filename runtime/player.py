"""Playing a recording against a clock, on a thread, so that a long seek never holds up the screen."""

import threading
import time

from gputop_llm.core import events as ev
from gputop_llm.core.errors import Problem
from gputop_llm.core.folds.bench import BenchSnapshot
from gputop_llm.core.folds.race import RaceSnapshot
from gputop_llm.core.folds.replay import ReplayState, View
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.folds.tune import TuneSnapshot
from gputop_llm.core.playback import Playback
from gputop_llm.store.recording import IMPOSSIBLE, Recording

SLOWEST, FASTEST = 1 / 16, 4096
_TICK_S = 0.05


class Player:
    def __init__(self, recording: Recording, speed: float = 1, start: float = 0) -> None:
        self._recording, self._speed = recording, speed
        self._start_t, end_t, self._whole = recording.span()
        self._length = end_t - self._start_t
        command = recording.header.command
        self._first_view: View = "dashboard" if command == "run" else command
        self._state = ReplayState(self._first_view)
        self._lock = threading.Lock()
        self._paused = self._rewind = self._closed = False
        self._damage: str | None = None
        # The position is `_base` at the wall time `_since`; `_reached` is how far the fold has got.
        self._base, self._reached = min(start, self._length), 0.0
        self._since: float | None = None
        self._thread = threading.Thread(target=self._play, name="player", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed = True
        self._thread.join(timeout=1)

    def playback(self) -> Playback:
        header = self._recording.header
        if self._since is None:
            self._since = time.monotonic()  # The clock starts when someone first looks.
        position = self._position()
        notes = (
            self._damage,
            None if self._whole else "cut short",
            "its start is missing" if header.partial else None,
            None if header.text else "no text",
        )
        return Playback(
            header.date, self._state.view, position, self._length, self._speed, self._paused,
            self._rewind or position - self._reached > 1 + self._speed, tuple(filter(None, notes)),
        )  # fmt: skip

    def snapshot(self) -> Snapshot:
        with self._lock:
            return self._state.state.snapshot()

    def race(self) -> RaceSnapshot:
        with self._lock:
            return self._state.race.snapshot()

    def tune(self) -> TuneSnapshot:
        with self._lock:
            return self._state.tune.snapshot()

    def bench(self) -> BenchSnapshot:
        with self._lock:
            return self._state.bench.snapshot()

    def toggle(self) -> None:
        """At the end, play again."""
        at_end = self._position() >= self._length
        self.seek(0 if at_end else self._position())
        self._paused = not self._paused and not at_end

    def faster(self, factor: float) -> None:
        self.seek(self._position())
        self._speed = min(FASTEST, max(SLOWEST, self._speed * factor))

    def seek(self, position: float) -> None:
        with self._lock:
            self._base, self._since = min(self._length, max(0.0, position)), time.monotonic()
            self._rewind |= self._base < self._reached - _TICK_S * self._speed

    def _position(self) -> float:
        played = 0 if self._paused or self._since is None else (time.monotonic() - self._since) * self._speed
        return min(self._length, self._base + played)

    def _play(self) -> None:
        while not self._closed:
            with self._lock:
                self._state, self._reached, self._rewind = ReplayState(self._first_view), 0, False
            try:
                for event in self._recording.events():
                    if not self._apply_when_due(event):
                        break
            except Problem as problem:
                self._damage = str(problem)
            except IMPOSSIBLE:
                self._damage, self._state = str(self._recording.impossible()), ReplayState(self._first_view)
            with self._lock:
                if not self._rewind:
                    self._reached = self._length
                    if self._state.ended is None:
                        self._state.cut(self._start_t + self._length)
            while not self._closed and not self._rewind:
                time.sleep(_TICK_S)

    def _apply_when_due(self, event: ev.Event) -> bool:
        due = min(self._length, event.t - self._start_t)
        while not self._closed and not self._rewind:
            with self._lock:
                position = self._position()
                self._reached = max(self._reached, min(due, position))
                if due <= position:
                    self._state.apply(event)
                    return True
            time.sleep(_TICK_S)
        return False
