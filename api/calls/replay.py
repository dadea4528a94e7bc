"""`gputop_llm.replay`."""

import contextlib
import os
from collections.abc import Callable
from typing import NamedTuple

from gputop_llm.calls.export_files import PAGE, json_file, page_file
from gputop_llm.calls.outcome import conclude
from gputop_llm.core.folds.replay import ReplayState
from gputop_llm.core.recording import Header
from gputop_llm.reports.formats import json_text
from gputop_llm.reports.replay import Part, replay_json, replay_parts
from gputop_llm.requests.common import FileNames
from gputop_llm.requests.defaults import checked, stored_defaults
from gputop_llm.requests.exports import checked_exports
from gputop_llm.requests.values import file_name, switch
from gputop_llm.results.bench import BenchResult
from gputop_llm.results.run import DashboardResult, RaceResult, RunResult
from gputop_llm.results.tune import TuneResult
from gputop_llm.store.exports import write_exports
from gputop_llm.store.recording import Recording, folded

AnyResult = RunResult | RaceResult | BenchResult | TuneResult | DashboardResult
_RESULTS: dict[str, type[AnyResult]] = {
    "run": RunResult, "race": RaceResult, "bench": BenchResult, "dashboard": DashboardResult,
    "tune": TuneResult,
}  # fmt: skip


class Replayed(NamedTuple):
    result: AnyResult
    parts: Callable[[int], list[Part]]
    """The plain report at a width."""
    notes: list[str]
    unsaved: str | None = None
    """Which exports could not be written, and why."""


def _page(header: Header, state: ReplayState, notes: list[str], text: bool) -> str:
    from gputop_llm.reports.html.replay import replay_page

    page = replay_page(header, state, text and header.text)
    origin = f"Recorded by gputop-llm {header.program_version} at {header.date}."
    return page_file(page._replace(cautions=[*notes, *page.cautions]), origin)


def read_recording(name: str, export: FileNames | None = None, no_text: bool | None = None) -> Replayed:
    """With `no_text`, which the settings decide if it is None, a page holds no prompt or answer."""
    paths = checked_exports(export)
    if paths and no_text is None:
        no_text = bool(stored_defaults({"no_text": switch}).get("no_text"))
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

    def content(suffix: str) -> str:
        return _page(header, state, notes, not no_text) if suffix == PAGE else json_file(result)

    return Replayed(result, parts, notes, write_exports(paths, content))


def replay(file: str | os.PathLike[str], *, export: FileNames = (), no_text: bool | None = None) -> AnyResult:
    """The result of the command that made a recording, computed again from its events."""
    hidden = None if no_text is None else checked("no_text", switch, no_text)
    replayed = read_recording(checked("file", file_name, file), export, hidden)
    return conclude(replayed.result, None, False, replayed.unsaved)
