"""The path that a packed model takes on a GPU, against plain torch over its dequantized weights."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from gputop_llm.models.conversion.exl2_writer import Exl2Conversion
from gputop_llm.models.formats.folder import ModelFolder
from tests.engine_process import UNPAGED, decode_and_batch, nothing
from tests.support import mean_kl
from tests.tiny_models import VOCABULARY, random_gptq, write_tiny, write_tiny_gemma3

FUSED = ("q_attn_forward_1", "q_attn_forward_2", "q_mlp_forward_")
CACHE_KERNELS = ("fp16_to_q_kv", "q_to_fp16_kv")
STEPS = 12
# The answers cross from the first page of the cache into the second.
PROMPTS = np.random.default_rng(0).integers(3, VOCABULARY, (3, 250)).tolist()
SHORT_PROMPTS = [prompt[:20] for prompt in PROMPTS]
BOTH_PATHS = pytest.mark.parametrize("paged", [False, True], ids=["unpaged", "paged"])


@pytest.fixture
def divergence(on_standins):
    """The worst stream's mean KL from the reference, of one stream token by token and then of a batch."""

    def measure(folder, reference, paged, prompts=SHORT_PROMPTS, variables=None, fused=FUSED, **options):
        variables = (variables or {}) | ({} if paged else UNPAGED)
        info, runs = on_standins(decode_and_batch, folder, prompts, STEPS, options, **variables)
        assert info.attention.startswith("paged" if paged else "unpaged")
        assert [logits.shape[:2] for logits, _ in runs] == [(1, STEPS), (len(prompts), STEPS)]
        worst = 0
        for logits, calls in runs:
            assert all(calls[name] >= STEPS * len(info.shape.layers) for name in fused), calls
            assert [bool(calls[name]) for name in CACHE_KERNELS] == [options.get("kv", "f16") != "f16"] * 2
            for prompt, rows in zip(prompts, logits, strict=False):
                with torch.inference_mode():
                    expected = reference(torch.tensor([prompt + rows.argmax(-1).tolist()[:-1]])).logits
                worst = max(worst, mean_kl(expected[0, -STEPS:], rows))
        return worst

    return measure


@BOTH_PATHS
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"packer": random_gptq}),
        ("llama", {"mlp_bias": True, "attention_bias": True}),
        ("qwen2", {}),
        ("qwen3", {}),
        ("gemma2", {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16}),
        ("starcoder2", {"layer_norm_epsilon": 1e-5, "sliding_window": None}),
        ("cohere", {}),
    ],
    ids=[
        "mixed widths",
        "gptq",
        "folded bias",
        "qkv bias",
        "head norms",
        "post-norms",
        "no gate",
        "parallel",
    ],
)
def test_permuted_models_of_each_kind_match_plain_torch(divergence, tmp_path, family, settings, paged):
    assert divergence(tmp_path, write_tiny(tmp_path, family, **settings), paged) < 1e-4


@BOTH_PATHS
def test_gemma_3_matches_plain_torch(divergence, tmp_path, paged):
    assert divergence(tmp_path, write_tiny_gemma3(tmp_path, window=256), paged) < 1e-4


@pytest.mark.slow
@BOTH_PATHS
def test_each_cache_costs_only_its_rounding(divergence, tmp_path, paged):
    reference = write_tiny(tmp_path)
    f16, q8, q4 = (divergence(tmp_path, reference, paged, PROMPTS, kv=kv) for kv in ("f16", "q8", "q4"))
    assert f16 < q8 < 1e-3 < q4 < 0.05


@BOTH_PATHS
@pytest.mark.parametrize(("kv", "limit"), [("f16", 1e-4), ("q8", 1e-3)])
def test_tensor_parallelism_matches_plain_torch(divergence, tmp_path, paged, kv, limit):
    reference = write_tiny(tmp_path, "qwen2", intermediate_size=256)
    gpus = {"STANDIN_GPUS": "a100,h100", "STANDIN_CUDA_GPUS": "2"}
    fused = ["tp_mlp_forward_", "tp_attn_forward_paged_"] if paged else ["tp_mlp_forward_"]
    found = divergence(tmp_path, reference, paged, variables=gpus, fused=fused, tensor_parallel=True, kv=kv)
    assert found < limit


def test_an_old_gpu_prefills_the_same_without_grouped_heads(divergence, tmp_path):
    assert divergence(tmp_path, write_tiny(tmp_path), False, variables={"STANDIN_CAPABILITY": "7"}) < 1e-4


def _dequantized(tensors, name):
    """One width, in groups of 32, as our writer packs. Gives (outputs, inputs)."""
    bits = int(tensors[f"{name}.q_groups"][0])

    def values(words, width):
        stream = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), -1, bitorder="little")
        return np.packbits(stream.reshape(len(words), -1, width), -1, "little")[..., 0].astype(np.float32)

    scales = ((values(tensors[f"{name}.q_scale"], 4) + 1) / 16) ** 2 * tensors[f"{name}.q_scale_max"][:, None]
    return (values(tensors[f"{name}.q_weight"].T, bits) - 2 ** (bits - 1)) * scales.T.repeat(32, 1)


@pytest.fixture(scope="module")
def packed_smol(smol, tmp_path_factory):
    """SmolLM2 at 4 bits, the same weights in transformers, and two real prompts of one length."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    folder = tmp_path_factory.mktemp("smol") / "4.0bpw"
    Exl2Conversion(ModelFolder(smol), 4).write(folder, nothing)
    tensors = {name: t for file in folder.glob("*.safetensors") for name, t in load_file(file).items()}
    reference = AutoModelForCausalLM.from_pretrained(smol, dtype=torch.float32)
    for name, module in reference.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.weight = torch.nn.Parameter(torch.from_numpy(_dequantized(tensors, name)))
    texts = (
        "The Moon is the only natural satellite of the Earth, and it takes about a month to go around it.",
        "To bake a loaf of bread you need flour, water, salt and yeast, and a few hours for it to rise.",
    )
    return folder, reference, [ids[:18] for ids in AutoTokenizer.from_pretrained(smol)(texts).input_ids]


@pytest.mark.slow
@BOTH_PATHS
@pytest.mark.parametrize(("kv", "limit"), [("f16", 1e-4), ("q8", 2e-3), ("q4", 0.2)])
def test_smollm2_matches_plain_torch(divergence, packed_smol, paged, kv, limit):
    folder, reference, prompts = packed_smol
    assert divergence(folder, reference, paged, prompts, kv=kv, context=256) < limit
