"""`gputop_llm.race`."""

from collections.abc import Callable
from functools import partial

from gputop_llm.calls.export_files import PAGE, race_page_file
from gputop_llm.calls.outcome import EventQueue, Outcome, as_problem, conclude, off_loop, see_through
from gputop_llm.core import events as ev
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.folds.race import RaceSnapshot
from gputop_llm.reports.race import race_document, race_json, race_text
from gputop_llm.reports.words.demo import Programme
from gputop_llm.requests.base import takes
from gputop_llm.requests.common import name_list
from gputop_llm.requests.demo import DemoRequest
from gputop_llm.requests.race import DEFAULT_PROMPT, SUFFIXES, RaceRequest, plan_race, race_settings
from gputop_llm.results.run import RaceResult
from gputop_llm.runtime.race import RacePlan, RaceSession
from gputop_llm.store.exports import export_paths, write_exports

RaceScreen = Callable[[RaceSession, str], None]


def race_file(race: RaceSnapshot, suffix: str, text: bool = True, programme: Programme | None = None) -> str:
    """The content of an export. The picture is a screenshot, so it alone needs Textual."""
    if suffix == PAGE:
        return race_page_file(race, text, programme)
    if suffix != ".svg":
        return race_document(race, suffix)
    from gputop_llm.tui.race_picture import race_svg

    return off_loop(partial(race_svg, race))


def race_result(race: RaceSnapshot) -> RaceResult:
    has_news = any(lane.run or lane.error for lane in race.lanes)
    return RaceResult(race_json(race), lambda width: race_text(race) if has_news else "")


def _failure_of_every_lane(race: RaceSnapshot) -> Problem | None:
    failures = [lane.snapshot.failure for lane in race.lanes if lane.snapshot.failure]
    if not failures or len(failures) < len(race.lanes):
        return None
    kind = BadInput if all(failure.bad_input for failure in failures) else Problem
    return kind(f"Every lane failed. {failures[0].message}")


def perform_race(request: RaceRequest, screen: RaceScreen | None = None) -> RaceResult:
    """With a `screen`, which gets the session and the prompt, the race lasts until that returns."""
    plan = plan_race(request, request.load(), race_settings(request))
    return run_race(request, plan, race_result, screen)[0]


def run_race(
    request: RaceRequest | DemoRequest,
    plan: RacePlan,
    make_result: Callable[[RaceSnapshot], Outcome],
    screen: RaceScreen | None,
    programme: Programme | None = None,
) -> tuple[Outcome, RaceSession]:
    """Race, record and export. The session that is returned has ended."""
    prompt = request.read_prompt(request.prompt) or DEFAULT_PROMPT
    paths, key = export_paths(name_list(request.export), SUFFIXES), request.api_key()
    events = EventQueue(request.on_event)
    with (
        request.recorder("race", saves=screen is not None) as recorder,
        RaceSession(plan, listener=None if screen else events.put, journal=recorder, api_key=key) as session,
    ):
        follow = partial(screen, session, prompt) if screen else partial(events.follow_until, ev.RaceEnded)
        interrupted, failure = see_through(partial(session.race, prompt), follow)
    snapshot = session.snapshot()
    content = partial(race_file, snapshot, text=not request.no_text, programme=programme)
    unsaved = None if interrupted else write_exports(paths, content)
    failure = failure or as_problem(session.crash) or _failure_of_every_lane(snapshot)
    return conclude(make_result(snapshot), failure, interrupted, unsaved, recorder.failure), session


@takes(RaceRequest)
def race(request: RaceRequest) -> RaceResult:
    """Run two to six models on one prompt, each alone, and return their speed, memory and damage.

    A lane that fails has an `error`. Only if every lane fails is that raised.
    """
    return perform_race(request)
