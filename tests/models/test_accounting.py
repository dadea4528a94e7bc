import json
import math

import gguf
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.published import shape_of
from gputop_llm.core.errors import BadInput
from gputop_llm.core.roofline.work import Part
from gputop_llm.core.shape import Attention, Layer, ModelShape, Weights
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.formats.folder_shape import folder_shape
from gputop_llm.models.formats.gguf_header import read_gguf
from gputop_llm.models.formats.gguf_shape import gguf_shape
from tests import tiny_ggufs


@pytest.mark.parametrize(
    ("model", "quant", "weights", "kv", "matrices"),
    [
        ("Llama 3 8B", "Q4_K_M", 4_617_396_224, 131_072, 6_979_321_856),
        ("Llama 3 8B", "F16", 15_010_381_824, 131_072, 6_979_321_856),
        ("Llama 3 70B", "Q4_K_M", 41_921_527_808, 327_680, 68_451_041_280),
        ("Llama 3 70B", "F16", 139_008_704_512, 327_680, 68_451_041_280),
    ],
)
def test_llama3_check_values(model, quant, weights, kv, matrices):
    shape = shape_of(model, quant)
    step = Part(shape).decode(context=1)
    assert (step.weight_bytes, step.kv_bytes) == (weights, kv)
    assert sum(layer.dense.matrix_parameters for layer in shape.layers) == matrices


def test_flops_of_a_step_and_of_a_prefill():
    part, layers, head = Part(shape_of("Llama 3 8B", "F16")), 2 * 6_979_321_856, 2 * 128_256 * 4096
    per_position = 4 * 32 * 32 * 128
    assert part.decode(1000).flops == layers + head + per_position * 1000
    assert part.prefill(600, cached=100).flops == 600 * (layers + per_position * 400) + head
    assert part.prefill(600, logits=False).matrix_flops == 600 * layers
    assert part.prefill(0).bytes == 0


def test_a_prefill_reads_the_layers_once_per_chunk_and_a_batch_once_per_step():
    shape = shape_of("Llama 3 8B", "F16")
    part, layers = Part(shape), 15_010_381_824 - shape.head.bytes
    assert part.prefill(1025).weight_bytes == 3 * layers + shape.head.bytes
    one, eight = part.decode(100), part.decode(100, batch=8)
    assert (eight.weight_bytes, eight.kv_bytes, eight.flops) == (
        one.weight_bytes,
        8 * one.kv_bytes,
        8 * one.flops,
    )


def test_quantized_caches_and_layer_splits():
    shape = shape_of("Llama 3 8B", "F16")
    assert Part(shape, kv_element_bytes=34 / 32).decode(1).kv_bytes == 69_632
    first, second = Part(shape, range(10), head=False), Part(shape, range(10, 32))
    assert first.decode(77) + second.decode(77) == Part(shape).decode(77)


@given(st.integers(1, 300), st.integers(1, 300))
def test_a_window_caps_what_each_step_reads(context, steps):
    shape = ModelShape("test", (Layer(Weights(), attention=Attention(1, 1, window=128)),), Weights())
    exact = sum(2 * min(context + step, 128) for step in range(steps))
    assert Part(shape).decode(context, steps).kv_bytes == pytest.approx(exact, rel=0.002)


def write_gguf(path, architecture, settings, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in settings.items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{key}", value)
    for name, shape in tensors.items():
        writer.add_tensor(f"{name}.weight", np.zeros(shape, np.float16))
    tiny_ggufs.save(writer)
    return path


def write_folder(path, config, tensors):
    header, offset = {}, 0
    for name, (dtype, shape) in tensors.items():
        size = math.prod(shape) * {"F32": 4, "I32": 4, "F8_E4M3": 1}.get(dtype, 2)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [offset, offset + size]}
        offset += size
    text = json.dumps(header).encode()
    (path / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + bytes(offset))
    (path / "config.json").write_text(json.dumps(config))
    return ModelFolder(path)


def attention_tensors(layers):
    return {f"blk.{layer}.attn_output": (8, 8) for layer in layers}


BASICS = {"embedding_length": 64, "attention.head_count": 4, "attention.head_count_kv": 2}
HF_BASICS = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}


