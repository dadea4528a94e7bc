"""The counting rules, on the headers of real models. expected.csv names the source of each."""

import csv

import pytest

import gputop_llm
from gputop_llm.core.roofline.work import Part
from gputop_llm.models.families.family import Family
from gputop_llm.models.families.registry import FAMILIES, family_named
from gputop_llm.models.formats.gguf_shape import gguf_shape
from tests.models.listings import LISTINGS, Listing, kept_bytes, listing

CASES = {row["case"]: row for row in csv.DictReader((LISTINGS / "expected.csv").read_text().splitlines())}
LFM2_ATTENDS = (2, 6, 10, 14, 18, 21)
TWINS = {
    "gemma-4-26b-a4b-folder": "gemma-4-26b-a4b-f16",
    "nemotron-3-nano-30b-a3b-folder": "nemotron-3-nano-30b-a3b-f16",
    "granite-4.0-h-tiny-folder": "granite-4.0-h-tiny-f16",
    "qwen3-vl-30b-a3b-folder-as-q4": "qwen3-vl-30b-a3b-f16",
    "qwen3.5-35b-a3b-folder": "qwen3.5-35b-a3b-f16",
}


def figures(shape):
    return {
        "total_params": shape.parameters,
        "active_params": shape.active_parameters,
        "weights_bytes": shape.multiplied.bytes,
        "bytes_per_token": Part(shape).decode(0).weight_bytes,
        "kv_8192": kept_bytes(shape, 8192) - shape.state_bytes,
        "kv_32768": kept_bytes(shape, 32768) - shape.state_bytes,
        "state_bytes": shape.state_bytes,
    }


def mixers(shape):
    return [(layer.attention, layer.state_bytes) for layer in shape.layers]


@pytest.mark.parametrize("case", CASES)
def test_each_case_gives_its_true_figures(case, tmp_path):
    shape = listing(case).shape(tmp_path, "Q4_K_M" if case.endswith("as-q4") else None)
    found = figures(shape)
    assert found == pytest.approx({name: int(CASES[case][name]) for name in found}, rel=0.001)
    assert shape.uncovered == ()


def test_fit_reports_the_counts_with_the_state_of_every_stream(tmp_path):
    true = {key: int(value) for key, value in CASES["qwen3-next-80b-a3b"].items() if value.isdigit()}
    result = gputop_llm.fit(
        listing("qwen3-next-80b-a3b").write(tmp_path), gpu=["H200"], context=8192, batch=4
    )
    row = result.rows[0]
    assert row.kv_bytes == 4 * (true["kv_8192"] + true["state_bytes"])
    assert (row.weights_bytes, row.weight_bytes_per_token) == (true["weights_bytes"], true["bytes_per_token"])
    assert (result.model.active_parameters, result.model.count_caveat) == (true["active_params"], None)


@pytest.mark.parametrize(("folder", "file"), TWINS.items())
def test_a_folder_and_its_gguf_count_alike(folder, file, tmp_path):
    first, second = (listing(name).shape(tmp_path / name, "Q4_K_M") for name in (folder, file))
    assert mixers(first) == mixers(second)
    assert figures(first) == pytest.approx(figures(second), rel=0.005)


@pytest.mark.parametrize(
    "name", ["lfm2-8b-a1b-served", "gemma-4-e2b", "gemma-4-26b-a4b-f16", "nemotron-3-nano-30b-a3b-f16"]
)
def test_the_tensors_stand_in_for_the_arrays_that_a_server_withholds(name):
    assert gguf_shape(listing(name).header(arrays=False)) == gguf_shape(listing(name).header())


def test_ollamas_towers_and_draft_layers_are_not_read_at_a_step():
    plain = listing("gemma-4-e2b")
    towers = ["v.blk.{0-3}.attn_k.weight F16 64x64", "mm.fc.weight F16 64x64", "mtp.fc.weight F16 64x64"]
    shape = gguf_shape(plain.changed(add=towers).header())
    assert (shape.multiplied, shape.uncovered) == (gguf_shape(plain.header()).multiplied, ())


