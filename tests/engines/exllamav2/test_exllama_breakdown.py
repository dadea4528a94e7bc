"""A step's parts by CUDA events, through the real package. The stand-in's events read a clock that we set."""

import sys
import threading
from unittest import mock

import pytest

from gputop_llm.engines.local import breakdown
from tests.engine_process import UNPAGED, generate, load
from tests.support import GREEDY
from tests.tiny_models import write_tiny

PROMPT = list(range(3, 43))


def kernel_calls_by_part(folder, options):
    """The clock counts calls of three kernels, each with a weight that tells it from the others."""
    from exllamav2_ext import calls

    def clock():
        return calls["q_attn_forward_1"] + 100 * calls["q_mlp_forward_"] + 10_000 * calls["fp16_to_q_kv"]

    engine = load(folder, **options)
    answer = generate(engine, PROMPT, 30)
    shadows = [set(vars(module)) for module in engine._model.modules]
    with mock.patch.object(breakdown, "MOST_ROUNDS", 9):
        real = breakdown.time_parts(engine, 55, GREEDY, threading.Event())
        with mock.patch.object(sys.modules["sitecustomize"], "time", mock.Mock(perf_counter=clock)):
            counted = breakdown.time_parts(engine, 55, GREEDY, threading.Event())
    assert shadows == [set(vars(module)) for module in engine._model.modules]
    assert engine.last_run == (PROMPT, answer) and generate(engine, PROMPT, 30) == answer
    return real, dict(counted.parts), len(engine.info.shape.layers)


@pytest.mark.parametrize(
    ("family", "kv", "variables"),
    [("llama", "q8", UNPAGED), ("llama", "f16", {}), ("cohere", "f16", UNPAGED)],
    ids=["quantized cache", "paged", "parallel"],
)
def test_each_kernel_falls_into_its_part(on_standins, tmp_path, family, kv, variables):
    write_tiny(tmp_path, family)
    real, counted, layers = on_standins(kernel_calls_by_part, tmp_path, {"kv": kv}, **variables)
    names = [name for name, seconds in real.parts if seconds > 0]
    assert names == ["attention", "cache", "feed_forward", "head", "sampling", "host"]
    expected = {"attention": 1, "feed_forward": 100, "cache": 10_000 * (kv != "f16"), "head": 0}
    assert {name: counted[name] / layers for name in expected} == pytest.approx(expected)


def reason(folder):
    engine = load(folder, tensor_parallel=True)
    generate(engine, PROMPT, 2)
    return breakdown.time_parts(engine, 41, GREEDY, threading.Event()).missing


def test_tensor_parallelism_is_refused_with_the_fix(on_standins, tmp_path):
    write_tiny(tmp_path, "qwen2", intermediate_size=256)
    assert "Drop it" in on_standins(reason, tmp_path, STANDIN_CUDA_GPUS="2", STANDIN_GPUS="h100,h100")
