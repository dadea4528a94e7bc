"""What the measuring functions share: following events on the caller's thread, and how a call ends."""

import math
import queue
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from gputop_llm.core import events as ev
from gputop_llm.core.errors import BadInput, Interrupted, LateProblem, Problem
from gputop_llm.results.base import Result

Outcome = TypeVar("Outcome", bound=Result)
Value = TypeVar("Value")
_POLL_S = 1


class EventQueue:
    """Carries events to the caller's thread, so that a slow callback never holds up the measuring ones."""

    def __init__(self, on_event: Callable[[ev.Event], object] | None = None) -> None:
        self._events: queue.SimpleQueue[ev.Event] = queue.SimpleQueue()
        self._on_event = on_event

    def put(self, event: ev.Event) -> None:
        self._events.put(event)

    def follow_until(self, *endings: type, timeout: float = math.inf) -> ev.Event | None:
        """Pass events to the callback up to one of the endings, and return that; None after `timeout`."""
        deadline = time.monotonic() + timeout
        while time.monotonic() < deadline:
            try:
                event = self._events.get(timeout=_POLL_S)
            except queue.Empty:
                continue
            if self._on_event:
                self._on_event(event)
            if isinstance(event, endings):
                return event
        return None


def as_problem(failure: ev.Failed | None) -> Problem | None:
    if failure is None:
        return None
    return (BadInput if failure.bad_input else Problem)(failure.message)


def see_through(start: Callable[[], object], follow: Callable[[], object]) -> tuple[bool, Problem | None]:
    """Start a job and follow it. Returns whether Ctrl+C ended that, and the Problem if one did."""
    try:
        start()
        follow()
    except KeyboardInterrupt:
        return True, None
    except Problem as problem:
        return False, problem
    return False, None


def conclude(
    result: Outcome, failure: Problem | None, interrupted: bool, *save_failures: str | None
) -> Outcome:
    """Return the result, or raise what went wrong with the result attached, so that it is never lost."""
    unsaved = " ".join(filter(None, save_failures))
    ending: Problem | Interrupted
    if failure:
        ending = (BadInput if isinstance(failure, BadInput) else Problem)(f"{failure} {unsaved}".rstrip())
    elif interrupted:
        ending = Interrupted(unsaved)
    elif unsaved:
        ending = LateProblem(unsaved)
    else:
        return result
    ending.result = result
    raise ending


def off_loop(work: Callable[[], Value]) -> Value:
    """Run work that starts an event loop. It needs its own thread, since the caller's may have a loop."""
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(work).result()
    finally:
        pool.shutdown(wait=False)
