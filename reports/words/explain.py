"""A run's verdicts as arithmetic that a reader can check by hand."""

from msgspec.structs import replace

from gputop_llm.core.folds.gains import time_in_context
from gputop_llm.core.folds.run import Phase, Run
from gputop_llm.core.model import ModelInfo, Rates, RoofConditions
from gputop_llm.core.roofline.evidence import arithmetic_share, full_price
from gputop_llm.core.roofline.verdict import NEAR_COMPUTE, NEAR_MEMORY, TIE, Demand, Roofline, Verdict, label
from gputop_llm.core.units import counted, decimal, duration, number, percent
from gputop_llm.reports.words.advice import above_roof, causes, remedy
from gputop_llm.reports.words.speculation import speculation_line

Section = tuple[str, list[tuple[str, str]]]
"""A heading, and rows of a name and a text."""


def verdict_label(verdict: Verdict) -> str:
    """`memory-bound`, a hint's `~memory-bound`, or `memory/compute tie`."""
    if verdict.tie:
        return f"{'/'.join(verdict.tie)} tie"
    return "~" * (verdict.evidence == "hint") + label(verdict.bound)


def short_label(verdict: Verdict) -> str:
    """For a column of a table."""
    return "tie" if verdict.tie else "~" * (verdict.evidence == "hint") + verdict.bound


def evidence(phase: Phase) -> str:
    if phase.verdict.evidence == "hint":
        return "a hint, from the memory controller"
    if phase.verdict.evidence == "counters":
        return "from GPU counters"
    if phase.verdict.evidence and phase.demand:
        how = "probed" if phase.verdict.evidence == "probe" else "counted"
        return f"{how}, {'disturbed' if phase.demand.disturbed else phase.demand.roofs} roofs"
    return "no evidence"


def servers_line(run: Run) -> str | None:
    """The server's own timings, to set beside ours."""
    said = run.counted
    if said is None:
        return None
    parts = (
        said.decode_tok_s and f"decode {number(said.decode_tok_s)} tok/s",
        said.prefill_tok_s and f"prefill {number(said.prefill_tok_s)} tok/s",
        said.prefill_s and f"prompt in {duration(said.prefill_s)}",
        said.ttft_s and f"TTFT {duration(said.ttft_s)}",
    )
    return ", ".join(str(part) for part in parts if part) or None


def counters_line(phase: Phase) -> str | None:
    counters = phase.conditions.counters
    if counters.bound == "unknown":
        return None
    agreement = (
        ""
        if phase.verdict.evidence not in ("counted", "probe")
        else f", DISAGREES with {'the probe' if phase.verdict.evidence == 'probe' else 'counting'}"
        if phase.counters_disagree
        else ", agrees"
    )
    return (
        f"DRAM {percent(counters.memory_fraction)}, math {percent(counters.compute_fraction)}: "
        f"{verdict_label(counters)}{agreement}"
    )


def probe_line(phase: Phase) -> str | None:
    """What the probe found, if the label rests on it."""
    experiment = phase.demand.experiment if phase.demand else None
    if experiment is None or phase.verdict.evidence != "probe":
        return None
    probe, overruled = experiment.probe, phase.verdict.overruled
    two = f"{probe.two_s / probe.one_s:.1f}x"
    four = f", four {probe.four_s / probe.one_s:.1f}x" if probe.four_s else ""
    instead = f"; counting alone says {overruled}" if overruled else ""
    if arithmetic := phase.seconds and arithmetic_share(experiment, phase.seconds):
        return f"arithmetic is {percent(arithmetic)} of a step, two tokens {two} one{instead}"
    return f"two tokens take {two} one{four}{instead}"


def _how_the_probe_decides(run: Run) -> str:
    experiment = run.decode.demand.experiment if run.decode.demand else None
    if experiment and arithmetic_share(experiment, 1):
        return "It times the model's kernel on cached weights; that share replaces the compute fraction."
    price = f"{full_price(Roofline(run.model).reads(2)):.3g}x one"
    return f"It outranks the fractions: if two tokens take {price}, arithmetic binds."


def _probe_rows(run: Run, phase: Phase) -> list[tuple[str, str]]:
    probe, share = run.model.probe, time_in_context(replace(run, step_times=None), phase)
    rows = [
        probe_line(phase),
        probe and share is not None and f"{duration(probe.one_s)} a step with no context, which adds "
        f"{percent(share)} of this run's steps",
        probe and probe.four_bit_s and f"{duration(probe.four_bit_s)} a step with Q4_0's kernels",
    ]  # fmt: skip
    return [("probe", row) for row in rows if isinstance(row, str)]


def _conditions(seen: RoofConditions) -> list[tuple[str, str]]:
    usual = [("usual", f"{seen.usual.summary} in the median repeat")] if seen.usual != Rates() else []
    load = None if seen.other_cores is None else f"other work used {seen.other_cores:.1f} cores"
    when = ", ".join(filter(None, (seen.date, load, "DISTURBED" if seen.disturbed else None)))
    return [*usual, ("when", when or "not recorded")]


