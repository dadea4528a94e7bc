"""vLLM's real scheduler, API and metrics over a worker that only sleeps. `make test-vllm` installs it.

Our figures are compared with the worker's log of its passes. None of them is the speed of a model.
"""

import json
import random
import re
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from statistics import mean
from threading import Thread
from typing import NamedTuple

import pytest
from pytest import approx

import gputop_llm
from benchmarks.gpu_check.bench import wait_until
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load, ServerOptions, Settings
from gputop_llm.core.model import Rates
from gputop_llm.engines.servers.kinds import dialect_of
from gputop_llm.reports.server import traffic_json
from gputop_llm.runtime.chat import ChatSession
from tests.engines.servers.test_real_servers import INSTALLED, fetch, free_address, running
from tests.standins.servers import Server
from tests.support import STANDINS

pytestmark = pytest.mark.vllm

SLOTS, BLOCK_TOKENS, BANDWIDTH_GB_S = 4, 64, 20
WEIGHT_BYTES, KV_BYTES_A_TOKEN = 269_030_016, 23_040
ROOFS = {"bandwidth": BANDWIDTH_GB_S, "tflops": 10}
DRAFTING = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 3}
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Vllm(NamedTuple):
    address: str
    log: Path

    def passes(self, after, until=float("inf")):
        logged = map(json.loads, self.log.read_text().split("\n")[:-1])
        return [each for each in logged if after < each["t"] <= until]

    def is_idle(self):
        return 'running{engine="0",model_name="smol"} 0.0' in fetch(self.address, "/metrics")


@contextmanager
def vllm_server(folder, model, *flags):
    plugin = folder / "paced_platform-1.dist-info"
    plugin.mkdir()
    (plugin / "METADATA").write_text("Name: paced-platform\nVersion: 1\n")
    (plugin / "entry_points.txt").write_text("[vllm.platform_plugins]\npaced = paced_platform:register\n")
    address, log = free_address(), folder / "passes.jsonl"
    command = [
        INSTALLED / "vllm/bin/vllm", "serve", model, "--served-model-name", "smol",
        "--host", "127.0.0.1", "--port", address.split(":")[1], "--worker-cls", "paced_worker.PacedWorker",
        "--enforce-eager", "--no-async-scheduling", "--max-model-len", 8192, "--max-num-seqs", SLOTS, *flags,
    ]  # fmt: skip
    environment = {
        "PYTHONPATH": f"{folder}:{STANDINS / 'vllm'}",
        "PYTHONDONTWRITEBYTECODE": "",
        "PACED_WORKER_LOG": str(log),
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "HF_HUB_OFFLINE": "1",
    }
    with running(command, address, "/version", folder, **environment):
        yield Vllm(address, log)


