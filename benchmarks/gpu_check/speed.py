"""Recordings of each format, with our figures checked against the DRAM counter and a bare loop."""

from benchmarks.gpu_check.bench import FORMATS, Bench, isolated, settled
from gputop_llm.core.advice import advice
from gputop_llm.core.events import Event
from gputop_llm.core.probe import read_probe
from gputop_llm.core.run import Phase, Run
from gputop_llm.core.units import number, percent
from gputop_llm.core.verdict import Roofline, from_counting, label

_PROMPT = "The history of the printing press begins"


def _describe(run: Run, phase: Phase) -> str:
    verdict = phase.verdict
    return (
        f"{phase.tokens} tokens at {number(phase.tok_s)} tok/s, {label(verdict.bound)}: memory "
        f"{percent(verdict.memory_fraction)}, compute {percent(verdict.compute_fraction)}, "
        f"{number(phase.joules_per_token)} J/token. {advice(run, phase)}"
    )


def _against_counter(bench: Bench, name: str, run: Run) -> None:
    counter, peak = (
        run.decode.conditions.counters.memory_fraction,
        run.model.placements[0].roofs.nominal.bandwidth,
    )
    if not counter or not peak or not run.decode.bytes_s:
        bench.report.note(
            f"{name} DRAM counter", "none was read: it needs GPM (Hopper or newer) and a decode of a second"
        )
        return
    counted = run.decode.bytes_s / peak
    detail = f"counted {percent(counted)} of the nominal bandwidth, the counter {percent(counter)}"
    bench.report.check(
        f"{name} counted bytes are within 25% of the DRAM counter",
        abs(counted / counter - 1) <= 0.25,
        detail,
        speed=True,
    )


def _format(bench: Bench, name: str) -> None:
    report, folder = bench.report, bench.model(name)
    tokens, batches = (16, [1, 2]) if bench.toy else (512, [1, 2, 4, 8, 16, 32, 33, 64])
    events: list[Event] = []
    with bench.session(folder, tokens, events=events) as session:
        session.ask(" the" * (bench.context * 3 // 4))
        long = settled(session).runs[-1]
        session.clear()
        session.ask(_PROMPT)
        session.probe()
        snapshot = settled(session)
    report.record(name, events)
    run = snapshot.runs[-1]
    report.note(f"{name} long prefill", _describe(long, long.prefill))
    report.check(
        f"{name} long prefill is compute-bound",
        long.prefill.verdict.bound == "compute",
        long.prefill.verdict.bound,
        speed=True,
    )
    report.note(f"{name} decode", _describe(run, run.decode))
    report.note(f"{name} roofs", run.model.placements[0].roofs)
    probe = read_probe(snapshot.probe, run.model, run.decode.verdict.bound)
    report.note(f"{name} probe", probe.conclusion if probe else "too few steps")
    _against_counter(bench, name, run)

    bare, sweep = isolated("bare_rates", folder, bench.context, _PROMPT, tokens, batches)
    ratio = (run.decode.tok_s or 0) / bare
    detail = f"{ratio:.3f}: {number(run.decode.tok_s)} against {number(bare)} tok/s"
    report.check(f"{name} keeps 0.98 of a bare loop's rate", ratio >= 0.98, detail, speed=True)
    for batch, rate in sweep.items():
        verdict = from_counting(Roofline(run.model).decode(min(tokens, 236), batch=batch), batch / rate)
        report.note(
            f"{name} batch {batch}",
            f"{number(rate)} tok/s, {label(verdict.bound)} at {percent(verdict.ceiling_fraction)}",
        )


def check(bench: Bench) -> None:
    for name in FORMATS:
        _format(bench, name)
