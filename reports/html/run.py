"""The page of one generation."""

from gputop_llm.core.events import Failed, ProbeStep
from gputop_llm.core.folds.breakdown import breakdown
from gputop_llm.core.folds.run import Phase, Run
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.recording import without_text
from gputop_llm.core.units import GIB, MISSING, duration, number, out_of, percent, whole
from gputop_llm.reports.html.blocks import (
    NO_TEXT,
    Block,
    Columns,
    Facts,
    Page,
    Passage,
    Piece,
    Section,
    Table,
    Tile,
    passage,
    sentences,
)
from gputop_llm.reports.html.charts import Axis, Bar, Bars, Plot, Series, bars, plot, series_tone, stack
from gputop_llm.reports.html.setup import model_setup
from gputop_llm.reports.run_text import summary_rows
from gputop_llm.reports.words import breakdown as parts
from gputop_llm.reports.words.advice import above_roof, advice
from gputop_llm.reports.words.counts import count_caveat
from gputop_llm.reports.words.explain import evidence, explain, verdict_label
from gputop_llm.reports.words.probe import read_probe
from gputop_llm.reports.words.speculation import speculation_line


def failure_without_text(failure: Failed | None) -> Failed | None:
    """A server's error may quote the prompt."""
    cleaned = failure and without_text(failure)
    return cleaned if isinstance(cleaned, Failed) else None


def _phase_tile(phase: Phase) -> Tile:
    return Tile(
        phase.name.capitalize(), phase.rate_text, "tok/s", verdict_label(phase.verdict), phase.verdict.bound
    )


def _tiles(run: Run) -> list[Tile]:
    tokens = f"{whole(run.prompt_tokens)} in, {'~' * run.estimated}{run.generated_tokens:,} out"
    tiles = [
        _phase_tile(run.decode),
        _phase_tile(run.prefill),
        Tile("First token", duration(run.ttft_s), "", tokens),
    ]
    if run.decode.joules_per_token:
        return [*tiles, Tile("Energy", number(run.decode.joules_per_token), "J/token", "the whole device's")]
    if run.spread:
        tiles.append(
            Tile("Per token", duration(run.spread.median_s), "", f"p99 {duration(run.spread.p99_s)}")
        )
    return tiles


def _finding(run: Run) -> list[str]:
    decode = run.decode
    if not decode.tokens:
        return [f"Decode has no rate: {decode.note or 'too few tokens to time'}"]
    verdict = decode.verdict
    limit = "its limit is unknown" if verdict.bound == "unknown" else verdict_label(verdict)
    return [f"Decode runs at {decode.rate_text} tok/s: {limit}.", advice(run, decode)]


def _fractions(run: Run, phase: Phase) -> Bars | None:
    verdict, demand = phase.verdict, phase.demand
    memory, compute = "", ""
    if demand and verdict.evidence in ("counted", "probe"):
        memory = f"{out_of(phase.bytes_s, demand.bandwidth_roof, 'B/s')}, "
        compute = f"{out_of(phase.flops_s, demand.compute_roof, 'FLOP/s')}, "
    mark = "~" * (verdict.evidence == "hint")
    rows = [
        Bar(name, fraction, MISSING if fraction is None else f"{rates}{mark}{percent(fraction)}", name)
        for name, fraction, rates in (
            ("memory", verdict.memory_fraction, memory),
            ("compute", verdict.compute_fraction, compute),
        )
    ]
    note = " ".join(
        filter(None, (f"Shares of each roof; {evidence(phase)}.", above_roof(run, phase), phase.note))
    )
    return bars(f"{phase.name.capitalize()}: {verdict_label(verdict)}", rows, top=1, note=note)


def _roofline(run: Run) -> Plot | None:
    demand = run.decode.demand
    if not (demand and demand.bandwidth_roof and demand.compute_roof):
        return None
    bandwidth, peak = demand.bandwidth_roof, demand.compute_roof
    places = {
        phase.name: (phase.demand.intensity, phase.flops_s)
        for phase in (run.decode, run.prefill)
        if phase.demand and phase.demand.intensity
    }
    ridge = peak / bandwidth
    across = [ridge, *(intensity for intensity, _ in places.values())]
    left, right = min(across) / 2, max(across) * 2
    series = [
        Series("memory roof", [(left, left * bandwidth), (ridge, peak)], "memory"),
        Series("compute roof", [(ridge, peak), (right, peak)], "compute"),
        *(
            Series(name, [place], "accent" if name == "decode" else "warn", "dots")
            for name, place in places.items()
        ),
    ]
    note = "The roofs are decode's. Both axes are logarithmic."
    return plot("Roofline", Axis("FLOP per byte read", log=True), Axis("FLOP/s", log=True), series, note)


def _gaps(run: Run) -> Plot | None:
    if run.spread is None:
        return None
    series = Series("", [(t, gap * 1000) for t, gap in run.spread.timeline])
    note = f"{run.spread.summary.capitalize()}."
    return plot("Time between tokens", Axis("seconds since the request"), Axis("ms"), [series], note)