def test_routed_experts_count_by_the_share_that_is_read(tmp_path):
    settings = BASICS | {"block_count": 1, "expert_count": 8, "expert_used_count": 2}
    tensors = {
        "blk.0.ffn_up_exps": (8, 32, 64),
        "blk.0.ffn_up_shexp": (32, 64),
        "blk.0.ffn_gate_inp": (8, 64),
    }
    from_gguf = gguf_shape(read_gguf(write_gguf(tmp_path / "moe.gguf", "qwen2moe", settings, tensors)))
    stored = {f"model.layers.0.mlp.experts.{n}.up_proj.weight": ("BF16", [32, 64]) for n in range(8)}
    stored["model.layers.0.mlp.shared_experts.up_proj.weight"] = ("BF16", [32, 64])
    stored["model.layers.0.mlp.gate.weight"] = ("BF16", [8, 64])
    config = HF_BASICS | {"num_hidden_layers": 1, "num_experts": 8, "num_experts_per_tok": 2}
    for shape in (from_gguf, folder_shape(write_folder(tmp_path, config, stored))):
        dense, routed = 2 * (32 * 64 + 8 * 64), 2 * 8 * 32 * 64
        assert Part(shape).decode(0).weight_bytes == dense + routed / 4
        assert Part(shape).decode(0).matrix_flops == dense + routed / 4
        assert Part(shape).decode(0, batch=3).weight_bytes == dense + routed * (1 - 0.75**3)


def test_latent_attention_caches_one_latent_per_layer(tmp_path):
    settings = {"block_count": 61, "attention.head_count": 128, "attention.kv_lora_rank": 512}
    settings |= {"attention.key_length_mla": 192, "rope.dimension_count": 64}
    from_gguf = gguf_shape(
        read_gguf(write_gguf(tmp_path / "m.gguf", "deepseek2", settings, attention_tensors(range(61))))
    )
    config = {
        "num_hidden_layers": 61,
        "num_attention_heads": 128,
        "hidden_size": 7168,
        "kv_lora_rank": 512,
        "qk_rope_head_dim": 64,
    }
    for shape in (from_gguf, folder_shape(write_folder(tmp_path, config, {}))):
        assert Part(shape).decode(1).kv_bytes == 70_272
        assert Part(shape).decode(1).attention_flops == 2 * 61 * 128 * (2 * 512 + 64)


def test_windows_follow_each_architectures_pattern(tmp_path):
    settings = BASICS | {"block_count": 6, "attention.sliding_window": 100, "attention.key_length": 32}
    from_gguf = gguf_shape(
        read_gguf(write_gguf(tmp_path / "g.gguf", "gemma3", settings, attention_tensors(range(6))))
    )
    text = HF_BASICS | {
        "num_hidden_layers": 6,
        "sliding_window": 100,
        "head_dim": 32,
        "model_type": "gemma3_text",
    }
    for shape in (from_gguf, folder_shape(write_folder(tmp_path, {"text_config": text}, {}))):
        assert Part(shape).decode(1000).kv_bytes == 2 * 2 * 32 * 2 * (5 * 100 + 1000)
    unused = HF_BASICS | {"num_hidden_layers": 1, "sliding_window": 100, "use_sliding_window": False}
    assert folder_shape(write_folder(tmp_path, unused, {})).layers[0].attention.window is None


def test_layers_without_attention_cache_nothing(tmp_path):
    file = write_gguf(tmp_path / "h.gguf", "jamba", BASICS | {"block_count": 4}, attention_tensors([2]))
    assert gguf_shape(read_gguf(file)).kv_elements_per_token == 2 * 2 * 16


def test_only_a_tied_embedding_counts_and_vision_never_does(tmp_path):
    config = HF_BASICS | {"num_hidden_layers": 1}
    tensors = {
        "model.embed_tokens.weight": ("F32", [100, 64]),
        "vision_tower.encoder.layers.0.fc.weight": ("F16", [9, 9]),
    }
    assert Part(folder_shape(write_folder(tmp_path, config, tensors))).decode(0).weight_bytes == 100 * 64 * 2
    untied = folder_shape(write_folder(tmp_path, config, tensors | {"lm_head.weight": ("F16", [50, 64])}))
    assert Part(untied).decode(0).weight_bytes == 50 * 64 * 2


