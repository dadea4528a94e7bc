"""`gputop_llm.replay`."""

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

from gputop_llm.reports.formats import json_text
from gputop_llm.reports.replay import Part, replay_json, replay_parts
from gputop_llm.requests.defaults import checked
from gputop_llm.requests.values import file_name
from gputop_llm.results.bench import BenchResult
from gputop_llm.results.run import DashboardResult, RaceResult, RunResult
from gputop_llm.store.recording import Recording, folded

AnyResult = RunResult | RaceResult | BenchResult | DashboardResult
_RESULTS: dict[str, type[AnyResult]] = {
    "run": RunResult, "race": RaceResult, "bench": BenchResult, "dashboard": DashboardResult,
}  # fmt: skip


class Replayed(NamedTuple):
    result: AnyResult
    parts: Callable[[int], list[Part]]
    """The plain report at a width."""
    notes: list[str]


def read_recording(name: str) -> Replayed:
    with contextlib.closing(Recording(name)) as recording, recording.refusing_nonsense():
        header = recording.header
        state, cut_short = folded(recording)
        fields = replay_json(header, state, cut_short)
        json_text(fields)  # Refuses a figure that is not finite.

    def parts(width: int) -> list[Part]:
        with recording.refusing_nonsense():
            return replay_parts(header, state, width)

    notes = []
    if cut_short:
        notes.append(f"{name} was cut short, as by a crash. It is replayed up to the cut.")
    if header.partial:
        notes.append(f"{name} lacks its start, which was no longer held when it was saved.")
    result = _RESULTS[header.command](fields, lambda width: "\n".join(part.text for part in parts(width)))
    return Replayed(result, parts, notes)


def replay(file: str | os.PathLike[str]) -> AnyResult:
    """The result of the command that made a recording, computed again from its events."""
    return read_recording(checked("file", file_name, file)).result
