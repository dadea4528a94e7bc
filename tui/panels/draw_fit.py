"""The fit screen's panels. A prediction is drawn dashed and with a `~`, as nothing measured is."""

from typing import NamedTuple

from rich.text import Text

from gputop_llm.core.fit.prediction import Prediction
from gputop_llm.core.text import one_line
from gputop_llm.reports.words import fit as words
from gputop_llm.reports.words.fit import FitReport
from gputop_llm.reports.words.fit_answer import answer
from gputop_llm.tui import look
from gputop_llm.tui.look import COLOURS, LETTERS, MUTED, cell, muted
from gputop_llm.tui.widgets.panel import Drawing


class FitView(NamedTuple):
    report: FitReport | None = None
    error: str | None = None
    selected: int = 0
    pinned: tuple[str, str] | None = None
    """The label and the format of the row that the selected one is compared with."""
    input_notes: tuple[str, ...] = ()
    """How something typed was read, where that may surprise."""

    @property
    def row(self) -> Prediction | None:
        rows = self.report.ranked if self.report else []
        return rows[min(self.selected, len(rows) - 1)] if rows else None

    @property
    def rival(self) -> Prediction | None:
        rows = self.report.ranked if self.report and self.pinned else ()
        return next((row for row in rows if (row.label, row.quant) == self.pinned), None)


def header(view: FitView, width: int, height: int) -> Drawing:
    about = one_line(words.job_text(view.report)) if view.report else ""
    title = Text.assemble(("Fit  ", f"bold {look.ACCENT}"), (about, "bold"))
    return Drawing([look.spread(title, Text(" PREDICTED ", f"bold reverse {COLOURS['overhead']}"), width)])


def _bar(row: Prediction, top: float, width: int) -> Text:
    if row.offload:
        return cell(muted(f"part in RAM; whole, it {words.misfit_text(row)}"), width)
    if row.decode is None:
        return cell(
            Text(words.misfit_text(row), look.BAD) if not row.fits else muted("fits; not measured yet"), width
        )
    return cell(Text(words.bar_text(row.decode, top, width, "╍┄●"), COLOURS[row.decode.bound]), width)


def _cost_cell(report: FitReport, row: Prediction, width: int) -> str:
    if report.is_search and report.model:
        return f"{words.price_text(row):>16}" if width >= 60 else ""
    return f"{words.about(row.usd_per_million(report.tariff)):>7} $/Mtok" if width >= 90 else ""


def _opening(view: FitView, report: FitReport, width: int, height: int) -> list[Text]:
    """Notes on the input, and the answer, in at most half of the panel."""
    notes = [line for note in view.input_notes for line in look.wrap(one_line(note), width, look.BAD)]
    lines = [*notes, *look.wrap(one_line(answer(report)), width, "bold")]
    return lines[: max(1, height // 2)] if report.rows else lines


def chart(view: FitView, width: int, height: int) -> Drawing:
    title = Text.assemble("Decode tok/s", muted("  ● predicted, ┄ its range; * this machine's"))
    report = view.report
    if view.error or report is None:
        return Drawing(
            look.wrap(view.error, width, look.BAD) if view.error else [muted("Reading the model's header.")],
            title,
        )
    rows, chosen, rival = report.ranked, view.row, view.rival
    lines = _opening(view, report, width, height)
    if not rows:
        return Drawing(lines, title)
    height = max(1, height - len(lines))
    top = max((row.decode.high for row in rows if row.decode), default=1)
    name_width = min(width * 2 // 5, max(len(report.label(row)) for row in rows))
    start = max(0, min(min(view.selected, len(rows) - 1) - height // 2, len(rows) - height))
    for row in rows[start : start + height]:
        decode = words.best_decode(row)
        bound = decode.bound if decode else None
        figures = Text.assemble(
            (f"{words.rate_text(decode):>7} ", "bold"), (LETTERS[bound], COLOURS[bound]),
            muted(f" {words.range_text(decode):<11}" if width >= 60 else " "),
        )  # fmt: skip
        cost = muted(_cost_cell(report, row, width))
        name = Text(
            one_line(report.label(row)), "bold reverse" if row is chosen else "" if row.fits else MUTED
        )
        room = max(1, width - name_width - 1 - figures.cell_len - cost.cell_len)
        mark = Text(">" if row is chosen else "+" if row is rival else " ", f"bold {look.ACCENT}")
        lines.append(Text.assemble(mark, cell(name, name_width), figures, _bar(row, top, room), cost))
    return Drawing(lines, title)


def details(view: FitView, width: int, height: int) -> Drawing:
    row, report = view.row, view.report
    if row is None or report is None or view.error:
        return Drawing([])
    rows = [("caution", report.count_caveat)] if report.count_caveat else []
    rows += words.details(row, report.tariff)
    rows += [("note", note) for note in report.notes if note != report.count_caveat]
    if row.offload and report.host:
        rows.append(("basis", words.host_text(report.host)))
    if height > 12:
        rows.append(("basis", words.tariff_text(report.tariff)))
    title = Text.assemble(
        (one_line(report.label(row)), f"bold {look.TEXT}"),
        ("  fits", look.GOOD) if row.fits else ("  does not fit", look.BAD),
    )
    return Drawing(look.named_rows(rows, width, 8), title)


def comparison(view: FitView, width: int, height: int) -> Drawing:
    row, rival = view.row, view.rival
    if row is None or rival is None or row is rival:
        return Drawing(
            look.wrap("Press Enter on one card, then on another, to compare them.", width, MUTED),
            "Comparison",
        )
    column = min(26, (width - 16) // 2)
    lines = [
        Text.assemble(
            cell(muted(name), 16),
            *(cell(Text(one_line(text), "" if position else "bold"), column, right=True) for text in texts),
        )
        for position, (name, *texts) in enumerate(words.side_by_side(rival, row))
    ]
    return Drawing(
        [*look.wrap(" ".join(words.what_matters(rival, row)), width), Text(), *lines], "Comparison"
    )
