"""The page of a bench."""

from typing import Literal

from gputop_llm.core.folds.bench import BenchSnapshot
from gputop_llm.core.folds.bench_row import PhaseResult, Row
from gputop_llm.core.sweep import Limits
from gputop_llm.core.units import counted, duration
from gputop_llm.core.variants import as_flags
from gputop_llm.reports.html.blocks import Block, Columns, Facts, Page, Section, Table, Tile, sentences
from gputop_llm.reports.html.charts import Axis, Bar, Bars, Plot, Series, bars, plot, series_tone
from gputop_llm.reports.words import bench as words
from gputop_llm.reports.words.bench_check import check_text
from gputop_llm.reports.words.explain import evidence, phase_arithmetic, verdict_label

PhaseName = Literal["decode", "prefill"]
Swept = Literal["batch", "rate", "depth"]
_AXIS_TITLES: dict[Swept, str] = {"batch": "batch", "rate": "requests/s offered", "depth": "tokens of depth"}
_MOST_CURVES = 7


def _name(row: Row) -> str:
    return row.cell.label + (f", {as_flags(row.variant)}" if row.variant else "")


def _result(row: Row, phase: PhaseName) -> PhaseResult:
    return row.decode if phase == "decode" else row.prefill


def _rate_text(row: Row, phase: PhaseName) -> str:
    return words.table([row], [phase])[phase][0]


def _rates(rows: tuple[Row, ...], phase: PhaseName) -> Bars | None:
    def bar(number: int, row: Row) -> Bar:
        result = _result(row, phase)
        value, stdev, verdict = result.total.value, result.total.stdev, result.phase.verdict
        ends = (value - stdev, value + stdev) if value and stdev else (None, None)
        limit = "" if verdict.bound == "unknown" else f", {verdict_label(verdict)}"
        text = "failed" if row.error and not value else _rate_text(row, phase) + limit
        return Bar(f"#{number}: {_name(row)}", value, text, verdict.bound, *ends)

    note = "Over all streams. Whiskers are one standard deviation over the repeats."
    return bars(f"{phase.capitalize()}, tok/s", (bar(*pair) for pair in enumerate(rows, 1)), note=note)


def _curves(rows: tuple[Row, ...], swept: Swept) -> list[Plot | None]:
    curves = [curve for curve in words.curves(rows, swept) if len(curve) > 1][:_MOST_CURVES]
    ticks = [getattr(row.cell, swept) for curve in curves for row in curve]
    across = Axis(_AXIS_TITLES[swept], log=swept != "depth", ticks=ticks)

    def series(index: int, curve: list[Row], each: bool) -> Series:
        means = (row.decode.per_stream if each else row.decode.total for row in curve)
        points = [(getattr(row.cell, swept), mean.value) for row, mean in zip(curve, means, strict=True)]
        return Series(
            f"from #{rows.index(curve[0]) + 1}: {_name(curve[0])}", points, series_tone(index), "both"
        )

    titles = {False: "Decode over all streams", True: "Decode of one stream"}
    return [
        plot(titles[each], across, Axis("tok/s"), (series(*pair, each) for pair in enumerate(curves)))
        for each in ([False] if swept == "depth" else [False, True])
    ]


def _tiles(rows: tuple[Row, ...]) -> list[Tile]:
    tiles = []
    phases: tuple[PhaseName, ...] = ("decode", "prefill")
    for phase in phases:
        rates = [_result(row, phase).total.value or 0 for row in rows]
        if any(rates):
            index = rates.index(max(rates))
            verdict = _result(rows[index], phase).phase.verdict
            rate, _, spread = _rate_text(rows[index], phase).partition(" ")
            name = f"Fastest {phase}, #{index + 1}"
            tiles.append(Tile(name, rate, f"{spread} tok/s", verdict_label(verdict), verdict.bound))
    times = [(row.ttft.median_s, number) for number, row in enumerate(rows, 1) if row.ttft.median_s]
    if times:
        tiles.append(Tile(f"Soonest first token, #{min(times)[1]}", duration(min(times)[0]), "", "median"))
    return tiles


def _tables(rows: tuple[Row, ...]) -> list[Block | None]:
    tables: list[Block | None] = []
    for title, only in words.PARTS.items():
        part = {"#": [str(number) for number in range(1, len(rows) + 1)]} | words.table(rows, only)
        tables.append(Table([list(part), *zip(*part.values(), strict=True)], title))
    return tables


def _arithmetic(rows: tuple[Row, ...]) -> list[Block | None]:
    facts: list[Block | None] = []
    for number, row in enumerate(rows, 1):
        for phase in (row.decode.phase, row.prefill.phase):
            if phase.demand and phase.tokens:
                title = f"#{number} {phase.name}: {verdict_label(phase.verdict)} ({evidence(phase)})"
                facts.append(Facts(phase_arithmetic(phase, phase.demand), title))
    return [Columns(facts)]


def bench_page(bench: BenchSnapshot) -> Page:
    rows, model = bench.rows, bench.model
    has_limits = bench.start is not None and bench.start.limits != Limits()
    measured = sum(bool(row.decode.total.value or row.prefill.total.value) for row in rows)
    count = f"{measured} of {counted(len(rows), 'cell')} measured."
    given = {name: value for name, value in words.setup(bench).items() if value}
    setup = [(name.replace("_", " "), words.setting_text(value)) for name, value in given.items()]
    sections = [
        Section("Speed", [_rates(rows, "decode"), _rates(rows, "prefill"), sentences(*words.remarks(bench))]),
        Section("Curves", [Columns(_curves(rows, swept)) for swept in _AXIS_TITLES]),
        Section("Figures", [*_tables(rows), Facts(words.INCLUDES, "What they include")] if rows else []),
        Section("The arithmetic", _arithmetic(rows)),
        Section("Set-up", [Facts(setup)]),
    ]
    return Page(
        "Bench",
        model.name if model else words.headline(bench),
        f"{model.precision}, {model.title} on {model.device_names}" if model else "",
        [*(words.conclusion(bench) or [count]), *(check_text(bench).splitlines() if has_limits else [])],
        _tiles(rows),
        sections,
        [f"It was stopped, with {count}"] * bench.stopped
        + ([f"It failed: {bench.failure.message}"] if bench.failure else []),
    )
