"""The pictures behind a verdict: the roofline, the run's timeline, the probe and the arithmetic."""

from rich.text import Text

from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.model import Rates
from gputop_llm.core.roofline.verdict import Bound, Roofline
from gputop_llm.core.units import decimal, duration, number
from gputop_llm.reports.words.explain import explain
from gputop_llm.reports.words.probe import read_probe
from gputop_llm.tui import look
from gputop_llm.tui.look import COLOURS, MUTED, TEXT, Spans, muted
from gputop_llm.tui.panels.columns import filled
from gputop_llm.tui.panels.draw_charts import band, round_up
from gputop_llm.tui.panels.plot import LogCanvas, decades, paint
from gputop_llm.tui.widgets.panel import Drawing

_NO_RUN = "Shown once a prompt has run."


def _short(value: float) -> str:
    """`10G`, for an axis."""
    figure, _, prefix = decimal(value, "").partition(" ")
    return f"{float(figure.replace(',', '')):g}{prefix}"


def _nominal(snapshot: Snapshot, source: str | None) -> Text:
    """The data sheet's figures beside the ones in force; else the legend."""
    places = snapshot.model.placements if snapshot.model else ()
    rates = places[0].roofs.nominal if len(places) == 1 and source != "nominal" else Rates()
    if rates == Rates():
        return muted("P prefill, D decode")
    return muted(f"nominal {rates.summary}")


def roofline(snapshot: Snapshot, width: int, height: int) -> Drawing:
    demand = Roofline(snapshot.model).decode(1) if snapshot.model else None
    bandwidth, compute = (demand.bandwidth_roof, demand.compute_roof) if demand else (None, None)
    if demand is None or not bandwidth or not compute:
        return Drawing([muted("Needs a model, and both roofs of its device.")], "Roofline")
    ridge, trail = compute / bandwidth, snapshot.trail
    across = [ridge / 10, ridge * 10, *(point.intensity for point in trail)]
    left, right = min(*across, 1) / 2, max(across) * 2
    rates = [bandwidth * left, compute, *(point.flops_s for point in trail)]
    bottom, top = min(rates) / 1.5, max(rates) * 2.5
    canvas = LogCanvas(width, height - 2, (left, right), (bottom, top))
    canvas.line([(ridge, bottom), (ridge, compute)], look.TRACK)
    canvas.line([(left, bandwidth * left), (ridge, compute)], COLOURS["memory"])
    canvas.line([(ridge, compute), (right, compute)], COLOURS["compute"])
    canvas.mark(ridge * 1.3, bottom, f"ridge {number(ridge)}", MUTED)
    for point in trail:
        canvas.mark(point.intensity, point.flops_s, "•", COLOURS[point.bound])
    for point in {point.phase: point for point in trail}.values():
        canvas.mark(
            point.intensity, point.flops_s, point.phase[0].upper(), f"bold reverse {COLOURS[point.bound]}"
        )
    lines = canvas.lines(
        {x: f"{x:g}" for x in decades(left, right)}, {y: _short(y) for y in decades(bottom, top)}
    )
    roofs = [
        Text(f"memory {decimal(bandwidth, 'B/s')}", COLOURS["memory"]),
        Text(f"compute {decimal(compute, 'FLOP/s')}", COLOURS["compute"]),
    ]
    lines += [
        look.fit(roofs, width),
        look.fit([muted(f"{demand.roofs} roofs"), _nominal(snapshot, demand.roofs)], width, "; "),
    ]
    return Drawing(lines, Text.assemble("Roofline", muted("  FLOP/s against FLOP per byte")))


