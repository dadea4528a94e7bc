"""Replies whose chunks are not one token and one pass each."""

import json
import random

import pytest
from pytest import approx

from gputop_llm.core import events as ev
from gputop_llm.core.folds.bench_row import RowTally
from gputop_llm.core.folds.gaps import Gaps
from gputop_llm.core.folds.state import State
from gputop_llm.core.sweep import Cell, Limits
from gputop_llm.engines.servers.answer import Answer
from gputop_llm.reports.run_json import run_json
from gputop_llm.reports.run_text import run_text
from tests.engines.servers.cases import KV_BYTES, PARAMETERS, WEIGHT_BYTES, served_model, stream_of
from tests.engines.servers.hosting import hosted
from tests.standins.servers import Server, delta, event, usage

# Four passes a second, at a mean context of 12 + 8.5 tokens, use 70% of this.
MODEL = served_model(4 * (WEIGHT_BYTES + 20.5 * KV_BYTES) / 0.7)


def answered(chunks, drafter=None, emit=lambda event: None):
    answer = Answer(emit, str, drafter)
    answer.reply.stamps["sent"] = 0
    for t, chunk in chunks:
        answer.reply.feed(json.dumps(chunk), t)
    answer.settle(9, cold=True, caches=False)
    return answer.reply


def snapshot_of(chunks, drafter=None):
    state = State()
    for each in (ev.LoadStarted(0, "m"), ev.Loaded(0, MODEL, None), ev.Asked(0, "x"), ev.RunStarted(0, None)):
        state.apply(each)
    answered(chunks, drafter, state.apply)
    state.apply(ev.RunEnded(9, "length"))
    return state.snapshot()


def result_of(chunks, drafter=None):
    snapshot = snapshot_of(chunks, drafter)
    return run_json(snapshot, snapshot.run, False, False)


def chunk_a_pass(last):
    """The first token, and then four passes of four, with running counts."""
    chunks = [(0.3 + n / 4, delta(content="a") | usage(12, 1 + 4 * n)) for n in range(5)]
    return [*chunks, (1.3, {"choices": []} | last)]


VLLM_DRAFTS = {"num_draft_tokens": 20, "num_accepted_draft_tokens": 12, "num_spec_steps": 4}
SPECULATING = {
    "llama-server": (stream_of("llama-speculation"), None, 12),
    "vllm": (chunk_a_pass({"metrics": {"speculative_decoding": VLLM_DRAFTS}}), None, 20),
    "vllm, whose last draft ran over the limit": (
        chunk_a_pass({"metrics": {"speculative_decoding": VLLM_DRAFTS | {"num_accepted_draft_tokens": 14}}}),
        None,
        20,
    ),
    "sglang": (chunk_a_pass({"sglext": {"spec_tokens_details": {"spec_verify_ct": 4}}}), None, None),
    "no counts": (chunk_a_pass({}), "model", None),
}


@pytest.mark.parametrize("case", SPECULATING)
def test_a_pass_reads_the_weights_once(case):
    chunks, drafter, drafted = SPECULATING[case]
    result = result_of(chunks, drafter)
    decode, speculation = result["decode"], result["speculation"]
    assert (decode["tok_s"], decode["ceiling_fraction"]) == (approx(16), approx(0.7))
    assert decode["flops_s"] == approx((4 + (drafted or 12)) * 2 * PARAMETERS)
    assert (result["time_per_token"]["stalls"], result["time_per_token"]["median_s"]) == (0, approx(1 / 16))
    counts = {"passes": 4, "drafted": drafted, "accepted": 12, "tokens_per_pass": 4}
    assert counts.items() <= speculation.items() and speculation["acceptance"] == (drafted and 12 / drafted)
    assert speculation["estimated"] == (case == "no counts") and "own reads" in speculation["note"]


def test_the_text_tells_of_drafts_and_n_grams_need_no_caveat():
    text = run_text(snapshot_of(stream_of("llama-speculation"), "ngram").run, False, (), 200)
    assert "a pass over 4 passes; 12 of 12 drafted tokens accepted (100%).\n" in text


def test_chunks_of_several_tokens_alone_prove_no_speculation():
    result = result_of(chunk_a_pass({}))
    assert result["speculation"] is None and "if the server speculates" in result["decode"]["note"]


