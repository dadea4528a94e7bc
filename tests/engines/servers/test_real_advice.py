"""A real llama-server, started wrongly: following the advice lowers a count that load cannot change."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import gputop_llm
from benchmarks.gpu_check.bench import wait_until
from gputop_llm.reports.words.server_advice import watching_advice
from tests.engines.servers.hosting import hosted
from tests.engines.servers.test_real_servers import fetch, free_address, llama_server

pytestmark = pytest.mark.servers

ROOFS = {"bandwidth": 1000, "tflops": 1000}
LONG_PROMPT = " word" * 520


@contextmanager
def started(folder, flags):
    """`flags` holds a value, or None for a switch."""
    words = [word for pair in flags.items() for word in pair if word is not None]
    with llama_server(folder, free_address(), "--metrics", "--no-warmup", *words) as address:
        yield address


def counter(address, name):
    return int(re.search(rf"(?m)^llamacpp:{name} (\d+)", fetch(address, "/metrics"))[1])


def complete(address, prompt, tokens):
    body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True}
    return json.loads(fetch(address, "/v1/completions", body))


def about(cause, advice):
    return next((each for each in advice if each["cause"] == cause), None)


def advice_while(address, cause, work):
    """What a watcher says of the cause, once it has looked both before and after the work."""
    with hosted(address, watch="continuously") as watcher:
        assert wait_until(lambda: watcher.snapshot().traffic, 60)
        work()
        assert wait_until(lambda: watcher.snapshot().traffic.prompted, 60)
        return about(cause, [each.to_json() for each in watching_advice(watcher.snapshot())])


def test_more_slots_serve_a_queue_in_fewer_passes(tmp_path):
    def bench(flags):
        with started(tmp_path, flags) as address:
            sweep = {"prompt_tokens": [8], "gen_tokens": [32], "batch": [4], "repeat": 1}
            result = gputop_llm.bench(address, **sweep, **ROOFS)
            return about("slots", result.to_dict()["advice"]), counter(address, "n_decode_total"), str(result)

    advice, passes, text = bench({"-np": 1})
    assert (advice["flag"], advice["value"]) == ("-np", "1") and advice["text"] in text
    advice, fewer, _ = bench({advice["flag"]: 4})
    assert advice is None and fewer < 0.6 * passes


def test_a_watcher_sees_the_queue(tmp_path):
    with ThreadPoolExecutor() as others, started(tmp_path, {"-np": 1}) as address:
        for _ in range(3):
            others.submit(complete, address, "Once", 3000)
        assert wait_until(lambda: counter(address, "requests_deferred") == 2, 60)
        advice = gputop_llm.traffic(address, **ROOFS).server.advice[0]
    assert advice.text == "2 requests wait while every slot is busy: raise -np from 1, and -c with it."


def test_a_larger_batch_reads_a_prompt_in_fewer_passes(tmp_path):
    def watch(flags):
        with started(tmp_path, flags) as address:
            advice = advice_while(address, "small_chunks", lambda: complete(address, " word" * 200, 1))
            return advice, counter(address, "n_decode_total")

    advice, passes = watch({"-b": 32})
    assert (advice["flag"], advice["value"]) == ("-b", "32") and passes >= 7
    advice, fewer = watch({advice["flag"]: 512})
    assert advice is None and fewer <= 2


def test_the_prefix_cache_reads_a_repeated_prompt_once(tmp_path):
    def watch(flags):
        with started(tmp_path, {"-np": 1} | flags) as address:
            advice = advice_while(
                address, "prefix_cache_off", lambda: [complete(address, LONG_PROMPT, 1) for _ in range(2)]
            )
            return advice, counter(address, "prompt_tokens_total")

    flags = {"--no-cache-prompt": None}
    advice, tokens = watch(flags)
    assert "drop --no-cache-prompt" in advice["text"] and tokens == 1040
    del flags[advice["flag"]]
    advice, fewer = watch(flags)
    assert advice is None and fewer < 530
