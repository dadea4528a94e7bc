"""Recordings of each format, with our figures checked against the DRAM counter and a bare loop."""

import statistics
import time

import pynvml

from benchmarks.gpu_check.bench import PATIENCE_S, PROMPT, Bench, settled, torch_process, wait_until
from benchmarks.gpu_check.report import Report
from gputop_llm.core.commands import Load
from gputop_llm.core.events import Event
from gputop_llm.core.folds.conditions import model_gpus
from gputop_llm.core.folds.run import Phase, Run
from gputop_llm.core.roofline.verdict import label
from gputop_llm.core.sweep import Cell
from gputop_llm.core.units import binary, number, percent
from gputop_llm.reports.words.advice import advice
from gputop_llm.reports.words.bench import remarks
from gputop_llm.reports.words.probe import read_probe
from gputop_llm.runtime.bench import BenchPlan, BenchSession
from gputop_llm.runtime.chat import ChatSession

# The fused kernel works in tiles of 4 rows, and above 32 rows cuBLAS takes over.
BATCHES = (1, 4, 32, 33)
_PAIRS = 3
# Two runs of the same loop differ by a few percent, so only a larger gap fails.
_TOLERANCE = 0.10
# The driver averages utilization over up to a second.
_UTILIZATION_WINDOW_S = 1.0


def judge_pairs(report: Report, name: str, pairs: list[tuple[float, float]], target: float) -> None:
    """Each pair is our rate and the bare loop's, taken one after the other."""
    ratios = [ours / bare for ours, bare in pairs]
    ratio = statistics.median(ratios)
    ours, bare = (statistics.median(rates) for rates in zip(*pairs, strict=True))
    detail = (
        f"{ratio:.3f} ({min(ratios):.3f} to {max(ratios):.3f} over {len(pairs)} pairs), "
        f"{number(ours)} against {number(bare)} tok/s; "
        f"{'meets' if ratio >= target else 'MISSES'} the target of {target}"
    )
    title = f"{name} is within {percent(_TOLERANCE)} of a bare loop"
    report.check(title, abs(ratio - 1) <= _TOLERANCE, detail, speed=True)


def _describe(run: Run, phase: Phase) -> str:
    verdict = phase.verdict
    return (
        f"{phase.tokens} tokens at {number(phase.tok_s)} tok/s, {label(verdict.bound)}: memory "
        f"{percent(verdict.memory_fraction)}, compute {percent(verdict.compute_fraction)}, "
        f"{number(phase.joules_per_token)} J/token. {advice(run, phase)}"
    )


def memory_utilization(session: ChatSession, index: int) -> float | None:
    """The mean of nvidia-smi's `utilization.memory` over the answer in progress, as a fraction."""
    readings: list[int] = []
    pynvml.nvmlInit()
    try:
        gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
        while session.snapshot().status == "generating":
            run = session.snapshot().run
            if run and not run.finish_reason and (run.decode.seconds or 0) >= _UTILIZATION_WINDOW_S:
                readings.append(pynvml.nvmlDeviceGetUtilizationRates(gpu).memory)
            time.sleep(0.1)
    except pynvml.NVMLError:  # As under MIG.
        return None
    finally:
        pynvml.nvmlShutdown()
    return statistics.fmean(readings) / 100 if readings else None


def judge_traffic(report: Report, name: str, run: Run, utilization: float | None) -> None:
    counter = run.decode.conditions.counters.memory_fraction
    nominal = run.model.placements[0].roofs.nominal.bandwidth
    counted = run.decode.bytes_s / nominal if run.decode.bytes_s and nominal else None
    detail = (
        f"counted {percent(counted)} of the nominal bandwidth, the DRAM counter {percent(counter)}, "
        f"utilization.memory {percent(utilization)}"
    )
    if counter and counted:
        title = f"{name} counted bytes are within 25% of the DRAM counter"
        report.check(title, abs(counted / counter - 1) <= 0.25, detail, speed=True)
    else:
        needs = "The counter needs GPM (Hopper or newer) and a decode of a second."
        report.note(f"{name} memory traffic", f"{detail}. {needs}")


def _record_runs(bench: Bench, name: str) -> None:
    report = bench.report
    events: list[Event] = []
    with bench.session(bench.model(name), 16 if bench.toy else 512, events=events) as session:
        session.ask(" the" * (bench.context * 3 // 4))
        long = settled(session).runs[-1]
        session.clear()
        session.ask(PROMPT)
        gpus = model_gpus(long.model, session.snapshot().sample)
        utilization = memory_utilization(session, gpus[0].index) if gpus else None
        session.probe()
        snapshot = settled(session)
    report.record(name, "dashboard", events)
    run, bound = snapshot.runs[-1], long.prefill.verdict.bound
    report.note(f"{name} long prefill", _describe(long, long.prefill))
    report.check(f"{name} long prefill is compute-bound", bound == "compute", bound, speed=True)
    report.note(f"{name} decode", _describe(run, run.decode))
    peaks = f"{binary(long.peak_memory_bytes)} sampled, {binary(long.torch_peak_bytes)} by torch"
    report.note(f"{name} peak VRAM", peaks)
    report.note(f"{name} roofs", run.model.placements[0].roofs)
    probe = read_probe(snapshot.probe, run.model, run.decode.verdict.overruled or run.decode.verdict.bound)
    report.note(f"{name} probe", probe.conclusion if probe else "too few steps")
    judge_traffic(report, name, run, utilization)


def _against_bare_loop(bench: Bench, name: str) -> None:
    stream_tokens, batch_tokens, batches = (8, 4, (2,)) if bench.toy else (128, 40, BATCHES)
    with torch_process() as call:
        call("bare_rates.load", bench.model(name), bench.context)
        pairs = call("bare_rates.stream_pairs", PROMPT, stream_tokens, _PAIRS)
        judge_pairs(bench.report, f"{name} decode", pairs, 0.98)
        for batch in batches:
            pairs = call("bare_rates.batch_pairs", batch, batch_tokens, _PAIRS)
            judge_pairs(bench.report, f"{name} batch {batch}", pairs, 0.95)


def check(bench: Bench) -> None:
    bench.models(*bench.formats)
    for name in bench.formats:
        _record_runs(bench, name)
        _against_bare_loop(bench, name)


def sweep(bench: Bench) -> None:
    """A real bench of the 4-bit model, for its recording."""
    cells = (Cell(4, 4, batch=2),) if bench.toy else tuple(Cell(215, 40, batch=batch) for batch in BATCHES)
    events: list[Event] = []
    plan = BenchPlan(Load(str(bench.model("exl2-4bit")), "exllamav2"), cells)
    session = BenchSession(plan, listener=events.append)
    try:
        session.start()
        wait_until(lambda: (now := session.snapshot()).start and not now.running, PATIENCE_S)
    finally:
        session.close()
        session.wait()
    bench.report.record("exl2-4bit-sweep", "bench", events)
    measured = [row for row in session.snapshot().rows if row.decode.total.value]
    bench.report.check(
        "every cell is measured", len(measured) == len(cells), " ".join(remarks(session.snapshot()))
    )
    for row in measured:
        verdict = row.decode.phase.verdict
        detail = (
            f"{number(row.decode.total.value)} tok/s, {label(verdict.bound)} at "
            f"{percent(verdict.ceiling_fraction)}; peak VRAM {binary(row.peak_memory_bytes)} sampled, "
            f"{binary(row.torch_peak_bytes)} by torch"
        )
        bench.report.note(f"batch {row.cell.batch}", detail)