@pytest.fixture(scope="module")
def plain(tmp_path_factory, smol):
    flags = ["--enable-prompt-tokens-details", "--enable-per-request-metrics"]
    with vllm_server(tmp_path_factory.mktemp("vllm"), smol, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def speculating(tmp_path_factory, smol):
    flags = ["--speculative-config", json.dumps(DRAFTING), "--per-request-spec-decode-metrics", "summary"]
    with vllm_server(tmp_path_factory.mktemp("vllm"), smol, *flags) as server:
        yield server


def random_prompt(seed, length):
    return random.Random(seed).choices(range(100, 40_000), k=length)


def post(address, path, body):
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://{address}{path}", json.dumps(body).encode(), headers)
    return _direct.open(request, timeout=60)


def open_stream(server, prompt):
    """Closing it ends the request."""
    return post(server.address, "/v1/completions", {"prompt": prompt, "max_tokens": 3000, "stream": True})


class Watched(NamedTuple):
    report: dict
    passes: list
    """Those between the two looks that the report's rates come from."""
    seconds: float
    all_passes: list

    @property
    def streams(self):
        return [stream for each in self.passes for stream in each["streams"]]


def watch(server, prompts):
    """Our report after the prompts have been decoding for some seconds, and what the worker did."""
    load = Load(
        server.address, roofs=Rates(BANDWIDTH_GB_S * 1e9, 1e13), server=ServerOptions(watch="continuously")
    )
    events = []

    def looks():
        return [event.t for event in events if isinstance(event, ev.Traffic)]

    with ChatSession(load, Settings(), 0.2, events.append) as session, ExitStack() as streams:
        session.load(server.address)
        assert wait_until(looks, 60)
        for prompt in prompts:
            streams.enter_context(open_stream(server, prompt))
        assert wait_until(lambda: len(looks()) >= 6, 60)
        snapshot = session.snapshot()
    before, last = next(pair for pair in pairwise(looks()) if pair[1] == snapshot.traffic.t)
    assert wait_until(server.is_idle, 30)
    report = traffic_json(snapshot)
    return Watched(report, server.passes(before, last), last - before, server.passes(looks()[0], last))


def bandwidth_used(passes, seconds):
    """The fraction that one read of the weights a pass, and of each stream's cache, would take."""
    contexts = sum(stream["context"] for each in passes for stream in each["streams"])
    return (len(passes) * WEIGHT_BYTES + contexts * KV_BYTES_A_TOKEN) / seconds / (BANDWIDTH_GB_S * 1e9)


def tokens_in(passes):
    return sum(len(stream["tokens"]) for each in passes for stream in each["streams"])


@pytest.mark.parametrize(("which", "passes"), [("plain", 119), ("speculating", 40)])
def test_one_request_s_figures_are_the_worker_s(request, which, passes):
    server, began = request.getfixturevalue(which), time.monotonic()
    # The limit cuts the last speculative pass short, and vLLM counts all that it accepted.
    result = gputop_llm.run(server.address, "word " * 1000, max_tokens=120, ignore_eos=True, **ROOFS)
    prefill, *decoding = server.passes(began)
    seconds = decoding[-1]["t"] - prefill["t"]
    assert len(decoding) == passes
    assert (result.speculation and result.speculation.passes) == (passes if which == "speculating" else None)
    assert (result.prompt_tokens, result.generated_tokens) == (prefill["streams"][0]["prefilled"], 120)
    assert 0 < result.ttft_s - (prefill["t"] - prefill["started"]) < 0.25
    assert result.decode.tok_s == approx(119 / seconds, rel=0.03)
    assert result.decode.memory_fraction == approx(bandwidth_used(decoding, seconds), rel=0.05)


@pytest.mark.parametrize("which", ["plain", "speculating"])
def test_a_bench_s_batch_has_the_worker_s_counts_and_rate(request, which):
    server, began = request.getfixturevalue(which), time.monotonic()
    sweep = {"prompt_tokens": 32, "gen_tokens": 91, "batch": SLOTS, "repeat": 1}
    (cell,) = gputop_llm.bench(server.address, **sweep, **ROOFS).rows
    full = [each for each in server.passes(began) if len(each["streams"]) == SLOTS][-20:]
    seconds = full[-1]["t"] - full[0]["t"]
    assert (cell.prefilled_tokens, cell.generated_tokens) == (32, 91)
    assert cell.decode.tok_s == approx(tokens_in(full[1:]) / seconds, rel=0.1)
    assert cell.decode.ceiling_fraction == approx(bandwidth_used(full[1:], seconds), rel=0.1)


def test_a_wait_in_the_queue_is_not_taken_for_prefill(plain):
    began = time.monotonic()
    with ExitStack() as others:
        for seed in range(SLOTS):
            others.enter_context(open_stream(plain, random_prompt(seed, 8)))

        def leave_after_a_wait():
            wait_until(
                lambda: 'waiting{engine="0",model_name="smol"} 1.0' in fetch(plain.address, "/metrics"), 60
            )
            time.sleep(1)
            others.close()

        Thread(target=leave_after_a_wait).start()
        result = gputop_llm.run(plain.address, "word " * 1000, max_tokens=2, **ROOFS)
    prefill = max(plain.passes(began), key=lambda each: sum(one["prefilled"] for one in each["streams"]))
    seconds = prefill["t"] - prefill["started"]
    assert result.prefill.tok_s == approx(result.prompt_tokens / seconds, rel=0.1)
    assert result.server.ttft_s == approx(result.ttft_s, abs=0.25) and result.ttft_s > seconds + 1


@pytest.mark.parametrize("which", ["plain", "speculating"])
def test_watching_gives_the_worker_s_rate_queue_context_and_latency(request, which):
    seen = watch(request.getfixturevalue(which), [random_prompt(seed, 600) for seed in range(SLOTS + 2)])
    report, context = seen.report, mean(stream["context"] for stream in seen.passes[-1]["streams"])
    assert {len(each["streams"]) for each in seen.passes} == {SLOTS}
    assert (report["running"], report["waiting"]) == (SLOTS, 2)
    assert report["tokens_per_pass"] == (approx(3) if which == "speculating" else None)
    # A pass on either edge of the second may fall on its other side.
    assert report["decode_tok_s"] == approx(tokens_in(seen.passes) / seen.seconds, rel=0.1)
    assert report["context"] == approx(context, abs=BLOCK_TOKENS + 8)
    assert report["ceiling_fraction"] == approx(bandwidth_used(seen.passes, seen.seconds), rel=0.12)
    assert report["itl_s"] == approx(SLOTS * seen.seconds / tokens_in(seen.passes), rel=0.2)
    # All were sent at about the time that the first pass began.
    first_tokens = {}
    for each in seen.all_passes:
        for stream in each["streams"]:
            if stream["tokens"]:
                first_tokens.setdefault(stream["id"], each["t"] - seen.all_passes[0]["started"])
    assert report["ttft_s"] == approx(mean(first_tokens.values()), abs=0.2)


def test_a_shared_prefix_is_not_taken_for_a_short_context(plain):
    shared = random_prompt("shared", 2048)
    seen = watch(plain, [shared + random_prompt(seed, 16) for seed in range(SLOTS)])
    prefilled = sum(stream["prefilled"] for each in seen.all_passes for stream in each["streams"])
    assert prefilled == 2048 + SLOTS * 16
    context = mean(stream["context"] for stream in seen.streams)
    assert seen.report["context"] in (None, approx(context, rel=0.1))


def test_a_repeated_run_is_read_in_full_again(plain):
    results = [gputop_llm.run(plain.address, "again " * 300, max_tokens=2) for _ in range(2)]
    prefills = [each["streams"][0]["prefilled"] for each in plain.passes(0)[-4:]]
    assert prefills == [results[0].prompt_tokens, 0] * 2 and results[1].cached_tokens == 0


def outline_of_reply(address, path, body):
    """For each chunk: whether it has a role, text and a finish reason, and the tokens that it counts."""
    with post(address, path, body) as reply:
        lines = [line for line in reply.read().decode().split("\n") if line and line != "data: [DONE]"]
    outline = []
    for chunk in (json.loads(line.removeprefix("data:")) for line in lines):
        choice = chunk["choices"][0] if chunk["choices"] else {}
        delta, count = choice.get("delta", {}), chunk.get("usage", {}).get("completion_tokens")
        has_text = bool(choice.get("text") or delta.get("content"))
        outline.append(("role" in delta, has_text, choice.get("finish_reason"), count))
    return outline


@pytest.mark.parametrize("running_counts", [True, False])
@pytest.mark.parametrize(
    ("path", "prompt"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/completions", {"prompt": "Hi"}),
    ],
)
def test_our_stand_in_streams_as_vllm_does(plain, path, prompt, running_counts):
    options = {"include_usage": True, "continuous_usage_stats": running_counts}
    body = prompt | {"max_tokens": 3, "stream": True, "stream_options": options}
    with Server("vllm") as stand_in:
        assert outline_of_reply(stand_in.address, path, body) == outline_of_reply(plain.address, path, body)


def vllm_source(name):
    (file,) = (INSTALLED / "vllm").glob(f"lib/*/site-packages/vllm/{name}")
    return file.read_text()


def test_vllm_has_the_flags_that_we_read():
    # A --no- flag is made from its opposite, and --attn-dp-size is SGLang's.
    ours = {flag.name.replace("--no-", "--") for flag in dialect_of("vllm").known_flags} - {"--attn-dp-size"}
    assert ours - set(re.findall(r'"(--[a-z-]+)"', vllm_source("engine/arg_utils.py"))) == set()


def test_each_of_vllm_s_cache_types_has_a_size():
    listed = re.search(r"CacheDType = Literal\[(.*?)\]", vllm_source("config/cache.py"), re.DOTALL)[1]
    kinds = re.findall(r'"(\w+)"', listed)
    unknown = [kind for kind in kinds if not dialect_of("vllm").kv_element_bytes({"--kv-cache-dtype": kind})]
    assert unknown == ["auto"]