def readings_section(snapshot: Snapshot) -> Section:
    """The devices' readings, for as long as the charts on screen hold them."""
    points, scope = snapshot.points, snapshot.scope
    if len(points) < 3:
        return Section("Readings", [])
    times = [point.t - points[0].t for point in points]
    at_least = ", at least"
    curves = (
        ("Tokens", "tok/s", [point.tok_s for point in points]),
        (f"{scope.use_name} use", "%", [point.use_pct for point in points]),
        (
            scope.memory_name + at_least * scope.memory_partial,
            "GiB",
            [point.memory_bytes and point.memory_bytes / GIB for point in points],
        ),
        ("Power" + at_least * scope.power_partial, "W", [point.power_w for point in points]),
    )
    plots = [
        plot(
            title,
            Axis("seconds"),
            Axis(unit),
            [Series("", list(zip(times, values, strict=True)), series_tone(n))],
        )
        for n, (title, unit, values) in enumerate(curves)
    ]
    whose = "The model runs elsewhere, so they are not its own." if scope.unrelated else None
    note = f"Readings are of the whole {scope.devices}, other processes and loading included."
    return Section("Readings", [Columns(plots), sentences(note, whose, muted=True)])


def _breakdown(run: Run) -> list[Block | None]:
    result = breakdown(run)
    if result is None:
        return [sentences(run.step_times.missing if run.step_times else None)]
    rows = [parts.part_row(run, result, part) for part in result.parts]
    shares = [
        Bar(row.part, part.share, row.share, series_tone(n))
        for n, (row, part) in enumerate(zip(rows, result.parts, strict=True))
    ]
    return [
        sentences(parts.conclusion(run, result)),
        stack(parts.heading(result).capitalize(), shares),
        Table([parts.HEADINGS, *rows]),
        sentences(parts.method_note(run, result), muted=True),
    ]


def _probe(run: Run, steps: tuple[ProbeStep, ...]) -> list[Block | None]:
    result = read_probe(steps, run.model, run.decode.verdict.bound)
    if result is None:
        return []
    series = [
        Series("measured", [(tokens, seconds * 1000) for tokens, seconds, _ in result.steps], style="both"),
        Series(
            "what the roofs allow",
            [(tokens, least and least * 1000) for tokens, _, least in result.steps],
            "unknown",
            "dashed",
        ),
    ]
    across = Axis("tokens in the step", log=True, ticks=[tokens for tokens, *_ in result.steps])
    return [sentences(result.conclusion), plot("The time of one step", across, Axis("ms", log=True), series)]


def _speculation(run: Run) -> list[Block | None]:
    drafts = run.speculation
    if drafts is None:
        return []
    rows = [
        Bar("drafted", drafts.drafted, whole(drafts.drafted), "unknown"),
        Bar("accepted", drafts.accepted, whole(drafts.accepted)),
    ]
    return [sentences(speculation_line(drafts)), bars("Tokens", rows) if drafts.drafted else None]


def _answer(run: Run) -> Passage | None:
    if not run.accepted_text:
        return passage("Answer", run.answer)
    pieces, done = [], 0
    for start, end in run.accepted_text:
        pieces += [Piece(run.answer[done:start]), Piece(run.answer[start:end], "drafted")]
        done = end
    return Passage([*pieces, Piece(run.answer[done:])], "Answer", [Piece("from accepted drafts", "drafted")])


def arithmetic(run: Run) -> list[Block | None]:
    return [Facts(rows, title) for title, rows in explain(run)]


def run_sections(run: Run, probe: tuple[ProbeStep, ...], text: bool) -> list[Section]:
    words = [passage("Prompt", run.prompt), passage("Reasoning", run.reasoning), _answer(run)]
    verdicts = Columns([_fractions(run, run.decode), _fractions(run, run.prefill)])
    return [
        Section("Verdict", [verdicts, Columns([_roofline(run), _gaps(run)])]),
        Section("Where a token's time goes", _breakdown(run)),
        Section("Speculation", _speculation(run)),
        Section("Probe", _probe(run, probe)),
        Section("Prompt and answer", words if text else [sentences(NO_TEXT, muted=True)]),
        Section("Figures", [Facts(summary_rows(run))]),
        Section("The arithmetic", arithmetic(run)),
    ]


def run_page(snapshot: Snapshot, text: bool = True) -> Page:
    run = snapshot.latest_run
    failure = snapshot.failure if text else failure_without_text(snapshot.failure)
    cautions = [f"It failed: {failure.message}"] if failure else []
    if run is None:
        return Page(
            "Run", snapshot.requested or "No model", "", ["Nothing was generated."], cautions=cautions
        )
    model = run.model
    if not failure and run.finish_reason not in ("length", "stop"):
        cautions.append("The answer was cut short, so these figures cover a part of it.")
    sections = [
        *run_sections(run, snapshot.probe, text),
        readings_section(snapshot),
        Section("Set-up", [Facts(model_setup(model))]),
    ]
    return Page(
        "Run",
        model.name,
        f"{model.precision}, {model.title} on {model.device_names}",
        _finding(run),
        _tiles(run),
        sections,
        [*cautions, *filter(None, (model.unused_gpu, count_caveat(model)))],
    )
