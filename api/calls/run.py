"""`gputop_llm.run`."""

import os
from functools import partial

from gputop_llm.calls.export_files import run_export
from gputop_llm.calls.outcome import EventQueue, as_problem, conclude
from gputop_llm.core import events as ev
from gputop_llm.core.errors import BadInput
from gputop_llm.core.folds.breakdown import can_break_down
from gputop_llm.reports.run_json import run_json
from gputop_llm.reports.run_text import run_text
from gputop_llm.requests.base import takes
from gputop_llm.requests.exports import checked_exports
from gputop_llm.requests.run import RunRequest
from gputop_llm.results.run import RunResult
from gputop_llm.runtime.base import MEASURING_INTERVAL_S
from gputop_llm.runtime.chat import ChatSession
from gputop_llm.store.exports import write_exports

_CANCEL_TIMEOUT_S = 3


def _call_back(request: RunRequest, event: ev.Event) -> None:
    if request.on_event:
        request.on_event(event)
    is_answer = isinstance(event, ev.RunEnded) or (isinstance(event, ev.Token) and not event.reasoning)
    if request.on_text and isinstance(event, ev.Token | ev.RunEnded) and is_answer and event.text:
        request.on_text(event.text)


def _generate(session: ChatSession, events: EventQueue, request: RunRequest, prompt: str) -> bool:
    """Load, answer, and make the experiments asked for. Returns whether Ctrl+C cut that short."""
    try:
        session.load(os.fspath(request.model))
        session.ask(prompt)
        events.follow_until(ev.RunEnded, ev.Failed)
        # The breakdown comes first, since the probe empties the cache.
        if request.breakdown and can_break_down(session.snapshot().run):
            session.break_down()
            events.follow_until(ev.BreakdownEnded, ev.Failed)
        if request.probe and session.snapshot().failure is None:
            session.probe()
            events.follow_until(ev.ProbeEnded, ev.Failed)
    except KeyboardInterrupt:
        session.stop()
        if session.snapshot().status in ("generating", "probing"):
            ends = (ev.RunEnded, ev.BreakdownEnded, ev.ProbeEnded, ev.Failed)
            events.follow_until(*ends, timeout=_CANCEL_TIMEOUT_S)
        return True
    return False


@takes(RunRequest)
def run(request: RunRequest) -> RunResult:
    """Load a model, answer one prompt, and return the text with its speed and the limit that binds it."""
    prompt = request.read_prompt(request.prompt)
    if prompt is None:
        raise BadInput("There is no prompt. Give -p TEXT, -p - for stdin, or --prompt-file FILE.")
    load, settings, key = request.load(request.model), request.settings(), request.api_key()
    paths, events = checked_exports(request.export), EventQueue(partial(_call_back, request))
    with (
        request.recorder("run", request.explain) as recorder,
        ChatSession(load, settings, MEASURING_INTERVAL_S, events.put, recorder, key) as session,
    ):
        interrupted = _generate(session, events, request, prompt)
        snapshot = session.end(interrupted)
    result = RunResult(
        run_json(snapshot, snapshot.latest_run, interrupted, request.explain),
        partial(run_text, snapshot.latest_run, request.explain, snapshot.probe),
    )
    content = partial(run_export, result, snapshot, not request.no_text)
    unsaved = write_exports(paths, content) if snapshot.latest_run else None
    failure = as_problem(snapshot.failure or session.crash)
    return conclude(result, failure, interrupted, unsaved, recorder.failure)
