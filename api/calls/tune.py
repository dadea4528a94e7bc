"""`gputop_llm.tune`."""

import time
from collections.abc import Callable
from functools import partial

from gputop_llm.calls.export_files import PAGE, tune_export
from gputop_llm.calls.outcome import EventQueue, as_problem, conclude, see_through
from gputop_llm.core import events as ev
from gputop_llm.core.folds.tune import TuneSnapshot
from gputop_llm.reports.tune import SUFFIXES, tune_json, tune_text
from gputop_llm.requests.base import takes
from gputop_llm.requests.common import name_list
from gputop_llm.requests.tune import TuneRequest, plan_tune
from gputop_llm.results.tune import TuneResult
from gputop_llm.runtime.tune import TuneSession
from gputop_llm.store.exports import export_paths, write_exports


def perform_tune(
    request: TuneRequest,
    screen: Callable[[TuneSession], None] | None = None,
    on_progress: Callable[[TuneSnapshot], None] | None = None,
) -> TuneResult:
    """With a `screen`, which gets the session, the search lasts until that returns."""

    def call_back(event: ev.Event) -> None:
        if request.on_event:
            request.on_event(event)
        if on_progress:
            on_progress(session.snapshot())

    plan, paths = plan_tune(request), export_paths(name_list(request.export), (*SUFFIXES, PAGE))
    events = EventQueue(call_back)
    with request.recorder("tune", saves=screen is not None) as recorder:
        with TuneSession(plan, None if screen else events.put, recorder) as session:
            follow = partial(screen, session) if screen else partial(events.follow_until, ev.TuneEnded)
            interrupted, failure = see_through(session.start, follow)
        snapshot = session.snapshot()
        recorder.add(ev.Ended(time.monotonic(), snapshot.stopped))
    unsaved = None if snapshot.best is None else write_exports(paths, partial(tune_export, snapshot))
    failure = failure or as_problem(snapshot.failure or session.crash)
    result = TuneResult(tune_json(snapshot), partial(tune_text, snapshot))
    return conclude(result, failure, interrupted or snapshot.stopped, unsaved, recorder.failure)


@takes(TuneRequest)
def tune(request: TuneRequest) -> TuneResult:
    """Find the fastest settings for a job, starting from those given. `aim` is the command's `--for`."""
    return perform_tune(request)
