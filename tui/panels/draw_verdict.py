"""The header, and the panels that name each phase's limit."""

from rich.text import Text

from gputop_llm.core.folds.run import Phase, Run
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.model import ENGINE_TITLES
from gputop_llm.core.roofline.verdict import Bound, Verdict
from gputop_llm.core.text import one_line
from gputop_llm.core.units import clock, duration, number, out_of, percent, whole
from gputop_llm.reports.words.advice import above_roof, advice
from gputop_llm.reports.words.counts import count_caveat
from gputop_llm.reports.words.explain import counters_line, evidence, probe_line, servers_line, verdict_label
from gputop_llm.tui import look
from gputop_llm.tui.look import COLOURS, MUTED, figure, muted
from gputop_llm.tui.widgets.panel import Drawing

# From this height on, a panel has room for its evidence.
_ROOMY = 6
_BRIEF_LOAD_S = 3


def header(snapshot: Snapshot, width: int, height: int) -> Drawing:
    parts, right, model = [Text("gputop-llm", f"bold {look.ACCENT}")], Text(), snapshot.model
    if model:
        right = figure(f"{snapshot.context_used:,}/{whole(model.known_context)}", name="ctx")
        parts += [
            Text(one_line(model.name), "bold"),
            Text(model.precision),
            muted(ENGINE_TITLES[model.engine]),
        ]
        if width >= 140:
            parts[-1].append(f" ({one_line(model.engine_reason)})")
    room = width - right.cell_len - 1
    line = Text("  ").join(parts)
    # On a narrow screen, the model's name matters more than ours.
    return Drawing(
        [
            look.spread(
                line if line.cell_len <= room or not model else Text("  ").join(parts[1:]), right, width
            )
        ]
    )


def message(snapshot: Snapshot, width: int, height: int) -> Drawing:
    if snapshot.failure:
        return Drawing(look.wrap(snapshot.failure.message, width, f"bold {look.BAD}"))
    unused_gpu = snapshot.model.unused_gpu if snapshot.model else None
    notice = None if snapshot.notice == unused_gpu else snapshot.notice
    notes = (
        (snapshot.sensor_note, look.BAD),
        (count_caveat(snapshot.model), look.BAD),
        (unused_gpu, MUTED),
        (notice, MUTED),
    )
    return Drawing([line for note, style in notes if note for line in look.wrap(note, width, style)])


def verdict_badge(verdict: Verdict) -> Text:
    colour = verdict.tie[0] if verdict.tie else verdict.bound
    return Text(f" {verdict_label(verdict).upper()} ", look.badge(colour).style)


def _title(phase: Phase) -> Text:
    name = Text(f"{phase.name.capitalize()}", f"bold {look.TEXT}")
    return Text.assemble(name, " ", verdict_badge(phase.verdict)) if phase.tokens else name


def roof_bars(phase: Phase, width: int) -> list[Text]:
    verdict, demand = phase.verdict, phase.demand
    amounts = ["", ""]
    if verdict.evidence == "counters":
        amounts = ["DRAM activity", "math pipe activity"]
    elif demand:
        amounts = [
            out_of(phase.bytes_s, demand.bandwidth_roof, "B/s"),
            out_of(phase.flops_s, demand.compute_roof, "FLOP/s"),
        ]
    amount_width = max(28, 1 + max(map(len, amounts))) if width >= 52 else 0
    rows: list[tuple[Bound, float | None]] = [
        ("memory", verdict.memory_fraction),
        ("compute", verdict.compute_fraction),
    ]
    lines = []
    for (roof, fraction), amount in zip(rows, amounts, strict=True):
        binds = roof in (verdict.tie or (verdict.bound,))
        lines.append(
            Text.assemble(
                (f"{roof:<8}", f"bold {COLOURS[roof]}" if binds else MUTED),
                look.bar(fraction, max(4, width - 14 - amount_width), COLOURS[roof], "█" if binds else "━"),
                (f"{percent(fraction):>5}", "bold" if binds else ""),
                muted(f"  {amount}" if amount_width else ""),
            )
        )
    return lines


def _speed(phase: Phase) -> Text:
    speed = Text.assemble((phase.rate_text, f"bold {COLOURS[phase.verdict.bound]}"), muted(" tok/s"))
    return (
        Text.assemble(speed, muted(f" of at most {number(phase.ceiling_tok_s)}"))
        if phase.ceiling_tok_s
        else speed
    )


def _asides(run: Run, phase: Phase) -> list[str]:
    """The counters' line, if there is one, comes first."""
    counters, probed, servers = counters_line(phase), probe_line(phase), servers_line(run)
    asides = [counters and f"counters: {counters}", above_roof(run, phase)]
    if phase.tokens:
        asides.append(phase.note or (probed and f"probe: {probed}"))
    if phase.name == "decode":
        asides.append(servers and f"server's own: {servers}")
    return [aside for aside in asides if aside]


