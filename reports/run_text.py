"""A run's figures as plain text."""

import math

from gputop_llm.core.events import ProbeStep
from gputop_llm.core.folds.run import Phase, Run
from gputop_llm.core.units import binary, counted, duration, number, out_of, percent, whole
from gputop_llm.reports.breakdown import breakdown_lines
from gputop_llm.reports.formats import labelled
from gputop_llm.reports.words.advice import above_roof, advice
from gputop_llm.reports.words.counts import count_caveat
from gputop_llm.reports.words.explain import (
    counters_line,
    evidence,
    explain,
    probe_line,
    servers_line,
    verdict_label,
)
from gputop_llm.reports.words.probe import read_probe
from gputop_llm.reports.words.speculation import speculation_line

_PROBE_BAR = 36


def _phase_rows(run: Run, phase: Phase) -> list[tuple[str, str]]:
    if not phase.tokens:
        return [(phase.name, phase.note or "too few tokens to time")]
    verdict, demand = phase.verdict, phase.demand
    lines = [f"{phase.rate_text} tok/s  {verdict_label(verdict).upper()} ({evidence(phase)})"]
    if demand and verdict.evidence != "counters":
        lines += [
            f"memory  {percent(verdict.memory_fraction):>4}  "
            f"{out_of(phase.bytes_s, demand.bandwidth_roof, 'B/s')}",
            f"compute {percent(verdict.compute_fraction):>4}  "
            f"{out_of(phase.flops_s, demand.compute_roof, 'FLOP/s')}",
        ]
    if probed := probe_line(phase):
        lines.append(f"probe: {probed}")
    if counters := counters_line(phase):
        lines.append(f"counters: {counters}")
    lines += filter(None, (above_roof(run, phase), phase.note))
    return [("" if position else phase.name, line) for position, line in enumerate(lines)]


def _peak_vram(run: Run) -> str:
    sampled = f"{binary(run.peak_memory_bytes)} sampled" if run.peak_memory_bytes else "not sampled"
    if run.torch_peak_bytes is None:
        return sampled
    return f"{sampled}; {binary(run.torch_peak_bytes)} held by torch, by its own count"


def summary_rows(run: Run) -> list[tuple[str, str]]:
    model = run.model
    rows = [
        ("model", f"{model.name}, {model.precision}, on {model.device_names}"),
        ("engine", f"{model.title} ({model.engine_reason})"),
        (
            "tokens",
            f"{whole(run.prompt_tokens)} in, {'~' * run.estimated}{run.generated_tokens:,} out "
            f"({run.finish_reason or 'cancelled'}); "
            f"first after {duration(run.ttft_s)}",
        ),
        *_phase_rows(run, run.prefill),
        *_phase_rows(run, run.decode),
    ]
    if caveat := count_caveat(model):
        rows.append(("caution", caveat))
    if theirs := servers_line(run):
        rows.append(("server's", theirs))
    if run.speculation:
        rows.append(("drafts", speculation_line(run.speculation)))
    if run.spread:
        rows.append(("per token", run.spread.summary))
    if run.decode.joules_per_token:
        rows.append(
            (
                "energy",
                f"{number(run.decode.joules_per_token)} J/token, {number(run.decode.tok_s_per_watt)} tok/s "
                "per W",
            )
        )
    if model.gpus and (run.peak_memory_bytes or run.torch_peak_bytes):
        rows.append(("peak VRAM", _peak_vram(run)))
    if run.decode.tokens:
        rows.append(("why", advice(run, run.decode)))
    return rows


def _probe_lines(steps: tuple[ProbeStep, ...], run: Run, width: int) -> list[str]:
    result = read_probe(steps, run.model, run.decode.verdict.bound)
    if result is None:
        return []
    times = [time for _, *both in result.steps for time in both if time]
    floor = min(times) / 2

    def column(seconds: float) -> int:
        return max(1, round(_PROBE_BAR * math.log(seconds / floor) / math.log(max(times) / floor)))

    lines = ["", "Probe: the time of one step, on a log scale; | is what the roofs allow"]
    for tokens, seconds, least in result.steps:
        bar = ("#" * column(seconds)).ljust(_PROBE_BAR)
        if least:
            bar = f"{bar[: column(least) - 1]}|{bar[column(least) :]}"
        lines.append(f"{counted(tokens, 'token'):>13}  {bar}  {duration(seconds):>8}  roof {duration(least)}")
    return lines + labelled([("result", result.conclusion)], width, indent="  ")


def run_text(run: Run | None, explained: bool, probe: tuple[ProbeStep, ...], width: int) -> str:
    """It opens with a blank line, which parts it from the answer. A run that never started has none."""
    if run is None:
        return ""
    lines = ["", *labelled(summary_rows(run), width)]
    for title, rows in explain(run) if explained else ():
        lines += ["", title, *labelled(rows, width, indent="  ")]
    return "\n".join(lines + breakdown_lines(run, width) + _probe_lines(probe, run, width))
