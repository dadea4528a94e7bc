"""`gputop_llm.bench`."""

import time
from collections.abc import Callable
from functools import partial

from gputop_llm.calls.export_files import PAGE, bench_export
from gputop_llm.calls.outcome import EventQueue, as_problem, conclude, see_through
from gputop_llm.core import events as ev
from gputop_llm.core.errors import BadInput
from gputop_llm.core.folds.bench import BenchSnapshot
from gputop_llm.reports.bench import SUFFIXES, bench_json, bench_text
from gputop_llm.reports.words.bench_check import check_text
from gputop_llm.requests.base import takes
from gputop_llm.requests.bench import BenchRequest, plan_bench
from gputop_llm.requests.common import name_list
from gputop_llm.results.bench import BenchResult
from gputop_llm.runtime.bench import BenchSession
from gputop_llm.store.exports import export_paths, write_exports


def bench_result(bench: BenchSnapshot, check: bool = False) -> BenchResult:
    ending = f"\n{check_text(bench)}" if check else ""
    return BenchResult(bench_json(bench), lambda width: bench_text(bench) + ending if bench.rows else "")


def perform_bench(
    request: BenchRequest,
    screen: Callable[[BenchSession], None] | None = None,
    on_progress: Callable[[ev.Event, BenchSnapshot], None] | None = None,
) -> BenchResult:
    """With a `screen`, which gets the session, the bench lasts until that returns."""

    def call_back(event: ev.Event) -> None:
        if request.on_event:
            request.on_event(event)
        if on_progress:
            on_progress(event, session.snapshot())

    if request.check and request.max_ttft is None and request.min_tok_s is None:
        raise BadInput("--check has no limit to check. Add --min-tok-s, --max-ttft or both.")
    plan = plan_bench(request, request.load(request.model))
    paths, key = export_paths(name_list(request.export), (*SUFFIXES, PAGE)), request.api_key()
    events = EventQueue(call_back)
    with request.recorder("bench", saves=screen is not None) as recorder:
        with BenchSession(
            plan, listener=None if screen else events.put, journal=recorder, api_key=key
        ) as session:
            follow = partial(screen, session) if screen else partial(events.follow_until, ev.BenchEnded)
            interrupted, failure = see_through(session.start, follow)
        snapshot = session.snapshot()
        recorder.add(ev.Ended(time.monotonic(), snapshot.stopped))
    unsaved = write_exports(paths, partial(bench_export, snapshot)) if snapshot.rows else None
    failure = failure or as_problem(snapshot.failure or session.crash)
    return conclude(
        bench_result(snapshot, request.check),
        failure,
        interrupted or snapshot.stopped,
        unsaved,
        recorder.failure,
    )


@takes(BenchRequest)
def bench(request: BenchRequest) -> BenchResult:
    """Measure speed over lengths, depth and batch size, with repeats. A cell that fails has an `error`."""
    return perform_bench(request)
