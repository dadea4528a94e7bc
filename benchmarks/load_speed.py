"""The targets for load on a server: 64 streams at 10,000 tokens/s in total, from a stand-in of known pace."""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import hf_hub_download

from benchmarks.contenders import MODEL, PROGRAM
from benchmarks.ratios import Result, at_most, median_ratio
from benchmarks.rivals import rival

_STREAMS, _TOTAL_TOK_S = 64, 10_000
_SHORT, _LONG = 100, 1100
_SERVER = Path(__file__).parents[1] / "tests/standins/paced_server.py"


def _cpu_s(command: list[str], env: dict[str, str]) -> tuple[float, str]:
    """Of the command and of every process that it waited for, such as our worker."""
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    done = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, done.stdout


@contextmanager
def paced_server(tok_s: float) -> Iterator[str]:
    with subprocess.Popen(
        [sys.executable, _SERVER, str(tok_s)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        try:
            assert server.stdout
            yield f"http://127.0.0.1:{int(server.stdout.readline())}"
        finally:
            server.kill()


def load(*_: int) -> Iterator[Result]:
    with paced_server(_TOTAL_TOK_S / _STREAMS) as url, tempfile.TemporaryDirectory() as home:
        ours = [
            *PROGRAM,
            "bench",
            url,
            "--json",
            "--prompt-tokens",
            "32",
            "--batch",
            str(_STREAMS),
            "--repeat",
            "1",
            "--gen-tokens",
        ]
        theirs = [
            rival("llama-benchy"), "--base-url", f"{url}/v1", "--book-url", f"{url}/book",
            "--tokenizer", hf_hub_download(MODEL, "tokenizer.json"), "--no-warmup", "--skip-coherence",
            "--no-adapt-prompt", "--latency-mode", "none", "--exit-on-first-fail",
            "--runs", "1", "--pp", "32",
            "--model", "paced", "--concurrency", str(_STREAMS), "--tg",
        ]  # fmt: skip
        env = {"HOME": home, "HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}
        rates, costs = [], []
        for _turn in range(5):
            runs = [
                [_cpu_s([*command, str(tokens)], env) for tokens in (_SHORT, _LONG)]
                for command in (ours, theirs)
            ]
            rates.append(json.loads(runs[0][1][1])["rows"][0]["decode"]["tok_s"] / _TOTAL_TOK_S)
            # The difference between a long run and a short one leaves start-up out.
            costs.append([1e6 * (long[0] - short[0]) / (_STREAMS * (_LONG - _SHORT)) for short, long in runs])
    yield median_ratio("measured / served, 64 streams at 10,000 tok/s", rates, 0.98, 1.02)
    our_us, their_us = map(statistics.median, zip(*costs, strict=True))
    ratio = statistics.median(mine / other for mine, other in costs)
    yield at_most(
        "client CPU per token / llama-benchy's", ratio, 1, "x", f"{our_us:.0f} against {their_us:.0f} us"
    )
