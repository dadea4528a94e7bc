"""Benches with the real engines."""

import csv
import json
import signal
import subprocess
import time

import numpy as np
import psutil
import pytest

from benchmarks.gpu_check.bench import wait_until
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load, Measure
from gputop_llm.core.sweep import Cell
from gputop_llm.engines.local.loading import load_model
from gputop_llm.engines.local.trials import measure_cell
from gputop_llm.runtime.bench import BenchPlan, BenchSession
from tests.support import PROGRAM, cli, cli_json

QUICK = ["--measure-roofs", "never", "--bandwidth", 0.5, "--tflops", 0.01]


def quiet(*args, **kwargs):
    pass


@pytest.mark.slow
def test_a_sweep_its_exports_and_its_replay_agree(smol, tmp_path):
    files = [tmp_path / f"result.{suffix}" for suffix in ("json", "csv", "md", "jsonl")]
    exports = [word for file in files[:3] for word in ("--export", file)]
    sweep = [
        "--prompt-tokens",
        "6,9000",
        "--gen-tokens",
        4,
        "--batch",
        "1,3",
        "--depth",
        "0,5",
        "--repeat",
        2,
    ]
    result = cli_json(
        "bench", smol, *sweep, *QUICK, *exports, "--record", files[3], "--min-tok-s", 0.01, status=1
    )
    good = [row for row in result["rows"] if row["prompt_tokens"] == 6]
    assert [(row["depth"], row["batch"]) for row in good] == [(0, 1), (0, 3), (5, 1), (5, 3)]
    for row in good:
        assert (row["error"], row["prefilled_tokens"], row["generated_tokens"]) == (None, 6, 4)
        assert row["decode"]["tok_s"] == pytest.approx(row["batch"] * row["decode"]["tok_s_per_stream"])
        assert row["time_per_token"]["count"] == 2 * row["batch"] * 3 and row["peak_memory_bytes"] > 2e8
        assert row["decode"]["bound"] in ("memory", "compute") and row["decode"]["power_w"] is None
    for row in result["rows"][2:4]:
        assert "trained for 8,192" in row["error"] and row["decode"]["tok_s"] is None
    assert [curve["largest_batch"] for curve in result["curves"]] == [3, 3]
    assert result == json.loads(files[0].read_text()) == cli_json("replay", files[3])
    lines = list(csv.DictReader(files[1].open(newline="")))
    assert float(lines[1]["decode_tok_s"]) == good[1]["decode"]["tok_s"] and lines[2]["decode_tok_s"] == ""
    assert lines[0]["engine_version"] == "0.3.38" and "| attention |" in files[2].read_text()
    assert "already" in cli("bench", smol, *exports).stderr


@pytest.mark.slow
def test_llama_streams_in_a_batch_predict_what_each_would_alone(smol):
    import llama_cpp

    engine = load_model(Load(str(smol), measure="never"), quiet, quiet)
    texts = [
        "The capital of France is the city of",
        "One two three four five six seven eight",
        "def add(a, b): return a +",
    ]
    rows = [(engine.encode(text, True) * 40)[:200] for text in texts]
    alone = [next(iter(engine.predictions(row, len(row) - 1)))[0].copy() for row in rows]
    batch = engine.open_batch(3, 210)
    for _ in range(2):  # The second time, the contexts are rewound to, not read again.
        batch.prepare([row[:190] for row in rows])
        steps = batch.run([row[190:] for row in rows], 3)
        next(steps)
        together = np.ctypeslib.as_array(llama_cpp.llama_get_logits(engine._context), (3, engine.vocabulary))
        assert np.abs(together - np.array(alone)).max() < 0.3 < np.abs(alone[0] - alone[1]).max()
        assert len(list(steps)) == 2


