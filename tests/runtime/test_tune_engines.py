"""The settings that `tune` searches, on each real engine."""

import os
import re
import shlex
import socket
import subprocess
import threading
import time
from pathlib import Path
from urllib.request import urlopen

import gguf
import numpy as np
import pytest
from msgspec.structs import replace

import gputop_llm
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load, Settings
from gputop_llm.core.tuning.goal import Goal
from gputop_llm.core.tuning.space import Situation
from gputop_llm.core.variants import as_flags, varied
from gputop_llm.engines.llamacpp.loader import open_model
from gputop_llm.engines.local.loading import load_model
from gputop_llm.requests.bench import BenchRequest, plan_bench
from gputop_llm.runtime.tune import TunePlan, TuneSession
from tests import tiny_ggufs
from tests.engine_process import GREEDY, nothing

SERVER = Path(__file__).parents[2] / ".servers/llama.cpp/bin/llama-server"
LAYERS, WIDTH, EXPERTS = 12, 32, 4


def write_mixture(path):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(LAYERS)
    writer.add_context_length(64)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_expert_count(EXPERTS)
    writer.add_expert_used_count(2)
    writer.add_vocab_size(WIDTH)
    writer.add_tokenizer_model("none")
    square = (WIDTH, WIDTH)
    layer = {"attn_norm": WIDTH, "ffn_norm": WIDTH, "ffn_gate_inp": (EXPERTS, WIDTH)}
    layer |= {f"attn_{part}": square for part in ("q", "k", "v", "output")}
    layer |= {f"ffn_{part}_exps": (EXPERTS, *square) for part in ("gate", "up", "down")}
    shapes = {f"blk.{number}.{name}": shape for number in range(LAYERS) for name, shape in layer.items()}
    for name, shape in ({"token_embd": square, "output_norm": WIDTH} | shapes).items():
        writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
    tiny_ggufs.save(writer)
    return path


@pytest.mark.parametrize(("cpu_moe", "layers"), [(2, 2), (9999, LAYERS)])
def test_llama_cpp_moves_the_experts_of_the_first_layers_and_nothing_else(tmp_path, cpu_moe, layers):
    _, log = open_model(write_mixture(tmp_path / "moe.gguf"), Load("m", cpu_moe=cpu_moe), lambda *_: None)
    moved = re.findall(r"tensor (\S+) \(.*\) buffer type overridden to CPU", "".join(log))
    assert set(moved) == {
        f"blk.{number}.ffn_{part}_exps.weight" for number in range(layers) for part in ("gate", "up", "down")
    }


def search_until(plan, is_enough, on_event=lambda event: None):
    """The snapshot at the first event after which `is_enough(snapshot)`, whatever the machine's speed."""
    ended, seen = threading.Event(), []

    def listen(event):
        on_event(event)
        if not ended.is_set() and (isinstance(event, ev.TuneEnded) or is_enough(session.snapshot())):
            seen.append(session.snapshot())
            ended.set()

    with TuneSession(plan, listen) as session:
        session.start()
        assert ended.wait(600)
    return seen[0]


@pytest.mark.slow
def test_a_deep_cache_outlives_a_rival_with_other_attention(smol):
    start = Load(str(smol), engine="llamacpp", context=256, threads=1, measure="never")
    engine = load_model(start, nothing, nothing)
    prompt = engine.encode("One, two, three, four, five, six, seven, eight, nine, ten,", False)

    def turn(load):
        engine.retune(load)
        steps = list(engine.generate(prompt, Settings(3, GREEDY), True, threading.Event()))
        return next(step.cached for step in steps if isinstance(step, ev.Prefilled)), engine.last_run[1]

    rival = replace(start, flash_attn="off")
    cached, answers = zip(*map(turn, (start, rival, start, rival, replace(rival, chunk=64))), strict=True)
    assert cached == (0, 0, *[len(prompt) - 1] * 3)
    assert all(answer == answers[0] for answer in answers)