def test_a_shared_cache_is_stored_once_and_read_by_every_layer():
    shape = gguf_shape(listing("gemma-4-e2b").header())
    assert shape.kv_elements_per_token == 12 * 512 + 3 * 1024
    assert Part(shape).decode(100).kv_bytes == 2 * 100 * (28 * 512 + 7 * 1024)


def test_a_window_of_zero_turns_llama_4s_chunks_off():
    shape = gguf_shape(listing("llama-4-scout").changed({"attention.sliding_window": 0}).header())
    assert kept_bytes(shape, 32768) == 48 * 2048 * 2 * 32768


def test_an_engine_may_store_windowed_layers_whole():
    shape = gguf_shape(listing("gpt-oss-20b").header())
    assert kept_bytes(shape, 8192, whole_windows=True) == 24 * 1024 * 2 * 8192


def test_mistrals_window_limits_what_is_read_but_llamacpp_stores_it_all(tmp_path):
    stated = {"model_type": "mistral", "sliding_window": 1024}
    shape = listing("qwen3-8b-w8a16-folder").changed(stated).shape(tmp_path)
    assert Part(shape).decode(8192).kv_bytes == 1024 * 147_456
    assert (kept_bytes(shape, 8192), shape.uncovered) == (8192 * 147_456, ())


def test_layers_may_use_different_numbers_of_experts():
    model = listing("gpt-oss-20b").changed({"expert_used_count": [2, 6] * 12})
    assert gguf_shape(model.header()).expert_share == 4 / 32


def test_no_name_belongs_to_two_families():
    assert all(family_named(name) is family for family in FAMILIES for name in family.names)
    assert type(family_named("unheard-of")) is Family


def _saved_by_transformers(model_type, **settings):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(model_type, **settings)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    tensors = {name: ("BF16", tuple(each.shape)) for name, each in model.named_parameters()}
    return Listing(config.to_diff_dict(), tensors), model.num_parameters()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings", "twin"),
    [
        ("jamba", {"num_hidden_layers": 8}, "jamba-f16"),
        ("falcon_h1", {"num_hidden_layers": 4}, "falcon-h1-f16"),
        ("gemma3n_text", {}, "gemma-3n-f16"),
        ("qwen3_next", {}, "qwen3-next-80b-a3b"),
        ("llama4_text", {}, "llama-4-scout"),
        ("gpt_oss", {"num_hidden_layers": 24, "num_local_experts": 32}, "gpt-oss-20b"),
        (
            "kimi_linear",
            {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]},
            "kimi-linear-f16",
        ),
        (
            "lfm2_moe",
            {
                "num_hidden_layers": 24,
                "layer_types": ["full_attention" if n in LFM2_ATTENDS else "conv" for n in range(24)],
            },
            "lfm2-8b-a1b-served",
        ),
        (
            "gemma4_text",
            {
                "num_hidden_layers": 30, "hidden_size": 2816, "intermediate_size": 2112,
                "num_attention_heads": 16, "num_key_value_heads": 8, "num_global_key_value_heads": 2,
                "attention_k_eq_v": True, "sliding_window": 1024, "hidden_size_per_layer_input": 0,
                "enable_moe_block": True, "num_experts": 128, "top_k_experts": 8,
                "moe_intermediate_size": 704,
            },
            "gemma-4-26b-a4b-f16",
        ),
    ],
)  # fmt: skip
def test_transformers_own_models_count_as_their_ggufs_do(model_type, settings, twin, tmp_path):
    saved, parameters = _saved_by_transformers(model_type, **settings)
    shape, expected = saved.shape(tmp_path / "folder", "Q4_K_M"), listing(twin).shape(tmp_path, "Q4_K_M")
    assert (shape.parameters, shape.uncovered) == (parameters, ())
    assert mixers(shape) == mixers(expected)
    assert figures(shape) == pytest.approx(figures(expected), rel=0.025)


@pytest.mark.slow
def test_the_real_granite_mixture_reads_under_a_third_of_itself():
    row = gputop_llm.fit("ibm-granite/granite-3.1-1b-a400m-instruct", gpu=["RTX 4090"]).rows[0]
    assert (row.weights_bytes, row.weight_bytes_per_token) == pytest.approx((2.67e9, 0.857e9), rel=0.003)
