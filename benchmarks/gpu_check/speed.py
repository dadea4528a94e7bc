"""Recordings of each format, with our figures checked against the DRAM counter and a bare loop."""

from benchmarks.gpu_check.bench import FORMATS, PATIENCE_S, Bench, isolated, settled, wait_until
from gputop_llm.cli.bench_plan import BenchPlan
from gputop_llm.cli.bench_session import BenchSession
from gputop_llm.core.advice import advice
from gputop_llm.core.bench_report import remarks
from gputop_llm.core.commands import Load
from gputop_llm.core.events import Event
from gputop_llm.core.probe import read_probe
from gputop_llm.core.run import Phase, Run
from gputop_llm.core.sweep import Cell
from gputop_llm.core.units import number, percent
from gputop_llm.core.verdict import label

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
    report.record(name, "dashboard", events)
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
    _sweep(bench, name, sweep)


def _sweep(bench: Bench, name: str, bare: dict[int, float]) -> None:
    # The same stretch of context as the bare loop times.
    cells = tuple(Cell(4, 4, batch=batch) if bench.toy else Cell(215, 40, batch=batch) for batch in bare)
    events: list[Event] = []
    session = BenchSession(
        BenchPlan(Load(str(bench.model(name)), "exllamav2"), cells), listener=events.append
    )
    try:
        session.start()
        wait_until(lambda: (now := session.snapshot()).start and not now.running, PATIENCE_S)
    finally:
        session.close()
        session.wait()
    bench.report.record(f"{name}-sweep", "bench", events)
    rows = session.snapshot().rows
    measured = [row for row in rows if row.decode.total.value]
    bench.report.check(f"{name} sweep", len(measured) == len(cells), " ".join(remarks(session.snapshot())))
    for row in measured:
        rate, verdict = row.decode.total.value, row.decode.phase.verdict
        ratio = rate / bare[row.cell.batch]
        detail = (
            f"{ratio:.3f}: {number(rate)} tok/s, {label(verdict.bound)} at "
            f"{percent(verdict.ceiling_fraction)}"
        )
        title = f"{name} batch {row.cell.batch} is within 5% of a bare loop"
        bench.report.check(title, abs(ratio - 1) <= 0.05, detail, speed=True)


def check(bench: Bench) -> None:
    for name in FORMATS:
        _format(bench, name)
