"""The fold of a race: the events of each lane in turn, into one snapshot."""

from itertools import pairwise
from typing import Literal

from msgspec import Struct

from gputop_llm.core import events as ev
from gputop_llm.core.folds.conditions import other_work
from gputop_llm.core.folds.peaks import held_bytes
from gputop_llm.core.folds.run import Run
from gputop_llm.core.folds.state import Snapshot, State
from gputop_llm.core.quality import Quality, TokenDiff, mean_and_error

LaneStatus = Literal["waiting", "loading", "streaming", "scoring", "done", "failed", "stopped"]
_NOISE_BLOCKS = 8


class Lane(Struct, frozen=True):
    label: str
    status: LaneStatus
    snapshot: Snapshot
    progress: ev.Progress | None
    tokens: tuple[tuple[float, str], ...]
    """Seconds since the request, and text."""
    departs_at: int | None
    """The first token that leaves the reference's text."""
    memory_bytes: int | None
    quality: Quality | None
    diffs: tuple[TokenDiff, ...]
    quality_note: str | None
    kl_floor: float | None = None
    """For a reference that was scored twice, the mean KL between the two."""

    @property
    def rounding(self) -> str | None:
        model = self.run.model if self.run else self.snapshot.model
        return model.rounding if model else None

    @property
    def title(self) -> str:
        """The label, and how its weights were rounded if that was done here."""
        return f"{self.label} ({self.rounding})" if self.rounding else self.label

    @property
    def run(self) -> Run | None:
        return self.snapshot.latest_run

    @property
    def finished_run(self) -> Run | None:
        """A run cut short by a failure or a stop is no result."""
        return self.run if self.run and self.run.finish_reason in ("length", "stop") else None

    @property
    def disturbed(self) -> bool:
        """Whether other work shared its devices while it decoded."""
        run = self.finished_run
        return bool(run and other_work(run.model, run.decode.conditions))

    @property
    def error(self) -> str | None:
        return self.snapshot.failure.message if self.snapshot.failure else None

    @property
    def size_bytes(self) -> int | None:
        shape = self.run.model.shape if self.run else None
        return shape.multiplied.bytes + shape.lookup.bytes if shape else None

    @property
    def speed_noise(self) -> float | None:
        """The decode rate's relative standard error, over stretches: neighbouring gaps move together."""
        size = (len(self.tokens) - 1) // _NOISE_BLOCKS or 1
        stretches = [after[0] - before[0] for before, after in pairwise(self.tokens[::size])]
        if len(stretches) < 2:
            return None
        mean, error = mean_and_error(stretches)
        return error / mean if mean > 0 else None


class RaceSnapshot(Struct, frozen=True):
    number: int = 0
    prompt: str = ""
    max_tokens: int = 0
    lanes: tuple[Lane, ...] = ()
    running: bool = False
    max_kl: float | None = None

    @property
    def longest_s(self) -> float:
        return max((lane.tokens[-1][0] for lane in self.lanes if lane.tokens), default=0.0)


def departure(tokens: list[tuple[float, str]], reference: str, stopped: bool) -> int | None:
    """By text, so that it works across tokenizers. Stopping where the reference goes on departs too."""
    offset = 0
    for position, (_, text) in enumerate(tokens):
        if not reference.startswith(text, offset):
            return position
        offset += len(text)
    return len(tokens) - 1 if stopped and tokens and offset < len(reference) else None


class _LaneFold:
    def __init__(self, label: str) -> None:
        self.label = label
        self.status: LaneStatus = "waiting"
        self.tokens: list[tuple[float, str]] = []
        self._state = State()
        self._started_t = 0.0
        self._loaded: ev.Loaded | ev.Described | None = None
        self._departs_at: int | None = None
        self._final: Lane | None = None
        self._progress: ev.Progress | None = None
        self._memory: int | None = None
        self._quality: Quality | None = None
        self._diffs: tuple[TokenDiff, ...] = ()
        self._note: str | None = None
        self._kl_floor: float | None = None

    def apply(self, event: ev.Event) -> None:
        # The lane's speed and memory are final before the scoring starts.
        if self.status in ("loading", "streaming"):
            self._state.apply(event)
        match event:
            case ev.Progress():
                self._progress = event
            case ev.Loaded() | ev.Described():
                self._loaded = event
            case ev.RunStarted():
                self.status, self._started_t, self._progress = "streaming", event.t, None
            case ev.Token():
                self.tokens.append((event.t - self._started_t, event.text))
            case ev.Sample() if self.status == "streaming":
                held = (
                    held_bytes(self._loaded.model, event, self._loaded.worker_pid) if self._loaded else None
                )
                self._memory = max(filter(None, (self._memory, held)), default=None)
            case ev.ScoringStarted():
                self.status, self._departs_at = "scoring", event.departs_at
            case ev.Scored() if self._quality:
                # A second score is of the reference against its own first.
                self._kl_floor = event.quality.kl_mean if event.quality else None
            case ev.Scored():
                self._quality, self._note = event.quality, event.missing
            case ev.Compared():
                self._diffs = event.tokens
            case ev.Failed() if self.status == "scoring":
                self._note = None if self._quality else event.message
            case ev.Failed():
                self.status = "failed"

    def end(self, stopped: bool, t: float) -> None:
        if self.status == "scoring":
            self.status = "done"
            if stopped and self._quality is None:
                self._note = "The race was stopped."
        elif self.status not in ("done", "failed"):
            self.status = "stopped"
            self._state.apply(ev.Unloaded(t))

    def view(self, reference: str | None) -> Lane:
        if self._final:
            return self._final
        snapshot = self._state.snapshot()
        stopped = bool(snapshot.run and snapshot.run.finish_reason == "stop")
        departs_at = self._departs_at
        if departs_at is None and reference is not None:
            departs_at = departure(self.tokens, reference, stopped)
        lane = Lane(
            self.label, self.status, snapshot, self._progress, tuple(self.tokens), departs_at, self._memory,
            self._quality, self._diffs, self._note, self._kl_floor,
        )  # fmt: skip
        self._final = lane if self.status == "done" else None
        return lane


class RaceState:
    def __init__(self) -> None:
        self._start: ev.RaceStarted | None = None
        self._number = 0
        self._lanes: list[_LaneFold] = []
        self._current: _LaneFold | None = None
        self._running = False

    def apply(self, event: ev.Event) -> None:
        match event:
            case ev.RaceStarted():
                self._start, self._number, self._running = event, self._number + 1, True
                self._lanes, self._current = [_LaneFold(label) for label in event.labels], None
            case ev.LaneStarted() if 0 <= event.index < len(self._lanes):
                if self._current:
                    self._current.end(False, event.t)
                self._current = self._lanes[event.index]
                self._current.status = "loading"
            case ev.RaceEnded():
                for lane in self._lanes:
                    lane.end(event.stopped, event.t)
                self._current, self._running = None, False
            case _ if self._current:
                self._current.apply(event)

    def snapshot(self) -> RaceSnapshot:
        if self._start is None or not self._lanes:
            return RaceSnapshot()
        first = self._lanes[0].view(None)
        reference = "".join(text for _, text in first.tokens) if first.finished_run else None
        lanes = (first, *(lane.view(reference) for lane in self._lanes[1:]))
        start = self._start
        return RaceSnapshot(self._number, start.prompt, start.max_tokens, lanes, self._running, start.max_kl)