def timeline(snapshot: Snapshot, width: int, height: int) -> Drawing:
    run = snapshot.run
    if run is None or run.ttft_s is None or run.spread is None:
        return Drawing([muted(_NO_RUN)], "Timeline")
    spread, total = run.spread, run.ttft_s + (run.decode.seconds or 0)
    prefill_columns = min(width - 1, max(1, round(width * run.ttft_s / total))) if total > 0 else 1
    bounds: list[Bound | None] = [run.prefill.verdict.bound] * prefill_columns
    bounds += [run.decode.verdict.bound] * (width - prefill_columns)
    colours = [COLOURS[bound] for bound in bounds]
    for elapsed, gap in spread.timeline:
        if gap > spread.stall_s and total > 0:
            colours[min(width - 1, int(width * elapsed / total))] = look.BAD
    top = round_up(spread.worst_s)
    gaps: list[float | None] = [None] * (2 * width)
    dot = 2 * prefill_columns
    for elapsed, gap in spread.timeline if total > 0 else ():
        end = max(0, min(2 * width - 1, int(2 * width * elapsed / total)))
        gaps[min(dot, end) : end + 1] = [gap] * (end - min(dot, end)) + [max(gap, gaps[end] or 0)]
        dot = end + 1
    rows = filled(gaps, max(1, min(6, height - 3)), top)
    phases = look.spread(
        muted(f"first token {duration(run.ttft_s)}"), muted(f"decode {duration(run.decode.seconds)}"), width
    )
    lines: list[Text | Spans] = [
        *(paint(row, colours) for row in rows),
        band(bounds),
        phases,
        Text(spread.summary),
    ]
    return Drawing(lines, Text.assemble("Timeline", muted(f"  time per token, 0 to {duration(top)}")))


def _why_no_probe(snapshot: Snapshot) -> str:
    if snapshot.model and snapshot.model.server:
        return "The probe times single steps, which a server hides. F3 benches it with --batch 1,2,4."
    if snapshot.status == "empty":
        return "Load a model first."
    if snapshot.status == "probing":
        return "Timing steps of 1, 2, 4 … tokens."
    if snapshot.status == "ready":
        return snapshot.failure.message if snapshot.failure else "No probe has been taken."
    return "A probe is taken once the model is free."


def probe(snapshot: Snapshot, width: int, height: int) -> Drawing:
    title = Text.assemble("Probe", muted("  the time of one step against the tokens in it"))
    bound = snapshot.run.decode.verdict.bound if snapshot.run else "unknown"
    result = read_probe(snapshot.probe, snapshot.model, bound) if snapshot.model else None
    if result is None:
        return Drawing(look.wrap(_why_no_probe(snapshot), width, MUTED), title)
    if snapshot.status == "probing":
        words = [muted(f"Timing larger steps; {result.steps[-1][0]:,} tokens so far.")]
    else:
        words = look.wrap(result.conclusion, width, f"bold {look.BAD}" if result.contradicts else "")
    measured = [(tokens, seconds) for tokens, seconds, _ in result.steps]
    allowed = [(tokens, least) for tokens, _, least in result.steps if least]
    times = [seconds for _, seconds in measured + allowed]
    bottom, top = min(times) / 1.5, max(times) * 1.5
    canvas = LogCanvas(
        width, max(5, min(height, 30) - len(words) - 2), (0.9, measured[-1][0] * 1.1), (bottom, top)
    )
    for bend, colour in ((result.predicted_bend, MUTED), (result.bend, look.GOOD)):
        if bend and bend <= measured[-1][0]:
            canvas.line([(bend, bottom), (bend, top)], colour)
    canvas.line(allowed, MUTED)
    canvas.line(measured, look.GOOD)
    for tokens, seconds in measured:
        canvas.mark(tokens, seconds, "●", TEXT)
    ticks = {seconds: duration(seconds).replace(" ", "") for _, seconds in (measured[0], measured[-1])}
    lines = canvas.lines({tokens: f"{tokens}" for tokens, _ in measured}, ticks)
    legend = [
        Text("● measured", look.GOOD),
        muted("⠒ what the roofs allow"),
        muted("⡇ where each has doubled"),
    ]
    return Drawing([*lines, look.fit(legend, width), Text(), *words], title)


def explanation(snapshot: Snapshot, width: int, height: int) -> Drawing:
    if snapshot.run is None:
        return Drawing([muted(_NO_RUN)], "Explanation")
    lines = []
    for heading, rows in explain(snapshot.run):
        lines += [Text(heading, f"bold {look.ACCENT}"), *look.named_rows(rows, width), Text()]
    return Drawing(lines[:-1], f"Run {snapshot.run.number}, by hand")
