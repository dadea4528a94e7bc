"""Asking a running server about itself, with no generation."""

from functools import partial

from msgspec.structs import replace

from gputop_llm.calls.outcome import EventQueue
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load, Settings
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.reports.gpus import sample_json
from gputop_llm.reports.server import traffic_json, traffic_text
from gputop_llm.results.gpus import GpusResult
from gputop_llm.runtime.base import MEASURING_INTERVAL_S
from gputop_llm.runtime.chat import ChatSession


def look_at_server(load: Load, api_key: str | None, awaited: type, times: int = 1) -> Snapshot:
    """Connect, and return the state once the awaited event has come that many times."""
    events = EventQueue()
    with ChatSession(load, Settings(), MEASURING_INTERVAL_S, events.put, api_key=api_key) as session:
        session.load(load.model)
        for _ in range(times):
            event = events.follow_until(awaited, ev.Failed)
            if isinstance(event, ev.Failed):
                raise (BadInput if event.bad_input else Problem)(event.message)
            if isinstance(event, ev.Traffic) and event.error:
                raise Problem(event.error)
        return session.snapshot()


def server_traffic(load: Load, api_key: str | None) -> GpusResult:
    """A server's traffic, beside this machine's GPUs. A rate takes two looks at the counters."""
    watching = replace(load, server=replace(load.server, watch="once"))
    snapshot = look_at_server(watching, api_key, ev.Traffic, times=2)
    fields = sample_json(snapshot.sample) | {"server": traffic_json(snapshot)}
    return GpusResult(fields, partial(traffic_text, snapshot))
