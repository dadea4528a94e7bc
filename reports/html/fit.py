"""The page of a prediction."""

from gputop_llm.core.fit.choice import Choice
from gputop_llm.core.units import MISSING, gib
from gputop_llm.reports.fit_tables import fit_notes, fit_tables
from gputop_llm.reports.html.blocks import Block, Columns, Facts, Page, Section, Table, sentences
from gputop_llm.reports.html.charts import Axis, Bar, Bars, Plot, Series, bars, plot, series_tone
from gputop_llm.reports.words import fit as words
from gputop_llm.reports.words.fit import FitReport
from gputop_llm.reports.words.fit_answer import answer, compared_pairs

_MOST_DETAILED = 4
_MOST_CURVES = 6


def _decode_bar(report: FitReport, row: Choice) -> Bar:
    rate = words.best_decode(row)
    if rate is None:
        return Bar(report.label(row), None, MISSING if row.fits else words.misfit_text(row))
    limit = "partly in RAM" if row.offload else rate.bound
    text = f"{words.rate_text(rate)} ({words.range_text(rate)}), {limit}"
    return Bar(
        report.label(row), rate.tok_s, text, "warn" if row.offload else rate.bound, rate.low, rate.high
    )


def _memory(report: FitReport) -> Bars | None:
    rows = []
    for row in report.ranked:
        needed, held = row.footprint.total, row.count * row.card.usable_bytes
        text = f"~{gib(needed)} of {gib(held)} GiB" + ", does not fit" * (not row.fits)
        share = min(needed / held, 2) if held > 0 else None
        rows.append(Bar(report.label(row), share, text, "accent" if row.fits else "bad"))
    return bars(
        "Memory needed",
        rows,
        mark=1,
        note="The dashed line is what the cards hold. No bar goes past twice that.",
    )


def _streams(report: FitReport) -> list[Plot | None]:
    served = [(row, row.serving.by_batch) for row in report.ranked if row.serving and row.serving.by_batch]
    plots = []
    for title, each in (("Predicted over all streams", False), ("Predicted for one stream", True)):
        series = [
            Series(
                report.label(row),
                [(rate.streams, rate.stream_tok_s if each else rate.total_tok_s) for rate in rates],
                series_tone(index),
            )
            for index, (row, rates) in enumerate(served[:_MOST_CURVES])
        ]
        plots.append(plot(title, Axis("streams", log=True), Axis("~tok/s"), series))
    return plots


def _comparison(report: FitReport) -> list[Block | None]:
    pairs = compared_pairs(report)
    if not pairs:
        return []
    return [
        sentences(*(f"At {pair[0].quant}: {' '.join(words.what_matters(*pair))}" for pair in pairs)),
        Table(words.side_by_side(*pairs[0])[:-2]),
    ]


def fit_page(report: FitReport) -> Page:
    rows = (_decode_bar(report, row) for row in report.ranked)
    note = "Whiskers are the predicted range. The last word names what limits the rate."
    details = [
        Facts(words.details(row, report.tariff), report.label(row)) for row in report.ranked[:_MOST_DETAILED]
    ]
    sections = [
        Section("Speed", [bars("Predicted decode, tok/s", rows, note=note), Columns(_streams(report))]),
        Section("Memory", [_memory(report)]),
        Section("Side by side", _comparison(report)),
        Section("Figures", [Table(table) for table in fit_tables(report) if len(table) > 1]),
        Section(
            "In detail" if len(details) == len(report.rows) else "The first in detail", [Columns(details)]
        ),
        Section("What this assumes", [sentences(*fit_notes(report))]),
    ]
    return Page(
        "Prediction",
        report.model or "Which models run",
        words.job_text(report),
        [answer(report)],
        sections=sections,
        cautions=["PREDICTED, not measured."],
    )
