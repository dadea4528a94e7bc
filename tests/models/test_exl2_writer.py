"""The round-to-nearest EXL2 writer, read back by a plain decoder of the format."""

import json
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from gputop_llm.core.errors import BadInput
from gputop_llm.models.conversion import exl2_packing
from gputop_llm.models.conversion.exl2_packing import pack_matrix, packed_layout
from gputop_llm.models.conversion.exl2_writer import Exl2Conversion
from gputop_llm.models.formats.folder import ModelFolder


def quiet(*args, **kwargs):
    pass


def bit_fields(words, bits):
    """Each row of words as one little-endian stream, cut into numbers of that many bits."""
    stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), axis=1, bitorder="little")
    return stream.reshape(len(words), -1, bits) @ 2 ** np.arange(bits)


def restored(tensors, prefix=""):
    """As (outputs, inputs)."""
    bits = int(tensors[f"{prefix}q_groups"][0])
    units = tensors[f"{prefix}q_scale_max"] * np.float16(1 / 256)
    scales = (bit_fields(tensors[f"{prefix}q_scale"], 4) + 1) ** 2 * units.astype(float)[:, None]
    return (bit_fields(tensors[f"{prefix}q_weight"].T, bits) - 2 ** (bits - 1)) * scales.repeat(32, 0).T


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected.astype(float))


def small_model(path, layers=1, width=64, mlp=128, change=None, **config):
    """A tied Qwen2, so with biases, whose vocabulary is no multiple of 32."""
    shapes = {"model.embed_tokens.weight": (70, width), "model.norm.weight": (width,)}
    for layer in range(layers):
        own = {f"self_attn.{letter}_proj.weight": (width, width) for letter in "qkvo"}
        own |= {f"self_attn.{letter}_proj.bias": (width,) for letter in "qkv"}
        own |= {"mlp.gate_proj.weight": (mlp, width), "mlp.up_proj.weight": (mlp, width)}
        own |= {"mlp.down_proj.weight": (width, mlp)}
        own |= {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in own.items()}
    random = np.random.default_rng(0)
    tensors = {name: random.normal(0, 0.05, shape).astype(np.float16) for name, shape in shapes.items()}
    tensors = {name: tensor for name, tensor in (tensors | (change or {})).items() if tensor is not None}
    path.mkdir()
    save_file(tensors, path / "model.safetensors")
    settings = {
        "architectures": ["Qwen2ForCausalLM"], "num_hidden_layers": layers, "hidden_size": width,
        "intermediate_size": mlp, "num_attention_heads": 2, "vocab_size": 70, "tie_word_embeddings": True,
    }  # fmt: skip
    (path / "config.json").write_text(json.dumps(settings | config))
    (path / "tokenizer.json").write_text("{}")
    return path


# Each bit halves the error.
@pytest.mark.parametrize(
    ("bits", "most"), [(2, 0.39), (3, 0.19), (4, 0.1), (5, 0.05), (6, 0.025), (8, 0.0065)]
)
def test_every_width_decodes_to_its_matrix_across_blocks_and_padding(bits, most, monkeypatch):
    monkeypatch.setattr(exl2_packing, "_BLOCK_WEIGHTS", 64 * 96)
    weight = np.random.default_rng(bits).normal(0, 0.02, (150, 96))
    weight[:, 32:64] = 0
    packed = pack_matrix(weight, bits)
    assert [(name, tensor.shape) for name, tensor in packed.items()] == [
        (name, shape) for name, (_, shape) in packed_layout(150, 96, bits).items()
    ]
    assert packed["q_groups"].tolist() == [bits, 0, bits, bits, bits, 2 * bits]
    found = restored(packed)
    assert found.shape == (160, 96) and not found[150:].any() and not found[:, 32:64].any()
    assert relative_error(found[:150], weight) < most


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_the_scale_search_beats_the_scale_that_clips_nothing(bits):
    weight = np.random.default_rng(0).standard_t(5, (256, 128))
    searched = relative_error(restored(pack_matrix(weight, bits)), weight)
    assert searched < 0.95 * relative_error(restored(pack_matrix(weight, bits, search=False)), weight)


def test_a_folder_keeps_norms_and_biases_and_packs_a_tied_head(tmp_path):
    source, target = small_model(tmp_path / "source"), tmp_path / "out"
    conversion = Exl2Conversion(ModelFolder(source), 3)
    conversion.write(target, quiet)
    before, after = (load_file(folder / "model.safetensors") for folder in (source, target))
    for name, tensor in before.items():
        if name.endswith("_proj.weight"):
            assert 0.1 < relative_error(restored(after, name.removesuffix("weight")), tensor) < 0.2
        else:
            assert np.array_equal(after[name], tensor)
    assert relative_error(restored(after, "lm_head.")[:70], before["model.embed_tokens.weight"]) < 0.03
    assert (ModelFolder(target).format, ModelFolder(target).rounding) == ("EXL2", "round-to-nearest")
    assert sum(file.stat().st_size for file in target.iterdir()) <= conversion.output_bytes
    with pytest.raises(BadInput, match="already EXL2"):
        Exl2Conversion(ModelFolder(target), 2)


def test_memory_does_not_grow_with_the_layers(tmp_path):
    peaks = []
    for layers in (1, 16):
        folder = ModelFolder(small_model(tmp_path / f"in{layers}", layers, 256, 512))
        tracemalloc.start()
        Exl2Conversion(folder, 8).write(tmp_path / f"out{layers}", quiet)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 2**20 < (tmp_path / "out16/model.safetensors").stat().st_size / 8


UP = "model.layers.0.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"architectures": ["MixtralForCausalLM"]}, "it is a MixtralForCausalLM"),
        ({"mlp": 96}, "multiple of 64"),
        ({"width": 48}, "multiples of 32"),
        ({"vocab_size": "many"}, "no usable vocab_size"),
        ({"vocab_size": 71}, "config.json implies"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ({"change": {UP: None}}, "lacks the tensor"),
        ({"change": {"model.extra.weight": np.ones(4, np.float16)}}, "unexpected tensor"),
        ({"change": {UP: np.full((128, 64), np.nan, np.float16)}}, "not finite"),
        ({"change": {"model.norm.weight": np.full(64, 1e6, np.float32)}}, "not finite"),
    ],
)
def test_what_it_does_not_know_is_refused(tmp_path, options, words):
    folder = ModelFolder(small_model(tmp_path / "source", **options))
    with pytest.raises(BadInput, match=words):
        Exl2Conversion(folder, 4).write(tmp_path / "out", quiet)
