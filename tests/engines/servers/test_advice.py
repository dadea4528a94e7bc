"""Each sign names the flag in the server's own spelling, and what the evidence leaves open gets no word."""

import pytest
from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.folds.conditions import Conditions
from gputop_llm.core.folds.run import Phase
from gputop_llm.core.model import CPU, Server
from gputop_llm.core.readings import Gpu
from gputop_llm.core.sweep import Cell
from gputop_llm.core.trial import Stream
from gputop_llm.engines.servers.counters import Counters
from gputop_llm.engines.servers.describe import _with_offloading
from gputop_llm.engines.servers.dialect import Served
from gputop_llm.engines.servers.meter import Meter
from gputop_llm.models.outline import read_outline
from gputop_llm.reports.server import traffic_json, traffic_text
from gputop_llm.reports.words.server_advice import bench_advice, watching_advice
from gputop_llm.tui.panels import draw_traffic
from tests.scenes import BenchScene, Scene, model

LLAMA = "llama-server"
QUEUE = {"waiting": 9, "running": 1, "kv_fraction": 0.12, "queue_is_steady": True}
ALONE = {"decode_tok_s": 150, "running": 1, "batch": 1, "context": 100}
DEEP = {"decode_tok_s": 400, "running": 8, "batch": 8, "context": 8000}


def served(kind, flags, context=8192, **facts):
    server = Server("http://localhost:1", **{"pids": (1,), "flags": tuple(flags.items())} | facts)
    return model(engine=kind, server=server, context=context)


def watched(info, **traffic):
    scene = Scene(info)
    scene.emit(lambda t: ev.Traffic(t, **traffic))
    return scene.snapshot()


def said(info, **traffic):
    return " ".join(advice.text for advice in watching_advice(watched(info, **traffic)))


@pytest.mark.parametrize(
    ("kind", "flags", "traffic", "words"),
    [
        (LLAMA, {"--parallel": "1"}, QUEUE, "9 requests wait while the cache is 12% full: raise -np from 1"),
        ("vllm", {"--max-num-seqs": "1"}, QUEUE, "raise --max-num-seqs from 1."),
        ("sglang", {}, QUEUE, "raise --max-running-requests."),
        ("vllm", {}, QUEUE | {"kv_fraction": 0.98}, "98% full: raise --gpu-memory-utilization, or lower"),
        ("sglang", {"--mem-fraction-static": "0.5"}, {"preempted": 3}, "--mem-fraction-static from 0.5"),
        (LLAMA, {"--ctx-size": "16384"}, {"longest_context": 8100}, "holds 8,192: raise -c from 16384"),
        (LLAMA, {}, DEEP, "set -ctk q8_0 -ctv q8_0 -fa on"),
        ("vllm", {}, DEEP, "set --kv-cache-dtype fp8"),
        (LLAMA, {"--ubatch-size": "16"}, {"prompted": 900}, "passes of only 16: raise -ub from 16."),
        (LLAMA, {"--ubatch-size": "16", "--batch-size": "32"}, {"prompted": 900}, "16, and -b with it"),
        (LLAMA, {"--no-cache-prompt": "on"}, {"prompted": 900}, "drop --no-cache-prompt"),
        ("vllm", {"--no-enable-prefix-caching": "on"}, {"prompted": 900}, "set --enable-prefix-caching"),
        ("sglang", {"--disable-radix-cache": "on"}, {"prompted": 900}, "drop --disable-radix-cache"),
        ("ollama", {"OLLAMA_KEEP_ALIVE": "5s"}, {"reloads": 2}, "2 times: raise OLLAMA_KEEP_ALIVE from 5s"),
        (LLAMA, {}, ALONE, "try --spec-type"),
        ("sglang", {}, ALONE, "try --speculative-algorithm"),
        (LLAMA, {"--spec-draft-n-max": "16"}, {"acceptance": 0.1}, "lower --spec-draft-n-max from 16"),
        ("vllm", {}, {"acceptance": 0.1}, "lower num_speculative_tokens in --speculative-config"),
    ],
)
def test_a_sign_names_its_flag(kind, flags, traffic, words):
    assert words in said(served(kind, flags), **traffic)


@pytest.mark.parametrize(
    ("info", "traffic"),
    [
        (served(LLAMA, {"--parallel": "1"}), QUEUE | {"queue_is_steady": False}),
        (served("vllm", {"--max-num-seqs": "64"}), QUEUE),
        (served("vllm", {}), QUEUE | {"prefill_tok_s": 5000}),
        (served("vllm", {}), QUEUE | {"kv_fraction": 0.85}),
        (served("openai", {}), QUEUE),
        (served(LLAMA, {}, pids=()), DEEP),
        (replace(served(LLAMA, {}), kv_element_bytes=1.06), DEEP),
        (served(LLAMA, {"--ubatch-size": "512"}), {"prompted": 9000}),
        (served(LLAMA, {"--ubatch-size": "16", "--no-cache-prompt": "on"}), {"prompted": 20}),
        (served(LLAMA, {}, drafter="ngram"), ALONE | {"acceptance": 0.7}),
        (served(LLAMA, {}), ALONE | {"decode_tok_s": 10}),
        (served(LLAMA, {}), {"running": 16, "batch": 16, "decode_tok_s": 2000, "context": 100}),
    ],
)
def test_no_word_where_the_evidence_does_not_decide(info, traffic):
    assert said(info, **traffic) == ""


