"""The three ways to run one model that `make bench` compares."""

import io
import json
import os
import re
import subprocess
import sys
import time
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import psutil

from benchmarks.terminal import Terminal
from gputop_llm.engines.llamacpp.files import gguf_file
from gputop_llm.models.locate import locate
from gputop_llm.models.spec import parse_spec

PROGRAM = [sys.executable, "-m", "gputop_llm.cli"]
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
PROMPT = "The history of the printing press begins"


def _quiet(*_: object, **__: object) -> None:
    pass


def model_file(model: str, quant: str) -> Path:
    with redirect_stderr(io.StringIO()):  # Quantizing prints a line per tensor.
        return gguf_file(locate(parse_spec(f"{model}:{quant}"), _quiet, _quiet), _quiet)


def flags(threads: int, tokens: int) -> list[str]:
    return ["--raw", "--greedy", "--ignore-eos", "--threads", str(threads), "--max-tokens", str(tokens)]


def run_json(model: Path, *arguments: str) -> Any:
    done = subprocess.run(
        [*PROGRAM, "run", str(model), "--json", *arguments], capture_output=True, check=True
    )
    return json.loads(done.stdout)


def run_plain(model: Path, threads: int, tokens: int) -> tuple[float, float]:
    """The decode rate that `run` reports, and the rate at which its text was seen to arrive."""
    command = [*PROGRAM, "run", str(model), "-p", PROMPT, *flags(threads, tokens)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout and process.stderr
        arrivals = []
        while os.read(process.stdout.fileno(), 4096):
            arrivals.append(time.perf_counter())
        summary = process.stderr.read().decode()
    reported = re.search(r"^decode +([\d,.]+) tok/s", summary, re.MULTILINE)
    if not reported:
        raise RuntimeError(summary)
    return float(reported[1].replace(",", "")), (tokens - 1) / (arrivals[-1] - arrivals[0])


class BareLoop:
    def __init__(self, model: Path, threads: int, tokens: int) -> None:
        command = [
            sys.executable,
            str(Path(__file__).with_name("bare_loop.py")),
            str(model),
            str(threads),
            str(tokens),
            PROMPT,
        ]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        )

    def rate(self) -> float:
        return float(self._ask("decode"))

    def batch_rates(self, streams: int, prompt_tokens: int) -> list[float]:
        """Prefill and decode, over all streams."""
        return [float(rate) for rate in self._ask(f"batch {streams} {prompt_tokens}").split()]

    def window_seconds(self) -> float:
        return float(self._ask("window"))

    def _ask(self, what: str) -> str:
        print(what, file=self._process.stdin, flush=True)
        assert self._process.stdout
        return self._process.stdout.readline()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def close_comparison(terminal: Terminal) -> None:
    """A rerun ends on a page that covers the dashboard, which the next run would then not draw."""
    terminal.wait_for("Side by side")
    terminal.type(b"\x1b")
    terminal.wait_for(lambda text: "Side by side" not in text)


class Dashboard:
    """At 160x50, with every panel drawn. Frozen between its turns, so that it never slows the baseline."""

    def __init__(self, model: Path, threads: int, tokens: int) -> None:
        self._terminal = Terminal([*PROGRAM, str(model), "-p", PROMPT, *flags(threads, tokens)], 160, 50)
        self._process = psutil.Process(self._terminal.process.pid)
        self._runs, self._tokens = 1, tokens
        self._last_rate = self._finished_rate()
        self.cpu_shares: list[float] = []
        self._process.suspend()

    def _finished_rate(self) -> float:
        row = re.compile(rf"^│ +{self._runs} \S.* ([\d,.]+) [MCO=?] +\S+%", re.MULTILINE)
        self._terminal.wait_for(row.search)
        return float(row.findall(self._terminal.text)[0].replace(",", ""))

    def rate(self) -> float:
        self._process.resume()
        self._terminal.drain(0.15)
        self._process.cpu_percent()
        self._terminal.type(b"\x12")  # Ctrl+R
        self._runs += 1
        self._terminal.drain(0.15 + self._tokens / self._last_rate)
        self.cpu_shares.append(self._process.cpu_percent() / 100)
        close_comparison(self._terminal)
        self._last_rate = self._finished_rate()
        self._process.suspend()
        return self._last_rate

    def close(self) -> None:
        self._terminal.__exit__()
