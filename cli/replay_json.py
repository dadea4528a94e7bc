"""A recording folded to its end, as the JSON that its command printed."""

from gputop_llm.cli.bench_export import bench_json
from gputop_llm.cli.fleet_report import fleet_json
from gputop_llm.cli.gpu_report import sample_json
from gputop_llm.cli.race_export import race_json
from gputop_llm.cli.recording import Header, Recording
from gputop_llm.cli.run_json import Json, run_json
from gputop_llm.cli.server_report import traffic_json
from gputop_llm.core.folds.replay import ReplayState
from gputop_llm.core.folds.state import Snapshot


def folded(recording: Recording) -> tuple[ReplayState, bool]:
    """And whether the recording was cut short."""
    sitting, t = ReplayState(), 0.0
    for event in recording.events():
        sitting.apply(event)
        t = event.t
    if sitting.ended is None:
        sitting.cut(t)
    return sitting, sitting.ended is None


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
        case "bench":
            result = bench_json(sitting.bench.snapshot())
        case _:
            result = _dashboard(sitting)
    if not header.text:
        _blank_text(result)
    return result | {"cut_short": True} if cut_short else result