def test_no_prompt_repeats_and_the_warm_up_is_apart():
    class Engine:
        vocabulary, warm_up_steps, runs = 5000, 210, []
        info = type("Info", (), {"gpus": ("GPU-0",)})

        def open_batch(self, streams, length):
            return self

        def prepare(self, contexts):
            self.depth = len(contexts[0])

        def run(self, prompts, tokens):
            self.runs.append((self.depth, prompts, tokens))
            return range(tokens)

    events = list(measure_cell(Engine(), Measure(Cell(7, 50, 11, 4), 3), quiet))
    assert [type(event) for event in events] == [ev.WarmedUp, *[ev.Measured] * 3, ev.CellEnded]
    warm, timed = Engine.runs[:-3], Engine.runs[-3:]
    assert sum(tokens - 1 for *_, tokens in warm) >= 210
    assert {(depth, len(prompt), tokens) for depth, prompts, tokens in timed for prompt in prompts} == {
        (11, 7, 50)
    }
    openings = [prompt[0] for _, prompts, _ in Engine.runs for prompt in prompts]
    assert len(set(openings)) == len(openings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("attention", "kv"), [("unpaged torch", "f16"), ("unpaged torch", "q8"), ("paged flash-attn", "f16")]
)
def test_exllama_batches_at_any_depth(request, cuda, toy, attention, kv):
    if "flash" in attention:
        request.getfixturevalue("flash")
    sweep = [
        "--prompt-tokens",
        5,
        "--gen-tokens",
        3,
        "--batch",
        "1,3",
        "--depth",
        "0,9,256,300",
        "--repeat",
        2,
    ]
    result = cli_json("bench", toy(), *sweep, "--kv", kv, "--context", 512, "--measure-roofs", "never")
    assert result["setup"]["attention"] == attention and result["setup"]["driver"]
    assert [(row["error"], row["generated_tokens"], row["repeats"]) for row in result["rows"]] == [
        (None, 3, 2)
    ] * 8


@pytest.mark.slow
def test_the_sweep_outlives_its_worker(toy, cuda):
    cells = (Cell(4, 2), Cell(4, 200, batch=2), Cell(4, 2, batch=2), Cell(4, 2, depth=40))
    loads = []

    def listen(event):
        if isinstance(event, ev.Loaded):
            loads.append(event)
        if isinstance(event, ev.CellStarted) and event.index == 1:
            psutil.Process(loads[-1].worker_pid).kill()

    session = BenchSession(BenchPlan(Load(str(toy()), measure="never"), cells, 1), listener=listen)
    session.start()
    assert wait_until(lambda: session.snapshot().start and not session.snapshot().running, 200)
    session.close()
    session.wait()
    rows = session.snapshot().rows
    assert "killed" in rows[1].error and [row.repeats for row in rows] == [1, 0, 1, 1] and len(loads) == 2


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_every_finished_cell(smol, tmp_path, number):
    sweep = ["--prompt-tokens", "4", "--gen-tokens", "2,5000,3", "--repeat", "1", "--measure-roofs", "never"]
    command = [*PROGRAM, "bench", smol, *sweep, "--json", "--export", tmp_path / "kept.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Cell 2 of 3") and "left" in line for line in process.stderr)
        time.sleep(2)  # Long enough for the longer context to load.
        process.send_signal(number)
        result = json.loads(process.stdout.read())
    assert process.returncode == 130 and result == json.loads((tmp_path / "kept.json").read_text())
    assert result["interrupted"] and result["rows"][0]["decode"]["tok_s"] > 0
    assert [row["error"] for row in result["rows"]] == [None, *["Not run: the sweep ended first."] * 2]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--batch", "0"], "from 1 to"),
        (["--batch", "1;4"], "whole number"),
        (["--prompt-tokens", "1,024"], "not 1,024"),
        (["--batch", ",".join(map(str, range(1, 502)))], "501 cells"),
        (["--max-ttft", "nan"], "not a number"),
        (["--export", "out.xlsx"], ".json, .csv, .md"),
        ([], "No model at"),
    ],
)
def test_bad_input_is_named(arguments, words):
    assert words in cli_json("bench", "./nowhere", *arguments, status=2)["error"]