def _roofs(model: ModelInfo) -> Section:
    rows = []
    for place in model.placements:
        held = (
            f"{percent(place.share)} of every layer"
            if model.tensor_parallel
            else counted(len(place.layers), "layer")
        )
        threads = (
            f", {counted(model.threads, 'thread')}"
            if model.threads and place.device not in model.gpus
            else ""
        )
        rows.append(("device", f"{place.name}: {held}{threads}"))
        sources = {
            "given": place.roofs.given,
            "measured": place.roofs.measured,
            "nominal": place.roofs.nominal,
        }
        rows += [(source, rates.summary) for source, rates in sources.items() if rates != Rates()]
        if place.roofs.conditions:
            rows += _conditions(place.roofs.conditions)
        if place.roofs.note:
            rows.append(("note", place.roofs.note))
    if len(model.placements) > 1:
        rows.append(
            (
                "together",
                "they work at once, so roofs add"
                if model.tensor_parallel
                else "they take turns, so times add",
            )
        )
    return "Roofs", rows


def _fraction(
    amount: float, seconds: float | None, roof: float | None, fraction: float | None, unit: str
) -> str:
    rate = (
        f"{decimal(amount, unit)} / {duration(seconds)} = "
        f"{decimal(amount / seconds if seconds else None, unit + '/s')}"
    )
    return (
        f"{rate}; / {decimal(roof, unit + '/s')} = {percent(fraction)}" if roof else f"{rate}; no roof known"
    )


def _context(run: Run, phase: Phase) -> tuple[str, str]:
    tokens, decode = phase.tokens, phase.name == "decode"
    context = (run.prompt_tokens or 0) + (tokens + 1) / 2 if decode else (run.cached_tokens or 0) + tokens / 2
    return "context", f"{number(context)} tokens on average"


def phase_arithmetic(phase: Phase, demand: Demand) -> list[tuple[str, str]]:
    work, tokens, seconds = demand.work, phase.tokens, phase.seconds

    def sum_of(first: float, first_name: str, second: float, second_name: str, unit: str, each: bool) -> str:
        count = tokens if each else 1
        terms = f"{decimal(first / count, unit)} {first_name} + {decimal(second / count, unit)} {second_name}"
        return f"{f'{tokens:,} x ({terms})' if each else terms} = {decimal(first + second, unit)}"

    def share(least: float | None) -> float | None:
        return least / seconds if least and seconds else None

    decode = phase.name == "decode"
    rows = [
        ("bytes", sum_of(work.weight_bytes, "weights", work.kv_bytes, "KV cache", "B", decode)),
        ("FLOPs", sum_of(work.matrix_flops, "matrices", work.attention_flops, "attention", "FLOP", True)),
        ("memory", _fraction(work.bytes, seconds, demand.bandwidth_roof, share(demand.memory_s), "B")),
        ("compute", _fraction(work.flops, seconds, demand.compute_roof, share(demand.compute_s), "FLOP")),
    ]
    if demand.bandwidth_roof and demand.compute_roof:
        ridge = demand.compute_roof / demand.bandwidth_roof
        rows.append(("intensity", f"{number(demand.intensity)} FLOP/B; the roofs meet at {number(ridge)}"))
    if phase.ceiling_tok_s:
        rows.append(
            (
                "ceiling",
                f"{tokens:,} / {duration(demand.least_s)} at the roof = {number(phase.ceiling_tok_s)} tok/s",
            )
        )
    return rows


def _phase(run: Run, phase: Phase) -> Section:
    title = f"{phase.name.capitalize()}: {verdict_label(phase.verdict)} ({evidence(phase)})"
    if not phase.tokens:
        return title, [("why", remedy(run, phase))]
    unit = "new token" if phase.name == "prefill" else "token" if run.speculation else "step"
    rows = [
        ("speed", f"{counted(phase.tokens, unit)} / {duration(phase.seconds)} = {number(phase.tok_s)} tok/s")
    ]
    if phase.note:
        rows.append(("note", phase.note))
    if phase.demand:
        rows += [_context(run, phase), *phase_arithmetic(phase, phase.demand)]
    if phase.name == "decode":
        rows += _probe_rows(run, phase)
    if phase.name == "decode" and run.speculation:
        rows.append(("drafts", speculation_line(run.speculation)))
    if counters := counters_line(phase):
        rows.append(("counters", counters))
    if phase.joules_per_token:
        rows.append((
            "energy",
            f"{number(phase.conditions.power_w)} W ({phase.conditions.power_source}) / "
            f"{number(phase.tok_s)} tok/s "
            f"= {number(phase.joules_per_token)} J/token, or {number(phase.tok_s_per_watt)} tok/s per W",
        ))  # fmt: skip
    if phase.name == "decode" and run.spread:
        rows.append(("per token", run.spread.summary))
    if reason := above_roof(run, phase):
        rows.append(("note", reason))
    return title, [
        *rows,
        ("why", remedy(run, phase)),
        *(("also", cause.text) for cause in causes(run, phase)),
    ]


def explain(run: Run) -> list[Section]:
    rule = (
        f"The larger fraction names the limit, unless memory is under {percent(NEAR_MEMORY)} and compute "
        "under "
        f"{percent(NEAR_COMPUTE)}: then neither binds, and the run is overhead-bound."
    )
    reading = [
        ("rule", f"{rule} Fractions within {TIE}x of each other are a tie."),
        ("~", "marks a gain estimated from the probe or the roofs, not measured."),
    ]
    if run.decode.verdict.evidence == "probe":
        reading.append(("probe", _how_the_probe_decides(run)))
    return [_phase(run, run.decode), _phase(run, run.prefill), _roofs(run.model), ("Reading this", reading)]
