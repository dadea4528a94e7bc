"""Drafts, their lengths and their totals, with scripted texts and pass times."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputop_llm.engines.drafting.drafters import ModelSource, NgramSource
from gputop_llm.engines.drafting.speculator import new_speculator, top_margin
from gputop_llm.reports.words.speculation import outcome, parting_sentence, speculation_json
from tests.support import GREEDY

LENGTHS = (1, 2, 3, 7, 15)
CLEAR_LOGITS = np.tile([0.0, 5.0], (40, 1))


def decode(prompt, answer, token_cost, fixed=None, model=None):
    """The totals of a model that writes `answer`. A pass takes 1 s, and `token_cost` a drafted token."""
    speculator = new_speculator(model, 10_000, fixed, LENGTHS, on_gpu=False)
    speculator.start(prompt, GREEDY, False)
    speculator.opened_with(answer[0])
    done = 1
    while done < len(answer):
        draft = speculator.propose(len(answer) - done)
        assert len(draft) < len(answer) - done
        right = next((n for n, token in enumerate(draft) if token != answer[done + n]), len(draft))
        speculator.passed(draft, answer[done : done + right + 1], 1 + token_cost * len(draft), CLEAR_LOGITS)
        done += right + 1
    return speculator.final_totals()


class Counter:
    """A small model that always says one more than the last token."""

    context, chunk, vocabulary = 1000, 4, 10_000

    def __init__(self):
        self.cache = []

    def keep_prefix(self, length):
        del self.cache[length:]
        return length

    def next_token(self, tokens):
        assert len(tokens) <= self.chunk
        self.cache += tokens
        return tokens[-1] + 1


def test_an_ngram_follows_the_longest_match_and_goes_round_a_loop():
    source, tokens = NgramSource(), [1, 2, 3, 4, 50, 51, 9, 3, 4, 60, 1, 2, 3, 4]
    source.chances(tokens, 2)
    assert source.draft(tokens, 2) == [50, 51]
    source.start([], False)
    source.chances([7, 8, 7, 8], 5)
    assert source.draft([7, 8, 7, 8], 5) == [7, 8, 7, 8, 7]
    source.start([], False)
    assert source.chances([1, 2, 3], 5) == []


@given(st.lists(st.integers(0, 3), min_size=2, max_size=60), st.sampled_from([None, 1, 4]))
def test_tokens_are_passes_plus_accepted(answer, fixed):
    totals = decode([0, 1, 2], answer, 0.1, fixed)
    assert totals.passes + totals.accepted == len(answer) - 1 and totals.accepted <= totals.drafted


def test_copying_gains_and_text_with_no_repeats_drafts_nothing():
    text = list(range(200))
    copied = decode(text, text, 0.1)
    assert copied.speedup > 4 and outcome(copied).startswith("It gains")
    fresh = decode(text, list(range(500, 700)), 0.1)
    assert fresh.drafted == 0 and outcome(fresh).startswith("Nothing was drafted")


def test_it_backs_off_where_a_fixed_length_loses():
    misleading = [token for n in range(100) for token in (1, 2, 3, 100 + n)]
    assert decode([0], misleading, 0.25).speedup > 0.97
    fixed = decode([0], misleading, 0.25, fixed=7)
    assert fixed.speedup < 0.9 and "It loses" in outcome(fixed) and "rejected" in outcome(fixed)


def test_it_stops_drafting_if_every_token_costs_a_whole_pass():
    text = list(range(400))
    assert decode(text, text, 1.2).speedup > 0.95
    assert "Arithmetic" in outcome(decode(text, text, 1.2, fixed=7))


@given(st.lists(st.integers(0, 4), min_size=1, max_size=12))
def test_a_draft_models_cache_always_holds_the_text(accepted_counts):
    model, tokens = Counter(), list(range(10))
    source = ModelSource(model, 10_000)
    source.start(tokens, False)
    for accepted in accepted_counts:
        draft = source.draft(tokens, 4)
        assert model.cache == tokens + draft[:-1]
        tokens = [*tokens, *draft[:accepted], 500]


def test_a_draft_model_that_is_always_wrong_is_tried_ever_more_rarely():
    totals = decode([0], list(range(2000, 1500, -1)), 0.25, model=Counter())
    assert totals.accepted == 0 and 0 < totals.passes - totals.times.plain_passes < 25
    assert speculation_json(totals)["draft_passes"] >= totals.drafted


def test_a_near_tie_is_named():
    assert top_margin(np.array([3.0, 1.0, 2.5])) == 0.5
    speculator = new_speculator(None, 10, 1, LENGTHS, on_gpu=False)
    speculator.start([1], GREEDY, False)
    speculator.opened_with(1)
    speculator.passed([1], [1, 0], 1, np.array([[0.0, 5.0], [1.004, 1.0]]))
    totals = speculator.final_totals()
    assert speculation_json(totals)["near_tie_at_token"] == 2
    assert totals.close_calls[0].margin == pytest.approx(0.004)
    run = type("Run", (), {"speculation": totals})
    assert "token 3, a near tie: the two best logits were 0.004 apart" in parting_sentence("ngram", run, 2)
    assert "no near tie" in parting_sentence("ngram", run, 1)