@pytest.mark.slow
def test_exllama_goes_on_after_a_split_that_runs_out_of_memory(toy, cuda, tmp_path):
    fault = tmp_path / "fault"
    cuda.setenv("STANDIN_FAULT", str(fault))
    cuda.setenv("STANDIN_GPUS", "h100,h100")
    cuda.setenv("STANDIN_CUDA_GPUS", "2")
    # Only new processes load the stand-in driver, and the sensors run in this one.
    cuda.setattr("gputop_llm.runtime.tune.Situation", lambda *given: Situation(*given)._replace(gpu_count=2))

    def starve_the_rival(event):
        if isinstance(event, ev.TurnStarted) and event.index == 1:
            fault.write_text("memory")
        elif isinstance(event, ev.Judged):
            fault.unlink(missing_ok=True)

    load = Load(str(toy("exl2", 4)), context=512, chunk=256, flash_attn="off", measure="never")
    plan = TunePlan(load, Goal(budget_s=3600, prompt_tokens=300, gen_tokens=2))
    tune = search_until(
        plan, lambda now: now.contenders and len(now.contenders[0].search.decode) == 3, starve_the_rival
    )
    rival = tune.contenders[1]
    assert rival.load.tensor_parallel and rival.outcome == "failed" and "GPU memory" in rival.error
    assert (tune.best, tune.failure, tune.model.prefill_chunk) == (0, None, 256)


@pytest.mark.slow
@pytest.mark.servers
@pytest.mark.skipif(not SERVER.exists(), reason="llama-server is not installed")
def test_the_printed_line_starts_llama_server(smol, tmp_path):
    job = {"budget": 1, "prompt_tokens": 4, "gen_tokens": 2, "measure_roofs": "never"}
    made = gputop_llm.tune(smol, threads=1, context=256, **job).best.llama_server_command
    path = tmp_path / 'it\'s a "small" $one.gguf'
    path.symlink_to(shlex.split(made)[2])
    settings = {"chunk": 64, "kv": "q8", "draft": "ngram", "draft_tokens": 4}
    line = gputop_llm.tune(path, threads=1, context=256, **settings, **job).baseline.llama_server_command
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    variables = os.environ | {"PATH": f"{SERVER.parent}{os.pathsep}{os.environ['PATH']}"}
    with subprocess.Popen(["sh", "-c", f"exec {line} --port {port}"], env=variables) as server:
        try:
            while (answer := completion(port)) is None:
                assert server.poll() is None
                time.sleep(0.1)
        finally:
            server.kill()
    assert b'"tokens_predicted":2' in answer


def completion(port):
    try:
        with urlopen(f"http://127.0.0.1:{port}/completion", b'{"prompt": "1, 2,", "n_predict": 2}') as reply:
            return reply.read()
    except OSError:
        return None


@pytest.mark.parametrize("splits", ["auto/12,8/tensor-parallel", ["auto", (12, 8), "tensor-parallel"]])
def test_a_bench_takes_a_list_of_splits(splits):
    request = BenchRequest("m", gpu_split=splits)
    plan = plan_bench(request, request.load("m"))
    assert [varied(plan.load, variant) for variant in plan.variants] == [
        plan.load,
        replace(plan.load, gpu_split=(12, 8)),
        replace(plan.load, tensor_parallel=True),
    ]
    assert list(map(as_flags, plan.variants)) == ["--gpu-split auto", "--gpu-split 12,8", "--tensor-parallel"]


@pytest.mark.parametrize("split", ["12,8", [12, 8], ["12", "8"]])
def test_one_split_is_no_list(split):
    request = BenchRequest("m", gpu_split=split)
    plan = plan_bench(request, request.load("m"))
    assert (plan.load.gpu_split, plan.variants) == ((12, 8), ())


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"gpu_split": "3/1"}, "a slash parts whole splits"),
        ({"draft": "none,ngram"}, "race MODEL --draft"),
        ({"draft": "ngram", "draft_tokens": "2,4"}, "tune MODEL --draft"),
    ],
)
def test_a_list_that_a_bench_cannot_take_says_what_to_use(keywords, words):
    with pytest.raises(gputop_llm.BadInput, match=words):
        gputop_llm.bench("model.gguf", **keywords)
