"""The llama-server engine on the real program, which `make test-servers` installs."""

import os
import subprocess
import threading
import time
from pathlib import Path

import psutil
import pytest

import gputop_llm
from benchmarks.contenders import model_file
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Sampling, Settings
from tests.engine_process import load
from tests.support import GREEDY, PROGRAM, SMOL, ends_soon

pytestmark = pytest.mark.servers

INSTALLED = Path(__file__).parents[3] / ".servers/llama.cpp/bin"
QUICK = {"threads": 1, "context": 512, "measure_roofs": "never"}


@pytest.fixture(scope="module")
def model():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(INSTALLED), prepend=os.pathsep)
        yield model_file(SMOL, "Q8_0")


@pytest.fixture(scope="module")
def engine(model):
    loaded = load(model, engine="llama-server", threads=1, context=1024)
    yield loaded
    loaded.close()


def steps(engine, prompt, settings, reuse_cache=False):
    every = engine.generate(engine.encode(prompt, False), settings, reuse_cache, threading.Event())
    return [step for step in every if not isinstance(step, ev.Prefilling)]


def text(engine, prompt, settings):
    return "".join(step.text for step in steps(engine, prompt, settings)[1:])


def test_the_answer_and_the_counts_are_those_of_the_in_process_engine(model):
    question = "What is the capital of France?"
    ours, theirs = (
        gputop_llm.run(
            model, question, engine=name, greedy=True, max_tokens=32, bandwidth=10, tflops=1, **QUICK
        )
        for name in ("llama-server", "llamacpp")
    )
    assert "Paris" in ours.text and ours.text[:30] == theirs.text[:30]
    assert ours.model.weight_bytes_per_token == theirs.model.weight_bytes_per_token
    assert ours.to_dict()["prompt_tokens"] == theirs.to_dict()["prompt_tokens"]
    assert ours.decode.bound != "unknown"


def test_sampling_follows_the_seed_and_split_characters_are_counted(engine):
    one, again, other = (text(engine, "Once", Settings(8, Sampling(1.5, seed=seed))) for seed in (1, 1, 2))
    assert one == again != other
    tokens = steps(engine, "😀" * 8, Settings(9, GREEDY, ignore_eos=True))[1:-1]
    assert sum(token.count for token in tokens) == 9 > len(tokens)


def test_an_answer_that_is_not_utf8_still_arrives(engine, monkeypatch):
    complete, (_, lone_byte, _) = engine._server.complete, engine.encode("😀", False)
    forced = {"logit_bias": [[lone_byte, 1000]]}
    monkeypatch.setattr(engine._server, "complete", lambda body, *rest: complete(body | forced, *rest))
    assert text(engine, "Once", Settings(3, GREEDY)) == "\N{REPLACEMENT CHARACTER}" * 3
    assert engine.time_step(4) > 0


def test_the_cache_is_reused_only_when_asked(engine):
    prompt, settings = "One two three four five six", Settings(1, GREEDY)
    cached = [steps(engine, prompt, settings, reuse)[0].cached for reuse in (False, True, False)]
    assert cached == [0, 5, 0]


def test_a_cancelled_run_leaves_the_server_free(engine):
    cancelled = threading.Event()
    for step in engine.generate([5, 6], Settings(900, GREEDY, ignore_eos=True), False, cancelled):
        if isinstance(step, ev.Token):
            cancelled.set()
    assert step.reason == "cancelled" and engine.time_step(4) > 0


def test_a_bench_keeps_each_stream_at_its_depth(model):
    cells = {"batch": [3], "prompt_tokens": [8], "gen_tokens": [4], "depth": [0, 16], "repeat": 2}
    rows = gputop_llm.bench(model, engine="llama-server", **cells, **QUICK).rows
    assert [(row.depth, row.error) for row in rows] == [(0, None), (16, None)]


def test_a_batch_is_timed_even_if_no_character_is_ever_finished(engine, monkeypatch):
    batch, (opening, *_) = engine.open_batch(1, 1024), engine.encode("😀", False)
    complete, forced = engine._server.complete, {"logit_bias": [[opening, 1000]]}
    monkeypatch.setattr(engine._server, "complete", lambda body: complete(body | forced))
    batch.prepare([[]])
    started = time.monotonic()
    first, *_, last = ends = [step.t for step in batch.run([[5, 6]], 32)]
    assert len(ends) == 32 and 0 < first - started < last - first


def test_a_race_quantizes_with_the_same_build_and_scores_nothing(model, toy):
    result = gputop_llm.race(toy(), quants=["F16", "Q4_0"], engine="llama-server", max_tokens=4, **QUICK)
    lanes = result.to_dict()["lanes"]
    assert [(lane["model"]["format"], lane["generated_tokens"]) for lane in lanes] == [
        ("F16", 4),
        ("Q4_0", 4),
    ]
    assert all("llama-server gives no logits" in lane["quality"]["missing"] for lane in lanes)


def test_the_server_ends_when_the_program_is_killed(model):
    flags = ["--engine", "llama-server", "--threads", "1", "--measure-roofs", "never", "--ignore-eos"]
    command = [*PROGRAM, "run", model, "-p", "Hello", *flags]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as program:
        assert program.stdout.read(1)
        descendants = psutil.Process(program.pid).children(recursive=True)
        assert "llama-server" in [process.name() for process in descendants]
        program.kill()
    assert all(map(ends_soon, descendants))
