"""`fit` at the edges: searches that find nothing, busy and mixed cards, and the flags that it offers."""

import re
import shlex
from itertools import pairwise

import pytest
from msgspec.structs import replace

import gputop_llm
from gputop_llm.calls.fit import predict
from gputop_llm.cli import run as run_command
from gputop_llm.core.fit.cards import Unit, find_by_name
from gputop_llm.core.units import GIB
from gputop_llm.models.outline import read_outline
from gputop_llm.reports.words.fit_answer import answer
from gputop_llm.requests.fit import FitQuestion
from gputop_llm.sensors.catalogue import cards

HOST = {"ram": "96G", "ram_bandwidth": 60}


@pytest.fixture(autouse=True)
def no_measurements(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def offload(model="llama-3.3-70b", gpu="4090", **options):
    return gputop_llm.fit(model, gpu=gpu, **HOST | options).rows[0].offload


def on_this_machine(free_gib, model, **options):
    """`free_gib` is by kind of card, with a figure for each card of the kind."""
    own, numbers = {}, iter(range(8))
    for name, sizes in free_gib.items():
        card = find_by_name(name, cards())
        units = tuple(Unit(next(numbers), round(size * GIB)) for size in sizes)
        own[card.name] = replace(card, reported_bytes=card.memory_bytes, units=units)
    return predict(FitQuestion(model, gpu="local", **HOST | options), read_outline, own)


def test_the_ram_that_it_asks_for_is_enough():
    text = gputop_llm.fit("llama-3-70b", gpu="4090", ram=8, ram_bandwidth=60).answer
    asked = int(re.search(r"(\d+) GiB of RAM", text)[1])
    assert offload("llama-3-70b", ram=asked) and not offload("llama-3-70b", ram=asked - 1)


def test_the_offered_flags_name_the_job_that_the_placement_has_room_for():
    job = {"context": "8k", "kv": "q8", "chunk": 4096}
    result = gputop_llm.fit("gpt-oss-120b", gpu="2x 3090", **HOST | job)
    offered = result.rows[0].offload
    assert offered.flags.endswith("-c 8192 -ctk q8_0 -ctv q8_0 -ub 4096 -b 4096")
    assert offered.flags in result.answer and offload(batch=2).flags.endswith("-c 8192 -np 2")
    parsed = run_command.arguments().parse_args(["model.gguf", *shlex.split(offered.own_flags)])
    assert (parsed.gpu_layers, parsed.cpu_moe) == (offered.gpu_layers, offered.cpu_moe)
    assert (parsed.context, parsed.kv, parsed.chunk, sum(parsed.gpu_split)) == (8192, "q8", 4096, 37)


def test_a_batch_in_ram_is_not_free():
    one, some, many = (offload(batch=batch, context=256) for batch in (1, 24, 32))
    assert one.decode_tok_s < some.decode_tok_s < 8 * one.decode_tok_s
    # Each step copies what is in RAM over the bus.
    assert many.decode_tok_s < 32 * 20e9 / (many.ram_bytes - 2 * GIB)
    assert "over 32 streams" in gputop_llm.fit("llama-3.3-70b", gpu="4090", batch=32, **HOST).answer


@pytest.mark.parametrize("model", ["llama-3.3-70b", "qwen3-next-80b-a3b"])
@pytest.mark.parametrize(
    ("name", "better_and_better"),
    [
        ("ram_bandwidth", [5, 60, 400]),
        ("context", ["64k", "16k", 512]),
        ("gpu", ["4060 Ti 8GB", "4060 Ti 16GB", "2x 4060 Ti 16GB"]),
    ],
)
def test_an_offload_gains_from_what_should_help(model, name, better_and_better):
    rates = [offload(model, **{name: value}).decode_tok_s for value in better_and_better]
    assert all(slower < faster for slower, faster in pairwise(rates))


def test_a_rate_may_be_met_partly_from_the_ram_that_was_given():
    question = {"gpu": "3090", **HOST}
    result = gputop_llm.fit("gpt-oss-120b", min_tok_s=10, **question)
    assert [(row.count, row.fits) for row in result.rows] == [(1, False), (3, True)]
    assert "--n-cpu-moe" in result.answer and "RTX 3090 and RAM" in str(result)
    assert [row.count for row in gputop_llm.fit("gpt-oss-120b", min_tok_s=100, **question).rows] == [3]


def test_a_budget_does_not_recommend_an_offload_that_rests_on_an_assumed_term():
    result = gputop_llm.fit("gpt-oss-120b", gpu=["7900 XTX", "5070"], budget=1000, **HOST)
    assert result.rows[0].gpu == "RX 7900 XTX" and "On RTX 5070, for $549" in result.answer


@pytest.mark.parametrize(
    ("options", "says", "does_not_say"),
    [
        ({"gpu": "H100 SXM", "budget": 50000}, "No price is known", "--quant"),
        ({"gpu": "4090,3090", "budget": 100}, "The cheapest card, RTX 3090, costs $1,499", "--quant"),
        ({"model": None, "gpu": "4090", "budget": 100}, "costs $1,599", "--quant"),
        ({"gpu": "4090", "budget": 2000, "ram": 8, "ram_bandwidth": 60}, "more --ram", "partly"),
        ({"gpu": "4090", "budget": 2000, "engine": "vllm"}, "a larger --budget", "--ram"),
        ({"gpu": "2x 4090", "users": 9}, "fewer --users", "--min-tok-s"),
    ],
)
def test_a_search_that_finds_nothing_gives_advice_that_could_work(options, says, does_not_say):
    result = gputop_llm.fit(**{"model": "llama-3.3-70b"} | options)
    assert not result.rows and says in result.answer and does_not_say not in result.answer


def test_a_rent_that_no_row_has_leaves_the_prices_in_charge():
    result = gputop_llm.fit(
        "llama-3-8b", gpu="4090,5090,3060 12GB", users=20, hourly={"4090": 1}, budget=2000
    )
    assert result.answer.startswith("The cheapest") and result.rows[0].gpu == "RTX 3060 12GB"


def test_memory_that_a_server_leaves_unused_is_not_called_the_size_of_the_model():
    assert "take ~15.5 GiB" in gputop_llm.fit("llama-3-8b", gpu="4090", memory_share=0.3).answer
    mixed = gputop_llm.fit("llama-3-70b", gpu="4090+H100 SXM", engine="vllm")
    assert "as much as the smallest" in mixed.answer and mixed.rows[0].fewest_cards is None


@pytest.mark.parametrize(
    ("gpu", "why"), [("4090+7900 XTX", "one vendor"), ("3080 10GB+P40", "too old"), ("3x 4090", "divide")]
)
def test_a_set_that_a_server_would_refuse_does_not_run(gpu, why):
    result = gputop_llm.fit("qwen3-4b", gpu=[gpu, "T4"], quant="AWQ")
    assert not result.rows[0].fits and why in result.answer and "Memory decides" not in str(result)


def test_a_server_reads_short_prompts_together():
    one, many = (gputop_llm.fit("qwen3-4b", gpu="4090", users=n, context=16).rows[0] for n in (1, 64))
    assert many.prefill_tok_s > max(4 * one.prefill_tok_s, many.decode_tok_s)


def test_a_mixed_machine_offers_its_cards_of_one_kind_together():
    report = on_this_machine({"4090": [24, 24], "P40": [24]}, "llama-3.3-70b")
    assert [row.label for row in report.ranked[:2]] == ["2x RTX 4090", "2x RTX 4090 + P40"]


def test_a_placement_on_a_busy_card_says_so():
    idle, busy = (answer(on_this_machine({"4090": [free]}, "gpt-oss-120b")) for free in (23.5, 4))
    assert "free now" not in idle and "4.0 GiB is free now, too little" in busy
