"""The content of each command's exports, by suffix. A format's code loads only when it is asked for."""

from typing import TYPE_CHECKING

from gputop_llm.reports.formats import json_text
from gputop_llm.store.provenance import now_text, program_version

if TYPE_CHECKING:
    from gputop_llm.core.comparison import Result as Measured
    from gputop_llm.core.folds.bench import BenchSnapshot
    from gputop_llm.core.folds.race import RaceSnapshot
    from gputop_llm.core.folds.state import Snapshot
    from gputop_llm.core.folds.tune import TuneSnapshot
    from gputop_llm.reports.html.blocks import Page
    from gputop_llm.reports.words.demo import Programme
    from gputop_llm.reports.words.fit import FitReport
    from gputop_llm.results.base import Result

PAGE = ".html"


def page_file(page: "Page", origin: str | None = None) -> str:
    from gputop_llm.reports.html.render import render

    return render(page._replace(origin=origin or f"Made by gputop-llm {program_version()} at {now_text()}."))


def json_file(result: "Result") -> str:
    return json_text(result.to_dict()) + "\n"


def run_export(result: "Result", snapshot: "Snapshot", text: bool, suffix: str) -> str:
    if suffix != PAGE:
        return json_file(result)
    from gputop_llm.reports.html.run import run_page

    return page_file(run_page(snapshot, text))


def race_page_file(race: "RaceSnapshot", text: bool, programme: "Programme | None") -> str:
    from gputop_llm.reports.html.race import race_page

    return page_file(race_page(race, text, programme))


def bench_export(bench: "BenchSnapshot", suffix: str) -> str:
    if suffix != PAGE:
        from gputop_llm.reports.bench import bench_file

        return bench_file(bench, suffix)
    from gputop_llm.reports.html.bench import bench_page

    return page_file(bench_page(bench))


def tune_export(tune: "TuneSnapshot", suffix: str) -> str:
    if suffix != PAGE:
        from gputop_llm.reports.tune import tune_file

        return tune_file(tune, suffix)
    from gputop_llm.reports.html.tune import tune_page

    return page_file(tune_page(tune))


def fit_export(result: "Result", report: "FitReport", suffix: str) -> str:
    if suffix != PAGE:
        return json_file(result)
    from gputop_llm.reports.html.fit import fit_page

    return page_file(fit_page(report))


def compare_export(
    result: "Result",
    sides: "tuple[Measured, Measured]",
    names: tuple[str, str],
    least: float | None,
    suffix: str,
) -> str:
    if suffix != PAGE:
        return json_file(result)
    from gputop_llm.reports.html.compare import compare_page

    return page_file(compare_page(*sides, least, names))