def _body(run: Run, phase: Phase, figures: list[Text], width: int, height: int) -> Drawing:
    words = look.wrap(advice(run, phase), width) if phase.tokens or phase.note else []
    asides = _asides(run, phase)
    surprise = asides[0] if phase.counters_disagree else above_roof(run, phase)
    room = height - 3
    # A surprise outranks the end of the advice when there is no room for both.
    if surprise and len(words) >= room > 1:
        words = [*words[: room - 2], look.cell(" ".join(line.plain for line in words[room - 2 :]), width)]
        asides = [surprise]
    aside_lines = [look.cell(muted(aside), width) for aside in asides]
    if phase.counters_disagree:
        aside_lines[0].stylize(look.BAD)
    title = _title(phase)
    if phase.verdict.evidence and phase.verdict.bound != "unknown":
        title.append(f" {evidence(phase)}", MUTED)
    return Drawing([look.fit(figures, width), *roof_bars(phase, width), *words, *aside_lines], title)


def loading_time(snapshot: Snapshot) -> str:
    """How long the load has taken, once that is long enough to wonder about."""
    if snapshot.status != "loading" or snapshot.load_started_t is None or snapshot.sample is None:
        return ""
    seconds = snapshot.sample.t - snapshot.load_started_t
    return clock(seconds) if seconds >= _BRIEF_LOAD_S else ""


def _loading_lines(snapshot: Snapshot, width: int) -> list[Text]:
    progress = snapshot.progress
    stage = Text(one_line(progress.stage) if progress else "Starting the worker")
    amount = Text(progress.amount if progress else "")
    fraction = progress.fraction if progress else None
    if stage.cell_len + amount.cell_len < width:
        lines = [look.spread(stage, amount, width), look.bar(fraction, width, look.GOOD)]
    else:
        lines = look.wrap_text(stage, width)[:2]
        if amount:
            bar = look.bar(fraction, max(1, width - amount.cell_len - 1), look.GOOD)
            lines.append(look.spread(bar, amount, width))
    elapsed = loading_time(snapshot)
    return [*lines, look.spread(muted("Esc cancels."), muted(elapsed and f"{elapsed} so far"), width)]


def _ending(name: str, room: int) -> str:
    """The end of a long path names the model, and its start does not."""
    name = one_line(name)
    return name if len(name) <= room else f"…{name[-max(1, room - 1) :]}"


def _waiting(snapshot: Snapshot, width: int) -> Drawing:
    if snapshot.status == "loading":
        lines = _loading_lines(snapshot, width)
        return Drawing(
            lines, Text(f"Loading {_ending(snapshot.requested or '', width - 12)}", f"bold {look.TEXT}")
        )
    if snapshot.model is None:
        return Drawing(
            look.wrap(
                "Watching this machine. Ctrl+O picks a model or a server, to see which limit binds it.", width
            ),
            "No model",
        )
    model = snapshot.model
    lines = look.wrap("Type a prompt and press Enter.", width)
    lines += look.wrap(
        f"{ENGINE_TITLES[model.engine]} on {model.device_names}: {model.engine_reason}.", width, MUTED
    )
    return Drawing(lines, Text("Ready", f"bold {look.GOOD}"))


def decode(snapshot: Snapshot, width: int, height: int) -> Drawing:
    run = snapshot.run
    if run is None:
        return _waiting(snapshot, width)
    phase = run.decode
    figures = [
        _speed(phase),
        figure(duration(run.ttft_s), name="TTFT"),
        figure(number(phase.joules_per_token), "J/tok"),
    ]
    if run.counted and run.counted.decode_tok_s:
        figures.insert(1, figure(number(run.counted.decode_tok_s), name="server's"))
    unit = "token" if run.generated_tokens == 1 else "tokens"
    stopped = ", stopped" if run.finish_reason == "cancelled" else ""
    figures.append(figure(f"{'~' * run.estimated}{run.generated_tokens:,}", unit + stopped))
    return _body(run, phase, figures, width, height)


def prefill(snapshot: Snapshot, width: int, height: int) -> Drawing:
    run = snapshot.run
    phase = run.prefill if run else Phase("prefill")
    if run is None:
        return Drawing([muted("Reading the prompt is timed apart from writing the answer.")], _title(phase))
    cached = f", {run.cached_tokens:,} cached" if run.cached_tokens else ""
    if run.prompt_tokens is None:
        figures = [muted(phase.note or "waiting for the server's count")]
    elif run.prefilled_tokens < run.prompt_tokens and not run.model.server:
        done = figure(f"{run.prefilled_tokens:,} of {run.prompt_tokens:,}", "tokens")
        figures = [done]
    else:
        figures = [_speed(phase), figure(f"{run.prompt_tokens:,}", f"tokens{cached}")]
    if height >= _ROOMY:
        return _body(run, phase, figures, width, height)
    # With a single line, everything goes in the title.
    near = (
        [figure(percent(phase.verdict.ceiling_fraction), "of its roof")]
        if phase.verdict.ceiling_fraction
        else []
    )
    speed = figure(phase.rate_text, "tok/s") if phase.tokens else figures[0]
    if phase.note and not phase.tokens:
        speed = look.cell(muted(phase.note), min(len(phase.note), width - 14))
    title = look.fit([_title(phase), speed, *near, *figures[1:]], width - 4, gap="  ")
    return Drawing([], Text.assemble(title, style=look.TEXT))
