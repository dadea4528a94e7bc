"""The targets for `bench`, recording and replay."""

import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from queue import SimpleQueue

from benchmarks import made_up_recording
from benchmarks.contenders import MODEL, PROGRAM, PROMPT, BareLoop, model_file
from benchmarks.ratios import Result, against, at_most, median_ratio
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load, Measure, Sampling, Settings
from gputop_llm.core.sweep import Cell
from gputop_llm.core.trial import Trial
from gputop_llm.engines.process.client import WorkerClient
from gputop_llm.runtime.chat import ChatSession
from gputop_llm.store.recorder import Recorder

_PROMPT_TOKENS, _GEN_TOKENS = 16, 8
# A child's peak starts from its parent's, so the parent here is a bare interpreter.
_LAUNCHER = (
    "import os, subprocess, sys, time; started = time.perf_counter(); "
    "_, status, used = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0); "
    "print(time.perf_counter() - started, used.ru_maxrss / 1024); sys.exit(bool(status))"
)


def seconds_and_mib(*command: str) -> tuple[float, float]:
    seconds, mib = subprocess.check_output([sys.executable, "-S", "-c", _LAUNCHER, *command]).split()
    return float(seconds), float(mib)


def sweep(threads: int, turns: int) -> Iterator[Result]:
    """The worker and the arithmetic of `bench`, kept loaded so that its turns lie close to the baseline's."""
    model = model_file(MODEL, "F16")
    events: SimpleQueue[ev.Event] = SimpleQueue()
    worker = WorkerClient(Load(str(model), threads=threads), events.put)

    def measure(batch: int) -> tuple[float | None, float | None]:
        worker.send(Measure(Cell(_PROMPT_TOKENS, _GEN_TOKENS, batch=batch), 1))
        while not isinstance(event := events.get(), ev.Measured):
            assert not isinstance(event, ev.Failed), event
        return Trial(event.streams).prefill_tok_s, Trial(event.streams).decode_tok_s

    with closing(worker), closing(BareLoop(model, threads, _GEN_TOKENS)) as bare:
        for batch in (1, 4):
            ratios: dict[str, list[float]] = {"prefill": [], "decode": []}
            before = bare.batch_rates(batch, _PROMPT_TOKENS)
            for _ in range(turns // 2):
                ours, after = measure(batch), bare.batch_rates(batch, _PROMPT_TOKENS)
                for phase, rate, *baselines in zip(ratios, ours, before, after, strict=True):
                    ratios[phase].append(rate / statistics.mean(baselines))
                before = after
            for phase, values in ratios.items():
                yield median_ratio(f"bench / bare loop, {phase} at batch {batch}", values, 0.95, 1.05)


def recording(threads: int, turns: int) -> Iterator[Result]:
    """One worker, recorded in every other turn. The fastest format gives the recorder the most to do."""
    model, settings = str(model_file(MODEL, "Q4_0")), Settings(8, Sampling(temperature=0), True, True)
    ended: SimpleQueue[ev.Event] = SimpleQueue()
    recorded = False

    def listen(event: ev.Event) -> None:
        if recorded:
            journal.add(event)
        if isinstance(event, ev.RunEnded | ev.Failed):
            ended.put(event)

    def rate(record: bool) -> float:
        nonlocal recorded
        recorded = record
        session.rerun()
        ended.get()
        return session.snapshot().runs[-1].decode.tok_s or 0

    with (
        tempfile.TemporaryDirectory() as folder,
        Recorder("run", f"{folder}/run.jsonl") as journal,
        ChatSession(Load(model, threads=threads), settings, 0.25, listen) as session,
    ):
        session.load(model)
        session.ask(PROMPT[:11])
        ended.get()
        ratios = against(lambda: rate(False), lambda: rate(True), 3 * turns)
    yield median_ratio("recorded / not recorded, decode rate", ratios, 0.99)


def replay(*_: int) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as folder:
        for shape, per_run in (("in runs of 100", 100), ("in one run", 10**6)):
            files = [
                made_up_recording.write(
                    Path(folder, f"{count}.jsonl"), made_up_recording.events(count, per_run, 100)
                )
                for count in (10**5, 10**6)
            ]
            turns = [
                [seconds_and_mib(*PROGRAM, "replay", str(file), "--json") for file in files] for _ in range(5)
            ]
            ratio = statistics.median(long[0] / short[0] for short, long in turns)
            detail = f"{min(long[0] for _, long in turns):.1f} s for a million"
            yield at_most(f"replay of ten times the events, {shape}", ratio, 12, "x", detail)
            yield at_most(
                f"replay --json of a million events, {shape}", max(long[1] for _, long in turns), 150, " MiB"
            )
