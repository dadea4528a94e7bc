"""Predictions as JSON and as text."""

import textwrap

import msgspec

from gputop_llm.core.fit.prediction import Prediction, Rate
from gputop_llm.core.text import one_line
from gputop_llm.core.units import MISSING, gib, whole
from gputop_llm.reports.formats import aligned
from gputop_llm.reports.words import fit as words
from gputop_llm.reports.words.fit import FitReport

_WIDTH = 80


def _rate_json(name: str, rate: Rate | None) -> dict[str, object]:
    return {
        f"{name}_tok_s": rate and rate.tok_s,
        f"{name}_tok_s_low": rate and rate.low,
        f"{name}_tok_s_high": rate and rate.high,
        f"{name}_bound": rate and rate.bound,
    }


def _row_json(row: Prediction, report: FitReport) -> dict[str, object]:
    return {
        "gpu": row.card.name,
        "count": row.count,
        "quant": row.quant,
        "fits": row.fits,
        **_rate_json("decode", row.decode),
        **_rate_json("prefill", row.prefill),
        "ttft_s": row.ttft_s,
        "engine": row.job.engine,
        "bits_per_weight": row.bits_per_weight,
        "weights_bytes": row.footprint.weights,
        "weight_bytes_per_token": row.weight_bytes_per_token,
        "kv_bytes": row.footprint.kv,
        "buffers_bytes": row.footprint.buffers,
        "available_bytes": round(row.count * row.card.usable_bytes),
        "longest_context": row.longest_context,
        "fewest_cards": row.fewest_cards,
        "power_w": row.watts,
        "price_usd": row.price_usd,
        "price_year": row.card.price_year,
        "tok_s_per_watt": row.tok_s_per_watt,
        "tok_s_per_usd": row.tok_s_per_usd,
        "usd_per_million_tokens": row.usd_per_million(report.tariff),
        "local": row.card.is_local,
        "calibrated_by": row.calibrated_by,
        "notes": list(row.notes),
    }


def _pairs(report: FitReport) -> list[tuple[Prediction, Prediction]]:
    """The two cards' rows for each format, if exactly two choices of cards were asked for."""
    half = len(report.rows) // 2
    two = len({row.label for row in report.rows}) == 2
    return list(zip(report.rows[:half], report.rows[half:], strict=True)) if two else []


def fit_json(report: FitReport) -> dict[str, object]:
    job = {key: getattr(report.job, key) for key in ("context", "batch", "kv", "tensor_parallel")}
    pairs = _pairs(report)
    return {
        "kind": "fit",
        "predicted": True,
        "model": {
            "name": report.model,
            "parameters": report.parameters,
            "active_parameters": report.active_parameters,
            "count_caveat": report.count_caveat,
        },
        **job,
        "tariff": msgspec.to_builtins(report.tariff),
        "rows": [_row_json(row, report) for row in report.rows],
        "comparison": [{"quant": pair[0].quant, "what_matters": words.what_matters(*pair)} for pair in pairs],
        "cards": [msgspec.to_builtins(row.card) for row in pairs[0]] if pairs else [],
        "notes": list(report.notes),
    }


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(one_line(text), _WIDTH, break_on_hyphens=False)


def _chart(report: FitReport) -> list[str]:
    rows = report.ranked
    table = [
        [
            report.label(row),
            words.rate_text(row.decode),
            words.range_text(row.decode),
            row.decode.bound if row.decode else MISSING,
        ]
        for row in rows
    ]
    header, *lines = aligned([["Decode", "tok/s", "range", "limit"], *table])
    room = max(10, _WIDTH - len(header) - 2)
    top = max((row.decode.high for row in rows if row.decode), default=1)

    def bar(row: Prediction) -> str:
        if row.decode is None:
            return "" if row.fits else words.misfit_text(row)
        return words.bar_text(row.decode, top, room, "=~|")

    return [header, *(f"{line}  {bar(row)}".rstrip() for line, row in zip(lines, rows, strict=True))]


def _tables(report: FitReport) -> list[list[list[str]]]:
    """Prefill, memory and cost, each with its headings first."""
    rows, tariff = report.ranked, report.tariff
    running = [row for row in rows if row.decode]
    prefill = [["Prefill", "tok/s", "range", "limit", "first token"]] + [
        [
            report.label(row),
            words.rate_text(row.prefill),
            words.range_text(row.prefill),
            row.prefill.bound,
            words.ttft_text(row),
        ]
        for row in running
        if row.prefill
    ]
    memory = [["Memory, GiB", "fits", "weights", "KV", "buffers", "of", "max ctx", "cards"]] + [
        [
            report.label(row), "yes" if row.fits else "NO", gib(row.footprint.weights), gib(row.footprint.kv),
            f"~{gib(row.footprint.buffers)}", gib(row.count * row.card.usable_bytes),
            whole(row.longest_context), whole(row.fewest_cards),
        ]
        for row in rows
    ]  # fmt: skip
    cost = [["Cost", "price", "tok/s per $", "per W", "$ per Mtok"]] + [
        [
            report.label(row),
            words.price_text(row),
            *map(words.about, (row.tok_s_per_usd, row.tok_s_per_watt, row.usd_per_million(tariff))),
        ]
        for row in running
    ]
    return [table for table in (prefill, memory, cost) if len(table) > 1]


def _notes(report: FitReport) -> list[str]:
    notes = ["Speeds are over all streams, for a run that fills the context from empty."]
    if any(row.decode for row in report.rows):
        notes.append(words.tariff_text(report.tariff))
    if any(row.card.is_local for row in report.rows):
        notes.append("* is this machine's own.")
    labels_by_note: dict[str, list[str]] = {}
    for row in report.ranked:
        for note in words.row_notes(row):
            labels_by_note.setdefault(note, []).append(report.label(row))
    for note, labels in labels_by_note.items():
        whose = ", ".join(labels) if len(labels) <= 8 else f"{len(labels)} rows"
        notes.append(f"{whose}: {note}")
    return [*notes, *(note for note in report.notes if note != report.count_caveat)]


def fit_text(report: FitReport) -> str:
    parts = [_wrapped(f"PREDICTED, not measured: {words.job_text(report)}")]
    if report.count_caveat:
        parts.append(_wrapped(report.count_caveat))
    parts.append(_chart(report))
    parts += map(aligned, _tables(report))
    pairs = _pairs(report)
    if pairs:
        parts.append(aligned(words.side_by_side(*pairs[0])[:-2]))
    for pair in pairs:
        parts.append(_wrapped(f"At {pair[0].quant}: {' '.join(words.what_matters(*pair))}"))
    parts.append([line for note in _notes(report) for line in _wrapped(note)])
    return "\n\n".join("\n".join(part) for part in parts)
