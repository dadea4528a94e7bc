"""The whole dashboard on a real pseudo-terminal, with a real model."""

import signal
import time

import psutil
import pytest

from benchmarks.terminal import Terminal
from tests.support import PROGRAM, ends_soon

LEAVE_ALTERNATE_SCREEN = b"\x1b[?1049l"
QUICK = ["--greedy", "--bandwidth", "0.5", "--tflops", "0.002", "--measure-roofs", "never"]


@pytest.mark.slow
def test_a_prompt_a_dead_worker_a_bad_model_and_a_new_one(smol):
    with Terminal([*PROGRAM, str(smol), *QUICK]) as terminal:
        terminal.wait_for("Ready")
        terminal.type(b"\xff\xfe\x15What is the capitX\x7fal of France?\rdraft")
        terminal.wait_for("> What is the capital of France? ")
        terminal.wait_for("Paris")
        terminal.wait_for("MEMORY-BOUND")
        terminal.wait_for("COMPUTE-BOUND")
        psutil.Process(terminal.process.pid).children()[0].kill()
        terminal.wait_for("The worker was killed")
        for typed, result in ((b"./nowhere", "No model at './nowhere'"), (b"", "Ready")):
            terminal.type(b"\x0f")
            terminal.wait_for("Load a model")
            terminal.type(typed + b"\r")
            terminal.wait_for(result)
        assert "Paris" in terminal.text


@pytest.mark.slow
@pytest.mark.parametrize("route", ["ctrl+c", "SIGTERM", "SIGHUP", "SIGKILL", "hang-up", "stalled hang-up"])
def test_quitting_by_any_route_ends_the_worker(smol, route):
    with Terminal(
        [*PROGRAM, str(smol), "-p", "Hi", "--ignore-eos", "--max-tokens", "4000", *QUICK]
    ) as terminal:
        terminal.wait_for("MEMORY-BOUND")
        program = psutil.Process(terminal.process.pid)
        (worker,) = program.children()
        if route == "ctrl+c":
            terminal.type(b"\x03")
        elif route.endswith("hang-up"):
            for _ in range(60 * route.startswith("stalled")):
                terminal.type(b"\x0c")  # Redraws that nothing reads, until the event loop blocks.
                time.sleep(0.05)
            terminal.hang_up()
        else:
            program.send_signal(getattr(signal, route))
        if not route.endswith("hang-up"):
            terminal.drain(5)
        assert ends_soon(worker) and ends_soon(program)
        if route in ("ctrl+c", "SIGTERM", "SIGHUP"):
            assert LEAVE_ALTERNATE_SCREEN in terminal.output and b"Traceback" not in terminal.output
            assert terminal.process.wait() == (0 if route == "ctrl+c" else 130)


def test_monitoring_eight_gpus_without_colour_and_with_a_wrong_exported_size(monkeypatch):
    for name, value in {"STANDIN_GPUS": ",".join(["h100"] * 8), "NO_COLOR": "1", "COLUMNS": "20"}.items():
        monkeypatch.setenv(name, value)
    with Terminal(PROGRAM) as terminal:
        terminal.wait_for(lambda text: text.count("H100 ") >= 8 and text.count(" 62% ") >= 8)
        terminal.type(b"q")
        terminal.drain(5)
        assert terminal.process.wait(5) == 0 and b"[38;" not in terminal.output
