"""Choosing, preparing and racing the demo's lanes."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from gputop_llm.calls.outcome import EventQueue
from gputop_llm.calls.race import run_race
from gputop_llm.core import events as ev
from gputop_llm.core.commands import SUGGESTED, Load
from gputop_llm.core.errors import Problem
from gputop_llm.core.folds.race import RaceSnapshot
from gputop_llm.engines import demo_lineup
from gputop_llm.engines.demo_lineup import Lineup, Venue
from gputop_llm.reports.race import race_json, race_text
from gputop_llm.reports.words import demo as words
from gputop_llm.requests.common import optional_name
from gputop_llm.requests.demo import DemoRequest
from gputop_llm.requests.race import Lanes, plan_race, race_settings
from gputop_llm.results.demo import DemoResult
from gputop_llm.runtime.race import RacePlan, RaceSession
from gputop_llm.store.prepared_demo import PreparedDemo, read_prepared, write_prepared
from gputop_llm.store.provenance import program_version

Screen = Callable[..., None]
"""Gets the session, the prompt and `programme`, and shows the race until the user leaves."""


class _Show(NamedTuple):
    plan: RacePlan
    programme: words.Programme


def _key(request: DemoRequest) -> str:
    """What a preparation is for. These settings may change a score."""
    settings = (request.engine, request.gpu_layers, request.flash_attn)
    return repr((optional_name(request.model), settings, program_version()))


def _plan(request: DemoRequest, lineup: Lineup, install: bool) -> RacePlan:
    lanes = Lanes([lineup.model], quants=lineup.quants, max_kl=request.max_kl)
    return plan_race(lanes, replace(request.load(), install=install), race_settings(request))


def _models(plan: RacePlan) -> list[str]:
    return [load.model for load in plan.loads]


def _without_waiting(load: Load) -> Load:
    return replace(load, install=False, measure="cached" if load.measure == "auto" else load.measure)


def _prepared_show(request: DemoRequest) -> _Show | None:
    prepared = None if request.prepare else read_prepared(_key(request))
    if prepared is None:
        return None
    plan = _plan(request, Lineup(prepared.model, prepared.quants), install=False)
    if demo_lineup.fingerprint(_models(plan)) != prepared.fingerprint:
        return None
    programme = words.Programme(prepared.model, prepared.quants, scored_beforehand=bool(prepared.scores))
    loads = tuple(map(_without_waiting, plan.loads))
    return _Show(plan._replace(loads=loads, scores=prepared.scores), programme)


def _show_of(request: DemoRequest, model: str, venue: Venue) -> _Show:
    lineup = demo_lineup.choose_lineup(model, venue)
    plan = _plan(request, lineup, request.install or not venue.is_installed)
    missing_engine = None if venue.is_installed else "ExLlamaV2" if venue.runs_exl2 else "llama.cpp"
    return _Show(plan, words.Programme(*lineup, demo_lineup.download_bytes(_models(plan)), missing_engine))


def _new_show(request: DemoRequest) -> _Show:
    """A model that the user named is never replaced."""
    venue = demo_lineup.find_venue(request.engine, request.install)
    model = optional_name(request.model) or demo_lineup.demo_model(venue)
    try:
        return _show_of(request, model, venue)
    except Problem as problem:
        if request.model or model == SUGGESTED:
            raise
        plan, programme = _show_of(request, SUGGESTED, venue)
        return _Show(plan, programme._replace(why_small=str(problem)))


def _result(programme: words.Programme, race: RaceSnapshot, first_token_s: float | None = None) -> DemoResult:
    captions = words.captions(race, programme)
    fields = race_json(race) | {
        "captions": [caption._asdict() for caption in captions],
        "demo_model": programme.model,
        "download_bytes": programme.download_bytes,
        "scored_beforehand": programme.scored_beforehand,
        "first_token_s": first_token_s,
    }
    if first_token_s is not None:
        return DemoResult(fields, words.ready_text(programme, first_token_s))
    if not any(lane.run or lane.error for lane in race.lanes):
        return DemoResult(fields)
    return DemoResult(fields, lambda width: f"{race_text(race)}\n\n{words.captions_text(captions, width)}")


def _rehearse(plan: RacePlan) -> float:
    """The seconds from a start to the first lane's first token, now that everything is cached."""
    first = RacePlan(
        plan.labels[:1], (_without_waiting(plan.loads[0]),), replace(plan.settings, max_tokens=1), None
    )
    events, started = EventQueue(), time.monotonic()
    with RaceSession(first, listener=events.put) as session:
        session.race("Hello")
        event = events.follow_until(ev.Token, ev.Failed, ev.RaceEnded)
    if isinstance(event, ev.Failed):
        raise Problem(f"The rehearsal failed. {event.message}")
    return (event.t if event else time.monotonic()) - started


def _keep(request: DemoRequest, show: _Show, session: RaceSession) -> float:
    """Store what a finished race found, and return the time of the rehearsal."""
    failed = next((lane for lane in session.snapshot().lanes if lane.error), None)
    fingerprint = demo_lineup.fingerprint(_models(show.plan))
    if failed or fingerprint is None:
        cause = f"{failed.label} failed. {failed.error}" if failed else "Its files have gone. Try again."
        raise Problem(f"The demo is not prepared. {cause}")
    prepared = PreparedDemo(show.programme.model, show.programme.quants, fingerprint, session.scores())
    write_prepared(_key(request), prepared)
    return _rehearse(show.plan)


def perform_demo(
    request: DemoRequest, screen: Screen | None = None, may_install: Callable[[str], bool] | None = None
) -> DemoResult:
    """`may_install` is asked about an engine that is missing, unless the request says to install it."""
    show = _prepared_show(request) or _new_show(request)
    plan, programme = show
    for sentence in words.announcement(programme):
        if request.on_event:
            request.on_event(ev.Notice(time.monotonic(), sentence))
    engine = programme.missing_engine
    if engine and not request.install and not (may_install and may_install(engine)):
        raise Problem(f"The demo needs {engine}, which is not installed. Add --install.")
    on_screen = partial(screen, programme=programme) if screen and not request.prepare else None
    result, session = run_race(request, plan, partial(_result, programme), on_screen, programme)
    if not request.prepare:
        return result
    try:
        return _result(programme, session.snapshot(), _keep(request, show, session))
    except Problem as problem:
        problem.result = result
        raise