def test_the_real_smollm2_folder(smol):
    shape = folder_shape(ModelFolder(smol))
    assert (shape.parameters, 2 * shape.kv_elements_per_token, shape.bits_per_weight) == (
        134_515_008,
        23_040,
        16,
    )


@pytest.mark.parametrize(
    ("kind", "bits", "name"), [("exl2", 4, "EXL2"), ("exl2", 8, "EXL2"), ("gptq", 4, "GPTQ")]
)
def test_packed_folders_count_real_parameters_and_real_bytes(toy, kind, bits, name):
    folder, plain = ModelFolder(toy(kind, bits)), folder_shape(ModelFolder(toy()))
    shape = folder_shape(folder)
    assert (folder.format, shape.parameters) == (name, plain.parameters)
    assert Part(shape).decode(0).flops == Part(plain).decode(0).flops
    assert shape.multiplied.bytes == sum(t.bytes for key, t in folder.tensors.items() if "embed" not in key)
    assert bits < shape.bits_per_weight < bits + 0.7


@pytest.mark.parametrize(
    ("config", "tensor", "named"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, ("a.qweight", "I32"), "AWQ"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 8}}, ("a.qweight", "I32"), "8-bit GPTQ"),
        ({}, ("a.trellis", "I16"), "EXL3"),
        ({}, ("a.weight", "F8_E4M3"), "F8_E4M3"),
    ],
)
def test_formats_that_no_engine_runs_are_refused_by_name(tmp_path, config, tensor, named):
    with pytest.raises(BadInput, match=named):
        _ = write_folder(tmp_path, config, {tensor[0]: (tensor[1], [8, 8])}).format


def test_a_split_gguf_is_read_whole_or_names_the_missing_part(tmp_path):
    first = write_gguf(
        tmp_path / "m-00001-of-00002.gguf", "llama", BASICS | {"block_count": 2}, attention_tensors([0])
    )
    with pytest.raises(BadInput, match=r"00002-of-00002\.gguf is missing"):
        read_gguf(first)
    second = write_gguf(tmp_path / "m-00002-of-00002.gguf", "llama", {}, attention_tensors([1]))
    assert gguf_shape(read_gguf(second)).multiplied.bytes == 2 * 128


@pytest.fixture(scope="module")
def small_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    write_gguf(
        folder / "m.gguf", "llama", BASICS | {"block_count": 1, "list": [1, 2]}, attention_tensors([0])
    )
    write_folder(folder, HF_BASICS | {"num_hidden_layers": 1}, {"model.layers.0.a.weight": ("F16", [4, 4])})
    return folder, {
        name: (folder / name).read_bytes() for name in ("m.gguf", "model.safetensors", "config.json")
    }


@given(data=st.data())
def test_a_damaged_file_gives_a_shape_or_a_message(small_files, data):
    folder, originals = small_files
    for name, original in originals.items():
        damaged = bytearray(original)
        for position, byte in data.draw(
            st.lists(st.tuples(st.integers(0, len(original) - 1), st.integers(0, 255)), max_size=2)
        ):
            damaged[position] = byte
        (folder / name).write_bytes(damaged)
    for read in (lambda: gguf_shape(read_gguf(folder / "m.gguf")), lambda: folder_shape(ModelFolder(folder))):
        try:
            shape = read()
        except BadInput as error:
            assert str(folder) in str(error)
        else:
            assert shape is None or math.isfinite(Part(shape).decode(10).bytes)


def test_every_truncation_is_noticed(small_files):
    folder, originals = small_files
    (folder / "config.json").write_bytes(originals["config.json"])
    for name, read in (
        ("m.gguf", lambda: read_gguf(folder / "m.gguf")),
        ("model.safetensors", lambda: ModelFolder(folder).tensors),
    ):
        for length in range(len(originals[name])):
            (folder / name).write_bytes(originals[name][:length])
            with pytest.raises(BadInput, match=r"truncated|not a GGUF"):
                read()
