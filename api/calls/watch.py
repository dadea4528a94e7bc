"""`gputop_llm.watch`."""

from collections.abc import Iterator
from contextlib import contextmanager

from gputop_llm.calls.outcome import as_problem, conclude
from gputop_llm.reports.gpus import usage_json, usage_text
from gputop_llm.requests.defaults import checked
from gputop_llm.requests.values import within
from gputop_llm.results.gpus import WatchResult
from gputop_llm.runtime.watch import WatchSession


@contextmanager
def watch(*, interval: float = 0.2) -> Iterator[WatchResult]:
    """Measure each GPU's energy, power, memory and SM activity while the block runs, whatever runs in it.

    The figures are the whole device's, other processes included. They are complete once the block has ended.
    """
    session = WatchSession(checked("interval", within(float, 0.2, 60), interval))
    seen = WatchResult(lambda: usage_json(session.snapshot()), lambda width: usage_text(session.snapshot()))
    with session:
        yield seen
    conclude(seen, as_problem(session.crash), interrupted=False)
