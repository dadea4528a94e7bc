"""One matrix of 512 inputs and 256 outputs, as each packer stores it."""

import pytest

from gputop_llm.models.outline import local_outline
from tests.models.listings import Listing, parse_tensors

CONFIG = {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": 256, "num_attention_heads": 4}
MODULE = "model.layers.0.mlp.down_proj"


def compressed(*schemes):
    groups = {f"group_{n}": {"weights": {"num_bits": b, "group_size": g}} for n, (b, g) in enumerate(schemes)}
    return {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": groups}}


def mlx(**own):
    return {"quantization": {"bits": 4, "group_size": 64, **({MODULE: own} if own else {})}}


BNB_TABLES = "weight.absmax U8 2048; weight.quant_map F32 16; weight.quant_state.bitsandbytes__nf4 U8 170"
PACKINGS = {
    "NVFP4": ({}, "weight U8 256x256; weight_scale F8_E4M3 256x32; weight_scale_2 F32; input_scale F32"),
    "compressed NVFP4": (
        compressed((4, 16)),
        "weight_packed U8 256x256; weight_scale F8_E4M3 256x32; weight_global_scale F32 1",
    ),
    "compressed 4-bit": (
        compressed((4, 128)),
        "weight_packed I32 256x64; weight_scale BF16 256x4; weight_zero_point I32 32x4; weight_shape I64 2",
    ),
    "two schemes": (compressed((4, 128), (8, 128)), "weight_packed I32 256x128; weight_scale F16 256x4"),
    "FP8": ({}, "weight F8_E4M3 256x512; weight_scale_inv F32 2x4"),
    "MLX": (mlx(), "weight U32 256x64; scales F16 256x8; biases F16 256x8"),
    "MLX, finer": (mlx(), "weight U32 256x96; scales F16 256x8; biases F16 256x8"),
    "MLX, own": (mlx(bits=8, group_size=32), "weight U32 256x128; scales F16 256x16; biases F16 256x16"),
    "bitsandbytes 4-bit": ({}, f"weight U8 65536x1; {BNB_TABLES}"),
    "bitsandbytes 4-bit in BF16": ({}, f"weight BF16 32768x1; {BNB_TABLES}"),
    "bitsandbytes 8-bit": ({}, "weight I8 256x512; SCB F32 256; weight_format U8"),
    "EXL3": ({}, "trellis I16 32x16x56; suh F16 512; svh F16 256; mcg I32"),
    "old EXL3": ({}, "trellis I16 32x16x64; su I16 32; sv I16 16; mul1 I32"),
    "AWQ": ({"quantization_config": {"bits": 4}}, "qweight I32 512x32; qzeros I32 4x32; scales F16 4x256"),
    "8-bit GPTQ": ({}, "qweight I32 128x256; qzeros I32 4x64; scales F16 4x256; g_idx I32 512"),
    "BitNet": ({"quantization_config": {"quant_method": "bitnet"}}, "weight U8 64x512; weight_scale BF16 1"),
}


def outline(folder, config, parts):
    tensors = parse_tensors(f"{MODULE}.{part.strip()}" for part in parts.split(";"))
    return local_outline(Listing(CONFIG | config, tensors).write(folder))


@pytest.mark.parametrize("packing", PACKINGS)
def test_parameters_are_the_matrixs_and_bytes_are_all_that_is_stored(packing, tmp_path):
    found = outline(tmp_path, *PACKINGS[packing])
    weights, stored = found.shape.multiplied, sum(tensor.bytes for tensor in found.headers.tensors.values())
    assert (weights.parameters, weights.matrix_parameters, weights.bytes) == (512 * 256, 512 * 256, stored)
    assert found.quantized("Q8_0").shape.multiplied.bytes == 512 * 256 * 34 // 32
    assert found.shape.uncovered == ()


@pytest.mark.parametrize(
    ("config", "parts"),
    [
        ({}, "weight I32 256x64"),
        ({}, "W_q U8 256x256"),
        (compressed((4, None), (8, None)), "weight_packed I32 256x128; weight_scale F16 256x1"),
    ],
)
def test_a_packing_that_the_header_does_not_settle_is_named(config, parts, tmp_path):
    (gap,) = outline(tmp_path, config, parts).shape.uncovered
    assert gap.affects == "weights" and "packing" in gap.what
