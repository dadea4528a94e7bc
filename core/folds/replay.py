"""Everything that one command did, as a recording holds it: the dashboard, and any race or bench."""

from typing import Literal

from gputop_llm.core import events as ev
from gputop_llm.core.folds.bench import BenchState
from gputop_llm.core.folds.race import RaceState
from gputop_llm.core.folds.state import State
from gputop_llm.core.folds.tune import TuneState

View = Literal["dashboard", "race", "bench", "tune"]


class ReplayState:
    def __init__(self, view: View = "dashboard") -> None:
        self.state, self.race, self.bench = State(), RaceState(), BenchState()
        self.view = view
        """The screen that was in front."""
        self.ended: ev.Ended | None = None
        self.tune = TuneState()
        self._job: RaceState | BenchState | TuneState | None = None

    def apply(self, event: ev.Event) -> None:
        match event:
            case ev.RaceStarted():
                self._job, self.view = self.race, "race"
            case ev.BenchStarted():
                self._job, self.view = self.bench, "bench"
            case ev.TuneStarted():
                self._job, self.view = self.tune, "tune"
            case ev.LoadStarted() if self._job is None:
                self.view = "dashboard"
            case ev.Ended():
                self.ended = event
        if self._job:
            self._job.apply(event)
        if self._job is None or isinstance(event, ev.Sample | ev.FleetRead):
            self.state.apply(event)
        if isinstance(event, ev.JOB_ENDS):
            self._job = None

    def cut(self, t: float) -> None:
        """Settle whatever was under way when the events broke off."""
        if self._job is self.tune:
            self.apply(ev.TuneEnded(t, True))
        elif self._job:
            self.apply(ev.RaceEnded(t, True) if self._job is self.race else ev.BenchEnded(t, True))
        elif self.state.status == "generating":
            self.apply(ev.RunEnded(t, "error"))