def long_drafts(spacing):
    """Two passes of 40 tokens, as llama-server sends them in a bench: with timings only at the end."""
    chunks = [(0.3 + spacing * ((n + 39) // 40), delta(content="a")) for n in range(81)]
    timings = {"prompt_n": 12, "cache_n": 0, "predicted_n": 81, "draft_n": 78, "draft_n_accepted": 78}
    return [*chunks, (9, delta("length") | {"timings": timings})]


def test_a_bench_counts_passes_and_takes_no_long_draft_for_a_proxy():
    assert answered(long_drafts(0)).buffered
    tally = RowTally(Cell(12, 81), Limits(), MODEL, None)
    tally.measured((answered(long_drafts(0.25)).stream(0),))
    row = tally.row()
    assert (row.decode.total.value, row.per_token.median_s) == (approx(160), approx(1 / 160))
    assert row.decode.phase.verdict.memory_fraction == approx(0.7, rel=0.01)
    assert "speculates: 40" in row.warnings[0]


@pytest.mark.parametrize(
    ("passes", "stalls"),
    [
        ([(0.03, 1)] * 9 + [(0.4, 16)] * 3, 0),
        ([(0.03, 1)] * 3 + [(0.06, 16)] * 9, 0),
        ([(0.25, 4)] * 9 + [(2, 4)], 1),
    ],
)
def test_a_stall_is_slow_both_as_a_pass_and_by_the_token(passes, stalls):
    gaps = Gaps()
    for position, (wait, tokens) in enumerate(passes):
        gaps.add(position, wait, tokens)
    spread = gaps.spread()
    assert spread.stalls == sum(gap > spread.stall_s for _, gap in spread.timeline) == stalls


def test_a_pass_told_token_by_token_is_the_same_pass():
    draw, whole, pieces = random.Random(1), Gaps(), Gaps()
    for position in range(700):
        wait, tokens = draw.expovariate(20), draw.choice([1, 1, 2, 5])
        whole.add(position, wait, tokens)
        pieces.add(position, wait)
        for _ in range(tokens - 1):
            if draw.random() < 0.1:
                pieces.spread()
            pieces.extend(0, 1)
    assert pieces.spread() == whole.spread()


def test_reasoning_that_is_never_sent_is_counted_but_not_timed():
    result = result_of(stream_of("openai-hidden-reasoning"))
    assert (result["generated_tokens"], result["decode"]["tok_s"]) == (51, approx(10))
    assert result["prefill"]["tok_s"] is None and "reasoning" in result["prefill"]["note"]


def test_long_chunks_with_no_running_count():
    result = result_of(stream_of("openai-long-chunks"))
    assert (result["generated_tokens"], result["decode"]["tok_s"]) == (40, approx(32))
    assert result["decode"]["estimated"] and result["time_per_token"] is None
    assert answered(stream_of("openai-long-chunks")).stream(0).gaps == approx([1 / 32] * 4)


def test_a_refused_extra_does_not_cost_the_token_counts():
    def reply(body):
        if "ignore_eos" in body:
            return 400, {"error": "unknown field"}
        chunks = [chunk for _, chunk in stream_of("openai-long-chunks")]
        return [event(chunk) for chunk in chunks if "usage" not in chunk or "stream_options" in body]

    with Server() as server, hosted(server.address) as session:
        server.reply = reply
        assert session.run(40, ignore_eos=True).generated_tokens == 40


@pytest.mark.parametrize("opening", ["llama-swap loading model: acme/chat\n", "━━━━━"])
def test_llama_swaps_progress_is_no_output(opening):
    chunks = stream_of("llama-swap-loading")
    chunks[0][1]["choices"][0]["delta"]["reasoning_content"] = opening
    result = result_of(chunks)
    assert (result["ttft_s"], result["decode"]["tok_s"], result["reasoning"]) == (2, approx(10), None)
    assert result["prefill"]["tok_s"] is None and "loading" in result["prefill"]["note"]


def test_vllms_time_to_first_token_leaves_out_its_queue():
    result = result_of(chunk_a_pass({"metrics": {"time_to_first_token_ms": 100, "queue_time_ms": 150}}))
    assert (result["server"]["ttft_s"], result["prefill"]["tok_s"]) == (approx(0.25), approx(120))