@pytest.mark.parametrize(
    ("kind", "flags", "words"),
    [
        (LLAMA, {"--n-gpu-layers": "20"}, "raise -ngl from 20"),
        (LLAMA, {"--n-gpu-layers": "99", "--n-cpu-moe": "12"}, "lower --n-cpu-moe from 12"),
        ("vllm", {"--cpu-offload-gb": "4"}, "lower --cpu-offload-gb from 4"),
        ("ollama", {}, "raise num_gpu"),
    ],
)
def test_weights_on_the_cpu(kind, flags, words):
    assert words in said(served(kind, flags, offloaded=True, gpu_share=0.6))


def test_a_large_context_matters_only_where_it_displaces_weights():
    assert "lower num_ctx from 131072" in said(served("ollama", {}, 131072, offloaded=True), context=500)
    assert said(served("ollama", {}, 131072), context=500) == ""


def test_offloading_needs_a_gpu():
    def offloaded(vram, flags):
        held = {Gpu(0, "GPU-0", "card"): vram} if vram else {}
        return _with_offloading(Server(""), held, flags, Served(LLAMA, "m"), outline).offloaded

    outline, few = read_outline("llama-3-8b:Q4_0"), {"--n-gpu-layers": "4"}
    assert offloaded(6e9, few) and offloaded(2e9, {})
    assert not offloaded(0, few) and not offloaded(6e9, {})


@pytest.mark.parametrize(
    ("threads", "own_cores", "other_cores", "words"),
    [
        (32, 16, 0, "lower -t from 32 to 8."),
        (8, 4, 12, "lower -t from 8 to 4."),
        (2, 2, 0, "raise -t from 2 to 7."),
        (8, 8, 0, ""),
        (2, 2, 13, ""),
    ],
)
def test_threads_against_free_cores(threads, own_cores, other_cores, words):
    info = served(LLAMA, {"--threads": str(threads)}, physical_cores=8)
    info = replace(info, cores=16, placements=(replace(info.placements[0], device=CPU),))
    seen = Conditions(worker_cpu_pct=100 * own_cores, other_cpu_cores=other_cores)
    advice = watching_advice(replace(watched(info), in_flight=Phase("decode", conditions=seen)))
    assert [each.change.words + "." for each in advice] == ([words] if words else [])


def test_the_meter_gives_the_signals():
    meter, start = Meter(), {"running": 2, "waiting": 3, "preempted": 7, "drafted": 0, "accepted": 0}
    first = meter.read(0, Counters(start))
    second = meter.read(1, Counters(start | {"preempted": 9, "drafted": 200, "accepted": 20}))
    assert (first.queue_is_steady, first.preempted, first.acceptance) == (False, None, None)
    assert (second.queue_is_steady, second.preempted, second.acceptance) == (True, 2, 0.1)


@pytest.mark.parametrize("width", [36, 76, 120])
def test_every_view_shows_it(width):
    snapshot = watched(served(LLAMA, {"--parallel": "1"}), **ALONE | QUEUE)
    panel = " ".join(line.plain.strip() for line in draw_traffic.traffic(snapshot, width, 6).lines)
    assert "raise -np from 1" in panel and "raise -np from 1" in traffic_text(snapshot, 200)
    advice = traffic_json(snapshot)["advice"][0]
    assert (advice["cause"], advice["flag"], advice["value"]) == ("queue", "-np", "1")


def benched(info, *trials):
    scene = BenchScene([cell for cell, _ in trials], repeats=1, info=info)
    for _, streams in trials:
        scene.begin_cell()
        scene.emit(ev.Measured, tuple(streams))
    return " ".join(advice.text for advice in bench_advice(scene.finish().snapshot()))


def stream(first_t, prefilled=128, tokens=64, stall_s=0.0):
    arrivals = tuple(first_t + 0.05 * n + stall_s * (n > 9) for n in range(tokens))
    return Stream(0, prefilled, 0, tokens, arrivals)


def test_a_bench_finds_that_requests_take_turns():
    one = Cell(), [stream(0.5)]
    in_turn = Cell(batch=4), [stream(0.5 + 3.7 * n) for n in range(4)]
    together = Cell(batch=4), [stream(2)] * 4
    assert "raise OLLAMA_NUM_PARALLEL." in benched(served("ollama", {}), one, in_turn)
    assert benched(served("ollama", {}), one, together) == benched(served("vllm", {}), one, in_turn) == ""
    assert "raise --max-num-seqs from 1" in benched(served("vllm", {"--max-num-seqs": "1"}), in_turn)


def test_a_bench_finds_stalls_a_short_context_and_a_prompt_that_is_read_again():
    arriving, info = Cell(2048, rate=1), served("sglang", {"--chunked-prefill-size": "8192"})
    assert "lower --chunked-prefill-size from 8192" in benched(info, (arriving, [stream(2, 2048, stall_s=2)]))
    assert benched(info, (arriving, [stream(2, 2048)])) == ""
    assert "raise num_ctx from 150" in benched(served("ollama", {}, 150), (Cell(), [stream(1, tokens=22)]))
    deep, info = Cell(depth=1000), served(LLAMA, {"--cache-ram": "0"})
    assert "raise --cache-ram from 0" in benched(info, (deep, [stream(9, 1128)]))
    assert benched(info, (deep, [stream(1)])) == ""
