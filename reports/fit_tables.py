"""Predictions as text: the answer, then tables that fit 80 columns, then notes."""

import textwrap

from gputop_llm.core.fit.choice import Choice
from gputop_llm.core.fit.estimate import CHUNK
from gputop_llm.core.text import one_line
from gputop_llm.core.units import MISSING, gib, whole
from gputop_llm.reports.formats import aligned
from gputop_llm.reports.words import fit as words
from gputop_llm.reports.words.fit import FitReport, about
from gputop_llm.reports.words.fit_answer import answer, compared_pairs

Table = list[list[str]]
"""The headings, then the rows. Each starts with its label."""

_WIDTH = 80
_LONGEST_CHART_LABEL = 34
_MOST_CURVES, _MOST_NAMED = 2, 8


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(one_line(text), _WIDTH, break_on_hyphens=False)


def _beside(labels: list[str], lines: list[str], room: int) -> list[str]:
    """Each line after its label. A label that needs more than `room` stands on a line of its own."""
    width = max((len(label) for label in labels if len(label) <= room), default=0)
    result = []
    for label, line in zip(labels, lines, strict=True):
        if len(label) > width:
            result += _wrapped(label)
        result.append(f"{label if len(label) <= width else '':<{width}}  {line}".rstrip())
    return result


def _laid_out(table: Table) -> list[str]:
    lines = aligned([row[1:] for row in table], 0)
    return _beside([row[0] for row in table], lines, _WIDTH - 2 - max(map(len, lines)))


def _chart(report: FitReport) -> list[str]:
    """Those that fit, with a bar each, then the others. A search leaves its offloads to their own table."""
    rows = [row for row in report.ranked if not (row.offload and report.is_search)]
    labels = ["Decode", *map(report.label, rows)]
    figures = [
        [words.rate_text(rate), words.range_text(rate), rate.bound if rate else MISSING]
        for rate in map(words.best_decode, rows)
    ]
    header, *lines = aligned([["tok/s", "range", "limit"], *figures], 0)
    label_width = max(len(label) for label in labels if len(label) <= _LONGEST_CHART_LABEL)
    room = _WIDTH - label_width - 2
    top = max((row.decode.high for row in rows if row.decode), default=1)

    def text(row: Choice, line: str) -> str:
        if row.decode:
            return f"{line}  {words.bar_text(row.decode, top, max(1, room - len(header) - 2), '=~|')}"
        if row.offload:
            return f"{line}  partly in RAM"
        return line if row.fits else textwrap.shorten(words.misfit_text(row), room, placeholder=" ...")

    return _beside(labels, [header, *map(text, rows, lines)], label_width) if rows else []


def _sets(report: FitReport) -> Table:
    return [["Cards", "price", "copies", "tok/s each", "range", "in all"]] + [
        [
            report.label(row) + (" and RAM" if row.offload else ""), words.price_text(row),
            whole(row.replicas), words.rate_text(words.per_stream(row)),
            words.range_text(words.per_stream(row)), words.rate_text(words.best_decode(row)),
        ]
        for row in report.ranked
    ]  # fmt: skip


def _offloads(report: FitReport) -> Table:
    return [["Partly in RAM", "llama.cpp's flags", "decode", "prefill", "RAM GiB"]] + [
        [
            report.label(row), row.offload.layout.flags, words.rate_text(row.offload.decode),
            words.rate_text(row.offload.prefill), gib(row.offload.ram_bytes),
        ]
        for row in report.ranked
        if row.offload
    ]  # fmt: skip


def _serving(report: FitReport) -> Table:
    table = [["Serving", "cache GiB", "most streams", "then tok/s", "each"]]
    for row in report.ranked:
        if row.serving and row.serving.by_batch:
            serving, last = row.serving, row.serving.by_batch[-1]
            rates = (
                (last.total_tok_s, last.stream_tok_s)
                if last.streams == serving.most_streams
                else (None, None)
            )
            sizes = (f"~{gib(serving.cache_bytes)}", f"~{serving.most_streams:,}")
            table.append([report.label(row), *sizes, *map(about, rates)])
    return table


def _curves(report: FitReport) -> list[Table]:
    """The rates as the batch grows, for the first rows."""
    served = [(row, row.serving) for row in report.ranked if row.serving and row.serving.by_batch]
    return [
        [[f"Streams on {report.label(row)}", "tok/s in all", "each"]]
        + [
            [whole(rate.streams), about(rate.total_tok_s), about(rate.stream_tok_s)]
            for rate in serving.by_batch
        ]
        for row, serving in (served if len(served) <= _MOST_CURVES else served[: bool(report.model)])
    ]


