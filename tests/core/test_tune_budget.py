"""What a search does when its starting point is slow, and which contenders are worth its time."""

import pytest
from msgspec.structs import replace

from gputop_llm.core.commands import Load
from gputop_llm.core.sweep import Cell, Pace
from gputop_llm.core.tuning.allowance import TurnTimes
from gputop_llm.core.tuning.goal import Goal
from gputop_llm.core.tuning.space import Situation, options, size_job
from tests.core.test_search import CELL, Machine, model


def test_a_deep_cache_is_filled_once_and_again_for_the_proof():
    times = TurnTimes()
    times.add(0, 10, once_s=9)
    assert times.round_s([0, 1, 2], leader=0) == 3
    assert (times.proof_s([0], 1000), times.proof_s([0], 30), times.patience_s) == (24, 12, 55)


def test_a_fast_rival_does_not_cost_what_the_slow_start_does():
    times = TurnTimes()
    times.add(0, 7)
    times.add(1, 0.5)
    assert times.round_s([0, 1], leader=0) == 7.5


def test_a_slow_start_gets_a_shorter_job():
    assert size_job(Goal(budget_s=25), Pace(1 / 10, 1 / 2), 4096) == Cell(8, 4)
    assert size_job(Goal(budget_s=25), Pace(1 / 300, 1 / 60), 4096) == Cell(32, 8)


def test_the_last_turns_go_to_a_rival_rather_than_to_the_start_alone():
    result = Machine(lambda load, _: 20 if load.threads == 4 else 10, turns=4).result()
    assert [(trial["label"], trial["ratio"]) for trial in result["trials"][1:]] == [
        ("--threads 4", pytest.approx(2))
    ]


@pytest.mark.parametrize(
    ("present", "tokens", "sizes"),
    [(16, 64, [512]), (16, 200, [512, 128, 64]), (512, 64, None), (64, 1024, [512, 256, 128])],
)
def test_the_default_chunk_stands_for_all_that_hold_the_prompt(present, tokens, sizes):
    info = replace(model(), prefill_chunk=present)
    found = options("chunk", Situation(Load("m"), info, 1, Goal("prefill"), Cell(tokens, 2), 4, 0, None))
    assert found == ([Load("m", chunk=size) for size in sizes] if sizes else "one_pass")


@pytest.mark.parametrize(
    ("attention", "expected"),
    [("unpaged torch", "no_flash"), ("paged flash-attn", [Load("m", flash_attn="off")])],
)
def test_flash_attention_is_turned_off_only_if_it_is_on(attention, expected):
    info = replace(model("GPU-1"), engine="exllamav2", attention=attention)
    assert options("flash_attn", Situation(Load("m"), info, 1, Goal(), CELL, 4, 1, None)) == expected
