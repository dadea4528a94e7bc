"""A recording folded to its end, as the JSON and the text that its command printed."""

from typing import NamedTuple

from gputop_llm.core.folds.replay import ReplayState
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.recording import Header
from gputop_llm.core.text import one_line, printable
from gputop_llm.reports.bench import bench_json, bench_text
from gputop_llm.reports.fleet import fleet_json
from gputop_llm.reports.formats import Json
from gputop_llm.reports.gpus import sample_json, sample_text
from gputop_llm.reports.race import race_json, race_text
from gputop_llm.reports.run_json import run_json
from gputop_llm.reports.run_text import run_text
from gputop_llm.reports.server import traffic_json
from gputop_llm.reports.tune import tune_json, tune_text


class Part(NamedTuple):
    text: str
    is_output: bool
    """False for figures and remarks, which the command line keeps off stdout."""


def _blank_text(result: Json) -> None:
    """Text that was not recorded is missing, not empty."""
    for key, value in result.items():
        if key in ("text", "prompt") and value == "":
            result[key] = None
        for part in value if isinstance(value, list) else [value]:
            if isinstance(part, dict):
                _blank_text(part)


def _dashboard(sitting: ReplayState) -> Json:
    snapshot, race, bench = sitting.state.snapshot(), sitting.race.snapshot(), sitting.bench.snapshot()
    runs = [*snapshot.runs, *([snapshot.run] if snapshot.run and not snapshot.run.finish_reason else [])]
    return sample_json(snapshot.sample) | {
        "runs": [run_json(Snapshot(), run, True, False) | {"prompt": run.prompt} for run in runs],
        "server": traffic_json(snapshot),
        "fleet": snapshot.fleet and fleet_json(snapshot.fleet, snapshot.sample.t if snapshot.sample else 0),
        "race": race_json(race) if race.lanes else None,
        "bench": bench_json(bench) if bench.start else None,
    }


def replay_json(header: Header, sitting: ReplayState, cut_short: bool) -> Json:
    match header.command:
        case "run":
            snapshot = sitting.state.snapshot()
            interrupted = bool(sitting.ended and sitting.ended.interrupted)
            result = run_json(snapshot, snapshot.latest_run, interrupted, header.explain)
        case "race":
            result = race_json(sitting.race.snapshot())
        case "tune":
            result = tune_json(sitting.tune.snapshot())
        case "bench":
            result = bench_json(sitting.bench.snapshot())
        case _:
            result = _dashboard(sitting)
    if not header.text:
        _blank_text(result)
    return result | {"cut_short": True} if cut_short else result


def replay_parts(header: Header, state: ReplayState, width: int) -> list[Part]:
    snapshot, race, bench = state.state.snapshot(), state.race.snapshot(), state.bench.snapshot()
    parts = [Part(one_line(f"Replay of a {header.command} recorded {header.date}"), False)]
    if header.command == "dashboard" and snapshot.sample:
        parts.append(Part(sample_text(snapshot.sample, width), True))
    for run in snapshot.runs:
        probe = snapshot.probe if run is snapshot.runs[-1] else ()
        parts += [Part(printable(run.answer), True), Part(run_text(run, header.explain, probe, width), False)]
    if snapshot.failure:
        parts.append(Part(printable(f"It failed: {snapshot.failure.message}"), False))
    if race.lanes:
        parts.append(Part(race_text(race), True))
    tune = state.tune.snapshot()
    if tune.best is not None:
        parts.append(Part(tune_text(tune, width), True))
    if tune.failure:
        parts.append(Part(printable(f"gputop-llm: {tune.failure.message}"), False))
    if bench.rows:
        parts.append(Part(bench_text(bench), True))
    if bench.failure:
        parts.append(Part(printable(f"gputop-llm: {bench.failure.message}"), False))
    return parts
