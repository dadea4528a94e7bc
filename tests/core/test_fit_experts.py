"""Experts, hybrids and several cards. The measured figures are rows of the sources that docs/fit.md cites."""

import pytest
from msgspec.structs import replace

from gputop_llm.core.fit.calibration import Measurement
from gputop_llm.core.fit.card_sets import local_choices, pooled
from gputop_llm.core.fit.cards import Unit
from gputop_llm.core.fit.footprint import Job
from gputop_llm.core.fit.prediction import Predictor
from gputop_llm.core.fit.structure import Structure
from gputop_llm.core.shape import Attention, Layer, ModelShape, Weights
from gputop_llm.models.outline import read_outline
from gputop_llm.sensors.catalogue import card_named as card
from tests.support import cli_json


def predictor(name, **job):
    return Predictor(read_outline(name).shape, "", Job(**job))


@pytest.mark.parametrize(
    ("name", "gpu", "context", "chunk", "phase", "tok_s"),
    [
        ("gpt-oss-20b:MXFP4", "RTX 3090", 512, 512, "prefill", 4703),
        ("gpt-oss-20b:MXFP4", "RTX 3090", 512, 128, "prefill", 2019),
        ("gpt-oss-20b:MXFP4", "RTX 5080", 128, 512, "decode", 222.4),
        ("qwen3-30b-a3b:Q8_0", "GB10", 2048, 2048, "prefill", 2987),
        ("qwen3-30b-a3b:Q8_0", "GB10", 32, 2048, "decode", 61.06),
        ("gpt-oss-120b:MXFP4", "M2 Ultra 76-core", 2048, 2048, "prefill", 1649),
    ],
)
def test_a_narrow_range_holds_published_results_of_experts(name, gpu, context, chunk, phase, tok_s):
    rate = getattr(predictor(name, context=context, chunk=chunk).predict(card(gpu)), phase)
    assert rate.low < tok_s < rate.high < 2.2 * rate.low


def test_a_hybrid_whose_mlps_are_layers_has_half_layers():
    weights = Weights(100, 100, 100)
    attends, recurs, mlp = (
        Layer(weights, attention=Attention(8, 8)),
        Layer(weights, state_bytes=4),
        Layer(weights),
    )

    def layers(*each):
        return Structure.of(ModelShape("any", each, weights)).layers

    assert (layers(attends, recurs), layers(attends, mlp), layers(attends, mlp, recurs, mlp)) == (2, 1.5, 2)


@pytest.mark.parametrize("stored", [True, False])
def test_a_measured_mixture_of_experts_is_predicted_as_measured(stored):
    name = "qwen3-30b-a3b:Q4_K_M"
    own, bits = predictor(name, context=512), read_outline(name).shape.bits_per_weight
    run = Measurement("", "llamacpp", None, "m", 48, bits, own.step, 150, own.prompt, 512, 3000)
    row = own.predict(card("RTX 4090"), 1, [replace(run, structure=own.structure) if stored else run])
    assert (row.decode.tok_s, row.prefill.tok_s) == pytest.approx((150, 3000))


@pytest.mark.parametrize(("engine", "lead"), [("llamacpp", 1.6), ("llamacpp-2024", 2.2)])
def test_one_a100_prefills_a_70b_faster_than_four_small_cards(engine, lead):
    large = predictor("llama-3-70b:Q4_K_M", context=1024, engine=engine)
    one, four = large.predict(card("A100 PCIe 80GB")).prefill, large.predict(card("RTX 4000 Ada"), 4).prefill
    assert one.tok_s == pytest.approx(727, rel=0.1) and four.low < 306 < four.high
    assert one.tok_s > lead * four.tok_s and not four.assumed


def test_an_overlap_is_credited_only_where_it_was_measured():
    def gain(name, engine):
        each = predictor(name, context=8192, engine=engine)
        one, four = (each.predict(card("RTX 4090"), count).prefill for count in (1, 4))
        return four.tok_s / one.tok_s, four.assumed

    assert gain("llama-3-8b:Q4_K_M", "llamacpp") == (1, True)
    assert gain("qwen3-30b-a3b:Q4_K_M", "llamacpp") == (1, False)
    assert gain("llama-3-8b:Q4_K_M", "llamacpp-2024") == (pytest.approx(10994 / 4040, rel=0.1), False)


def test_what_no_result_supports_is_marked_as_assumed():
    plain, parallel = (predictor("llama-3-8b:Q4_K_M", tensor_parallel=each) for each in (False, True))
    assert not plain.predict(card("RTX 3090"), 2).decode.assumed
    assert parallel.predict(card("RTX 3090"), 2).decode.assumed
    assert plain.predict(card("RX 7900 XTX")).decode.assumed


def test_mixed_cards_take_turns_in_proportion_to_their_memory():
    each, large, small = predictor("llama-3-8b:Q4_K_M"), card("RTX 4090"), card("RTX 3060 12GB")
    row = each.predict(*pooled([large, small]))
    step_s = sum(share / each.predict(one).decode.tok_s for one, share in ((large, 2 / 3), (small, 1 / 3)))
    assert row.decode.tok_s == pytest.approx(1 / step_s)
    assert (row.label, row.price_usd, row.watts) == ("RTX 4090 + RTX 3060 12GB", 1599 + 329, 450 + 170)
    assert row.count * row.card.usable_bytes == 36 * 2**30 and row.free_bytes is None


def test_this_machines_cards_are_used_together_with_what_is_free(monkeypatch):
    monkeypatch.setenv("STANDIN_GPUS", "rtx4090,a100,rtx4090")
    rows = cli_json("fit", "llama-3-70b", "--quant", "Q8_0", "--gpu", "local", "--ram-bandwidth", 50)["rows"]
    assert [(row["count"], row["fits"]) for row in rows[:3]] == [(3, True), (2, False), (1, False)]
    assert rows[0]["available_bytes"] == pytest.approx((2 * 24564 + 81920) << 20)
    assert 0 < rows[0]["free_bytes"] < rows[0]["available_bytes"]


def test_a_model_can_fit_the_cards_but_not_what_is_free():
    busy = replace(card("RTX 4090"), reported_bytes=24 * 2**30, units=(Unit(0, 2**30), Unit(1, 5 * 2**30)))
    choices = local_choices([busy, replace(card("RX 7900 XTX"), reported_bytes=24 * 2**30)])
    rows = [predictor("llama-3-8b:Q4_K_M").predict(*choice) for choice in choices]
    assert [(row.count, row.fits, row.fits_now, row.free_bytes) for row in rows] == [
        (2, True, False, 6 * 2**30),
        (1, True, False, 5 * 2**30),
        (1, True, None, None),
    ]
