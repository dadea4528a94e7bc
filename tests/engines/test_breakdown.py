"""Timing a step's parts on the real llama.cpp. No test here depends on how long anything takes."""

import json
import threading
from types import SimpleNamespace

import llama_cpp
import numpy as np
import pytest

import gputop_llm
from gputop_llm.core.commands import Load, Settings
from gputop_llm.core.errors import Problem
from gputop_llm.core.step_times import Merged
from gputop_llm.engines.llamacpp import part_times
from gputop_llm.engines.llamacpp.graph_parts import Node, node_parts
from gputop_llm.engines.local import breakdown
from gputop_llm.engines.local.loading import load_model
from tests.engine_process import nothing
from tests.standins.servers import Server
from tests.support import GREEDY, cli
from tests.tiny_ggufs import KINDS, WIDE, WIDTH, write_gguf

EVERY_PART = ["attention", "cache", "feed_forward", "head", "sampling", "host"]
PROMPT = list(range(10, 50))


@pytest.fixture
def engine_of(tmp_path, monkeypatch):
    monkeypatch.setattr(breakdown, "MOST_ROUNDS", 12)

    def load(kind, context=256, **options):
        file = str(write_gguf(tmp_path / f"{kind}.gguf", kind))
        return load_model(Load(file, "llamacpp", context, 1, measure="never", **options), nothing, nothing)

    return load


def generate(engine, prompt, count):
    list(engine.generate(prompt, Settings(count, GREEDY, ignore_eos=True), True, threading.Event()))
    return [*prompt, *engine.last_run[1]]


def timed(engine, context=60, cancelled=None):
    return breakdown.time_parts(engine, context, GREEDY, cancelled or threading.Event())


def logits_of_the_next_turn(engine, between, kept=None):
    conversation = generate(engine, PROMPT, 40)
    times = between(engine)
    generate(engine, [*conversation[:kept], 7, 8], 1)
    return times, np.ctypeslib.as_array(
        llama_cpp.llama_get_logits(engine._context), (engine.vocabulary,)
    ).copy()


@pytest.mark.parametrize("kind", KINDS)
def test_every_part_is_timed_and_the_next_turn_is_the_same(engine_of, kind):
    _, expected = logits_of_the_next_turn(engine_of(kind), nothing)
    times, found = logits_of_the_next_turn(engine_of(kind), timed)
    names = [name for name, _ in times.parts]
    assert [name for name in names if name != "layers"] == EVERY_PART, times.missing
    assert times.merged == Merged(mixers=(0,) if kind == "hybrid" else ())
    assert ("layers" in names) == (kind == "hybrid")
    # A window's cells come back in order, which changes the order of a sum.
    assert abs(found - expected).max() <= (1e-3 if kind == "windowed" else 0)


def test_what_lies_behind_a_sliding_window_is_kept_for_an_edited_prompt(engine_of):
    expected, found = (logits_of_the_next_turn(engine_of("windowed"), act, 30)[1] for act in (nothing, timed))
    assert found == pytest.approx(expected, abs=1e-3)


def test_without_room_for_two_contexts_the_first_makes_way_and_comes_back(engine_of, monkeypatch):
    _, expected = logits_of_the_next_turn(engine_of("dense"), nothing)
    real, sizes = part_times.open_context, []

    def open_context(model, tokens, *more, **options):
        sizes.append(tokens)
        if len(sizes) == 1:
            raise Problem("out of memory")
        return real(model, tokens, *more, **options)

    monkeypatch.setattr(part_times, "open_context", open_context)
    times, found = logits_of_the_next_turn(engine_of("dense"), timed)
    assert len(times.parts) == 6 and sizes[0] == sizes[1] < sizes[2] == 256
    assert np.array_equal(found, expected)


def test_a_stopped_breakdown_says_so_and_leaves_the_cache(engine_of):
    stopped = threading.Event()
    stopped.set()
    _, expected = logits_of_the_next_turn(engine_of("hybrid"), nothing)
    times, found = logits_of_the_next_turn(engine_of("hybrid"), lambda engine: timed(engine, 60, stopped))
    assert "stopped" in times.missing and not times.parts
    assert np.array_equal(found, expected)


