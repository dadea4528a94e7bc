"""The bench screen's panels."""

from collections.abc import Callable
from functools import partial

from rich.text import Text

from gputop_llm.core.folds.bench import NOT_RUN, BenchSnapshot
from gputop_llm.core.folds.bench_row import Row
from gputop_llm.core.text import one_line
from gputop_llm.core.units import MISSING, clock, duration, number
from gputop_llm.reports.words import bench as report
from gputop_llm.tui import look
from gputop_llm.tui.look import COLOURS, LETTERS, Spans, muted
from gputop_llm.tui.panels.plot import LogCanvas
from gputop_llm.tui.widgets.panel import Draw, Drawing

# On a narrow screen the table gives these up, in this order; the full report has them all.
_DISPENSABLE = (
    "torch", "pp/stream", "TTFT p99", "ITL p95", "TTFT p95", "W", "ITL p99", "pp bound", "J/tok", "server's",
    "memory", "req/s", "ITL", "good/s", "stream", "TTFT", "bound", "prefill", "depth", "out",
)  # fmt: skip


def header(bench: BenchSnapshot, width: int, height: int) -> Drawing:
    title = Text.assemble(("Bench  ", f"bold {look.ACCENT}"), (one_line(report.headline(bench)), "bold"))
    ending = "stopped" if bench.stopped else "failed" if bench.failure else "finished"
    state = muted(
        clock(bench.elapsed_s)
        if bench.running or not bench.start
        else f"{ending} in {clock(bench.elapsed_s)}"
    )
    return Drawing([look.spread(title, state, width)])


