"""The page of a recording: that of its command, or for a dashboard, everything that it did."""

from gputop_llm.core.folds.replay import ReplayState
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.recording import Header
from gputop_llm.core.units import counted
from gputop_llm.reports.html.bench import bench_page
from gputop_llm.reports.html.blocks import Page, Section, sentences
from gputop_llm.reports.html.race import race_page
from gputop_llm.reports.html.run import failure_without_text, readings_section, run_page
from gputop_llm.reports.html.tune import tune_page


def _as_sections(name: str, page: Page) -> list[Section]:
    opening = Section(f"{name}: {page.title}", [sentences(page.subtitle, *page.cautions, *page.lead)])
    return [opening, *(Section(f"{name}: {title}", blocks) for title, blocks in page.sections)]


def _dashboard_page(state: ReplayState, text: bool) -> Page:
    snapshot, race, bench = state.state.snapshot(), state.race.snapshot(), state.bench.snapshot()
    unfinished = [snapshot.run] if snapshot.run and not snapshot.run.finish_reason else []
    runs, pages = [*snapshot.runs, *unfinished], {}
    for run in runs:
        alone = Snapshot(run=run, probe=snapshot.probe if run is runs[-1] else ())
        pages[f"Run {run.number}"] = run_page(alone, text)
    held = [counted(len(runs), "run")]
    if race.lanes:
        pages["Race"] = race_page(race, text)
        held.append("its last race")
    if bench.rows:
        pages["Bench"] = bench_page(bench)
        held.append("its last bench")
    failure = snapshot.failure if text else failure_without_text(snapshot.failure)
    sections = [section for name, page in pages.items() for section in _as_sections(name, page)]
    return Page(
        "Recording",
        ", ".join(dict.fromkeys(page.title for page in pages.values()))
        or snapshot.scope.devices
        or "Dashboard",
        f"A dashboard, with {', '.join(held)}",
        sections=[readings_section(snapshot), *sections],
        cautions=[f"It failed: {failure.message}"] if failure else [],
    )


def replay_page(header: Header, state: ReplayState, text: bool) -> Page:
    match header.command:
        case "run":
            return run_page(state.state.snapshot(), text)
        case "race":
            return race_page(state.race.snapshot(), text)
        case "bench":
            return bench_page(state.bench.snapshot())
        case "tune":
            return tune_page(state.tune.snapshot())
    return _dashboard_page(state, text)