def _prefills(report: FitReport) -> Table:
    return [["Prefill", "tok/s", "range", "limit", "first token"]] + [
        [
            report.label(row), words.rate_text(row.prefill), words.range_text(row.prefill),
            row.prefill.bound, words.ttft_text(row),
        ]
        for row in report.ranked
        if row.prefill
    ]  # fmt: skip


def _memory(report: FitReport) -> Table:
    return [["Memory, GiB", "fits", "weights", "KV", "buffers", "of", "max ctx", "cards"]] + [
        [
            report.label(row), "yes" if row.fits else "NO", gib(row.footprint.weights), gib(row.footprint.kv),
            f"~{gib(row.footprint.buffers)}", gib(row.count * row.card.usable_bytes),
            whole(row.longest_context), whole(row.fewest_cards),
        ]
        for row in report.ranked
        if row.fits or not report.is_search
    ]  # fmt: skip


def _costs(report: FitReport) -> Table:
    return [["Cost", "price", "tok/s per $", "per W", "$ per Mtok"]] + [
        [
            report.label(row),
            words.price_text(row),
            *map(about, (row.tok_s_per_usd, row.tok_s_per_watt, row.usd_per_million(report.tariff))),
        ]
        for row in report.ranked
        if row.decode and report.model
    ]


def fit_tables(report: FitReport) -> list[Table]:
    if report.need and report.model:
        return [_sets(report), _offloads(report), *_curves(report)]
    details = [_prefills(report), _memory(report)]
    details.insert(0 if report.budget_usd is not None else 2, _costs(report))
    return [_offloads(report), _serving(report), *_curves(report), *details]


def _side_by_side(table: Table) -> list[str]:
    column = (_WIDTH - 4 - max(len(row[0]) for row in table)) // 2
    return aligned(
        [[text if len(text) <= column else f"{text[: column - 3]}..." for text in row] for row in table]
    )


def _offload_notes(report: FitReport) -> list[str]:
    offload = next((row.offload for row in report.ranked if row.offload), None)
    if offload is None:
        return []
    notes = [f"Each placement leaves room for this job only, so pass {offload.job_flags} with it."]
    if report.job.batch > 1:
        notes.append("No offloaded batch was measured, and the CPU's arithmetic is assumed.")
    if report.job.chunk <= CHUNK:
        notes.append("Offloaded prefill pays for each chunk, so try --chunk 4096 (llama.cpp's -ub).")
    return notes


def fit_notes(report: FitReport) -> list[str]:
    notes = []
    if any(map(words.best_decode, report.rows)):
        notes.append("Speeds are over all streams, for a run that fills the context from empty.")
    first = report.ranked[0] if report.rows else None
    if first and first.serving and first.fits:
        notes.append(
            f"For {report.label(first)}, start {words.copies_text(first)}, with {first.serving.flags}"
        )
        notes.append("Prefill is roofline only, and the decode rates leave out the time that prompts take.")
    if report.need and report.model and first:
        notes.append("A year marks a launch price, for the cards alone. Those with no price come last.")
    elif report.model and any(row.decode for row in report.rows):
        notes.append(words.tariff_text(report.tariff))
    if report.host and any(row.offload or row.ram_needed for row in report.rows):
        notes.append(f"{words.host_text(report.host)} --ram and --ram-bandwidth change that.")
    notes += _offload_notes(report)
    if any(row.card.is_local for row in report.rows):
        notes.append("* is this machine's own.")
    labels_by_note: dict[str, list[str]] = {}
    for row in report.ranked:
        for note in words.row_notes(row):
            labels_by_note.setdefault(note, []).append(report.label(row))
    for note, labels in labels_by_note.items():
        whose = ", ".join(labels) if len(labels) <= _MOST_NAMED else f"{len(labels)} rows"
        notes.append(f"{whose}: {note}")
    return [*notes, *(note for note in report.notes if note != report.count_caveat)]


def fit_text(report: FitReport) -> str:
    parts = [_wrapped(answer(report)), _wrapped(f"PREDICTED, not measured: {words.job_text(report)}")]
    is_answered = len(report.rows) == 1 and not words.best_decode(report.rows[0])
    if not (report.need and report.model) and not is_answered:
        parts.append(_chart(report))
    parts += (_laid_out(table) for table in fit_tables(report) if len(table) > 1)
    pairs = compared_pairs(report)
    if pairs:
        parts.append(_side_by_side(words.side_by_side(*pairs[0])[:-2]))
    for pair in pairs:
        parts.append(_wrapped(f"At {pair[0].quant}: {' '.join(words.what_matters(*pair))}"))
    parts.append([line for note in fit_notes(report) for line in _wrapped(note)])
    return "\n\n".join("\n".join(part) for part in parts if part)