def progress(bench: BenchSnapshot, width: int, height: int) -> Drawing:
    if not bench.running:
        return Drawing([])
    share = bench.progress.fraction if bench.progress else None
    if bench.left_s is not None and bench.elapsed_s > 0:
        share = bench.elapsed_s / (bench.elapsed_s + bench.left_s)
    stage = f"  {bench.progress.stage.lower()}" if bench.progress and bench.current is not None else ""
    left = Text.assemble(one_line(report.doing(bench)), muted(stage))
    right = Text.assemble(look.bar(share, width // 6, look.GOOD), f" {report.time_left(bench):>10}")
    return Drawing([look.spread(left, right, width)])


def _mark(bench: BenchSnapshot, position: int) -> Text:
    row = bench.rows[position]
    if row.error and row.error != NOT_RUN:
        return Text("x", f"bold {look.BAD}")
    if position == bench.current:
        return Text(">", f"bold {look.GOOD}")
    return Text("!", f"bold {COLOURS['overhead']}") if row.warnings else Text(" ")


def _table_lines(bench: BenchSnapshot, width: int, only: tuple[str, ...] | None = None) -> list[Text]:
    texts = {"#": [str(n + 1) for n in range(len(bench.rows))]} | report.table(bench.rows, only)
    sizes = {name: max(map(len, (name, *cells))) for name, cells in texts.items()}

    def spare() -> int:
        return width - sum(size + 2 for size in sizes.values()) + 1

    measured = any(row.repeats for row in bench.rows)
    # A column with no figure in it is the first to go.
    for name in sorted(_DISPENSABLE, key=lambda name: not measured or set(texts.get(name, "")) != {MISSING}):
        if spare() < 0:
            sizes.pop(name, None)
    gap = " " * (2 + max(-1, min(1, spare() // len(sizes))))
    lines = [muted(" " + gap.join(name.rjust(size) for name, size in sizes.items()))]
    for position, row in enumerate(bench.rows):
        styles = {
            "#": look.MUTED,
            "decode": "bold",
            "bound": COLOURS[row.decode.phase.verdict.bound],
            "pp bound": COLOURS[row.prefill.phase.verdict.bound],
        }
        cells = (
            Text(texts[name][position].rjust(size), styles.get(name, "") if row.repeats else look.MUTED)
            for name, size in sizes.items()
        )
        lines.append(Text.assemble(_mark(bench, position), Text(gap).join(cells)))
    return lines


def table(bench: BenchSnapshot, width: int, height: int) -> Drawing:
    """Never more than `height` lines, and always the cell being measured."""
    title = Text.assemble("Cells", muted("  tok/s of all streams ± spread; ! warning, x failed"))
    if not bench.rows:
        return Drawing([muted("Listed once the model is loaded.")], title)
    top, *lines = _table_lines(bench, width)
    room = max(1, height - 1)
    start = max(0, min((bench.current or 0) - room + 2, len(lines) - room, bench.current or 0))
    if room < len(lines):
        title = Text.assemble(f"Cells {start + 1} to {start + room} of {len(lines)}", muted("  F5 shows all"))
    return Drawing([top, *lines[start : start + room]], title)


def _part(name: str, bench: BenchSnapshot, width: int, height: int) -> Drawing:
    return Drawing(_table_lines(bench, width, report.PARTS[name]), name)


PARTS: list[Draw[BenchSnapshot]] = [partial(_part, name) for name in report.PARTS]


def setup(bench: BenchSnapshot, width: int, height: int) -> Drawing:
    rows = [(name.replace("_", " "), report.setting_text(v)) for name, v in report.setup(bench).items() if v]
    return Drawing(look.named_rows(rows, width, 17), "Set-up")


def sentences(bench: BenchSnapshot, width: int, height: int) -> Drawing:
    failed = bench.failure or any(row.error not in (None, NOT_RUN) for row in bench.rows)
    remarks = [
        line
        for position, text in enumerate(report.remarks(bench))
        for line in look.wrap(text, width, look.BAD if failed and not position else look.MUTED)
    ]
    lines = [line for sentence in report.conclusion(bench) for line in look.wrap(sentence, width)]
    lines = remarks + lines if failed else lines + remarks
    return Drawing(lines or [muted("Drawn as the cells finish.")], "Conclusion")


def _curve(
    rows: list[Row], x: Callable[[Row], float], name: Callable[[Row], str], tick: Callable[[float], str],
    width: int, height: int,
) -> list[Text | Spans]:  # fmt: skip
    """Decode tok/s, with a bar of one standard deviation each way."""
    points = [(x(row), row.decode.total.value or 1, row.decode.total.stdev or 0) for row in rows]
    xs, rates = [x for x, _, _ in points], [rate for _, rate, _ in points]
    # At least a factor of two up, or noise would look like a slope.
    top = max(rate + error for _, rate, error in points) * 1.1
    right = max(xs) * max(1.3, (max(xs) / min(xs)) ** 0.25)
    canvas = LogCanvas(width, height, (min(xs) / 1.1, right), (min(min(rates) / 1.2, top / 2), top))
    canvas.line([(x, rate) for x, rate, _ in points], look.TRACK)
    for across, rate, error in points:
        canvas.line([(across, max(rate / 2, rate - error)), (across, rate + error)], look.MUTED)
    for row, (across, rate, _) in zip(rows, points, strict=True):
        bound = row.decode.phase.verdict.bound
        canvas.mark(
            across,
            rate,
            f"{'●' if bound == 'unknown' else LETTERS[bound]}{name(row)}",
            f"bold {COLOURS[bound]}",
        )
    return canvas.lines({x: tick(x) for x in xs}, {rate: number(rate) for rate in sorted(rates)})


def throughput(bench: BenchSnapshot, width: int, height: int) -> Drawing:
    title = Text.assemble("Batch", muted("  tok/s by time per token"))
    rows = [row for row in next(iter(report.load_curves(bench.rows)), []) if row.decode.per_stream.value]
    if len(rows) < 2:
        return Drawing([muted("Needs two batch sizes.")], title)
    turn = report.turning_point(rows)
    lines = _curve(
        rows, lambda row: 1 / (row.decode.per_stream.value or 1),
        lambda row: f"{row.cell.rate or row.cell.batch:g}",
        lambda seconds: duration(seconds).replace(" ", ""), width, height - bool(turn),
    )  # fmt: skip
    turns = [Text(f"compute-bound from {report.load_name(turn.cell)}", COLOURS["compute"])] if turn else []
    return Drawing([*lines, *turns], title)


def depth(bench: BenchSnapshot, width: int, height: int) -> Drawing:
    title = Text.assemble("Depth", muted("  tok/s by context"))
    rows = next(iter(report.curves(bench.rows, "depth")), [])
    if len(rows) < 2:
        return Drawing([muted("Needs two depths.")], title)
    lines = _curve(
        rows,
        lambda row: max(1, row.cell.depth + row.cell.prompt_tokens),
        lambda row: "",
        "{:,.0f}".format,
        width,
        height,
    )
    return Drawing(lines, title)