@pytest.mark.parametrize("kind", ["dense", "hybrid"])
def test_the_steps_are_at_the_context_asked_for_even_after_a_probe_or_in_a_full_cache(
    engine_of, kind, monkeypatch
):
    real, depths = part_times._decode, []

    def decode(context, tokens):
        real(context, tokens)
        if len(tokens) == 1:
            depths.append(llama_cpp.llama_memory_seq_pos_max(llama_cpp.llama_get_memory(context), 0) + 1)

    monkeypatch.setattr(part_times, "_decode", decode)
    engine = engine_of(kind)
    generate(engine, PROMPT, 256 - len(PROMPT))
    for context, before in ((150, nothing), (255, nothing), (150, engine.time_step)):
        before(4)
        depths.clear()
        assert timed(engine, context).parts
        assert context <= min(depths) <= max(depths) <= context + (8 if kind == "hybrid" else 0)


@pytest.mark.parametrize("options", [{"flash_attn": "off"}, {"kv": "q8"}, {"draft": "ngram"}], ids=str)
def test_other_settings_keep_every_part(engine_of, options):
    engine = engine_of("dense", **options)
    generate(engine, PROMPT, 40)
    assert [name for name, _ in timed(engine).parts] == EVERY_PART


def test_an_engine_that_cannot_says_which_can():
    times = timed(SimpleNamespace(info=SimpleNamespace(title="llama-server")))
    assert times.missing.startswith("llama-server does not") and "--engine llamacpp" in times.missing


def parts_of(names):
    nodes = [Node(name, "SET_ROWS" if name.startswith("cache") else "ADD") for name in names.split()]
    found = node_parts(nodes, None)
    return found and (" ".join(part[:2] for part in found[0]), found[1])


def test_nodes_are_grouped_by_boundaries_and_merged_where_one_is_missing():
    usual = "embd norm-0 cache_k_l0 cache_v_l0 node_9 kqv_out-0 node_11 ffn_inp-0 norm-0 l_out-0 norm result"
    assert parts_of(usual) == ("ho at at at ca ca at at fe fe he he", Merged())
    assert parts_of("Qcur-0 node_2 kqv_out-0 ffn_up-0 result") == ("at ca ca fe he", Merged())
    assert parts_of("norm-0 node_2 ffn_up-0 result") == ("la la fe he", Merged(mixers=(0,)))
    assert parts_of("cache_k_l0 norm-0 ffn_up-0 kqv_out-0 result") == ("ho la la la he", Merged(whole=(0,)))
    assert parts_of("node_1 node_2") is None


@pytest.mark.slow
def test_a_run_gives_the_same_text_and_bytes_that_add_up_and_replays(tmp_path):
    file, recording = write_gguf(tmp_path / "experts.gguf", "experts"), tmp_path / "run.jsonl"
    options = {
        "max_tokens": 30,
        "greedy": True,
        "ignore_eos": True,
        "threads": 1,
        "bandwidth": 50,
        "tflops": 1,
    }
    plain = gputop_llm.run(file, "Hello", **options)
    result = gputop_llm.run(file, "Hello", **options, breakdown=True, probe=True, record=recording)
    assert plain.breakdown is None and result.text == plain.text and result.decode.tokens == 29
    sizes = {part.name: part.bytes_per_token for part in result.breakdown.parts}
    assert list(sizes) == EVERY_PART
    assert sizes["feed_forward"] == 2 * 4 * (3 * WIDE * WIDTH + 4 * WIDTH + WIDTH)
    assert sum(sizes.values()) == pytest.approx(result.decode.bytes_s / result.decode.tok_s)
    assert "F experts" in str(result) and "Furthest from its roof" in str(result)
    replayed = json.loads(cli("replay", recording, "--json").stdout)
    assert replayed["breakdown"] == result.to_dict()["breakdown"]


def test_a_server_says_why_it_has_none_and_the_run_stands():
    with Server("openai") as server:
        result = gputop_llm.run(
            server.address, "one two", max_tokens=5, breakdown=True, measure_roofs="never"
        )
    assert result.text and result.breakdown.parts == []
    assert result.breakdown.missing.startswith("A server hides") and "A server hides" in str(result)
