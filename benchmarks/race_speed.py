"""The race's contenders for `make bench`: scoring, and the wait for the first token of `make demo`."""

import queue
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import psutil

from benchmarks.contenders import BareLoop
from benchmarks.terminal import Terminal
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load, Score
from gputop_llm.engines.process.client import WorkerClient
from gputop_llm.requests.race import built_in_text

ROOT = Path(__file__).parents[1]


def scoring_ratios(model: Path, threads: int, turns: int) -> Iterator[float]:
    """The time to score one window over that of the bare passes, as the reference and as a lane in turn."""
    text = built_in_text()[:2700]
    events: queue.SimpleQueue[ev.Event] = queue.SimpleQueue()

    def wait_for(kind: type) -> ev.Event:
        while not isinstance(event := events.get(), kind):
            if isinstance(event, ev.Failed):
                raise RuntimeError(event.message)
        return event

    with (
        closing(WorkerClient(Load(str(model), threads=threads, measure="never"), events.put)) as worker,
        closing(BareLoop(model, threads, 2)) as bare,
        tempfile.NamedTemporaryFile() as logits,
    ):
        wait_for(ev.Loaded)
        bare.window_seconds()
        for turn in range(turns):
            started = time.monotonic()
            worker.send(Score(text, logits.name, is_reference=turn % 2 == 0))
            scored = wait_for(ev.Scored)
            assert isinstance(scored, ev.Scored) and scored.quality and scored.quality.tokens == 255
            yield (scored.t - started) / bare.window_seconds()


def demo_ratio(model: Path, threads: int) -> float:
    """From typing `make demo` to the first token on screen, over a process that only loads the model."""
    started = time.monotonic()
    command = [
        sys.executable,
        str(Path(__file__).with_name("bare_loop.py")),
        str(model),
        str(threads),
        "2",
        "x",
    ]
    subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    bare = time.monotonic() - started

    started = time.monotonic()
    with Terminal(["make", "-C", str(ROOT), "demo", f"ARGS=--threads {threads}"], 160, 50) as terminal:
        while b"same question" not in terminal.output:
            terminal.drain(0.02)
            if time.monotonic() - started > 60:
                raise TimeoutError(terminal.text)
        ours = time.monotonic() - started
        family = psutil.Process(terminal.process.pid).children(recursive=True)
        terminal.type(b"\x03")
        terminal.drain(3)
        psutil.wait_procs(family, timeout=5)
    return ours / bare
