"""Tiny models of several families, packed with what calibrated files have: permutations and mixed widths.

The levels are drawn at random and the weights computed from them, so nothing here rounds, and nothing is
shared with the product's packer or with the stand-ins.
"""

import json

import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# Not a multiple of 32, so that the head is padded.
VOCABULARY = 259
SIZES = {
    "vocab_size": VOCABULARY, "hidden_size": 192, "intermediate_size": 320, "num_hidden_layers": 2,
    "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 4096,
    "tie_word_embeddings": False, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip


def _words(values, bits):
    """Each row of `values` as one little-endian stream of bits."""
    stream = np.unpackbits(values.astype(np.uint8)[..., None], -1, bits, "little").reshape(len(values), -1)
    return np.ascontiguousarray(np.packbits(stream, -1, "little")).view("<i4")


def random_exl2(inputs, outputs, random):
    """The tensors by suffix, and the weights that they stand for, as (outputs, inputs)."""
    columns = outputs + -outputs % 32
    # Every width once, and the rows that are left over in the last group.
    widths, sizes = [8, 6, 5, 4, 3, 2], [32] * 5 + [inputs - 160]
    largest = np.array([6 / 2**bits / inputs**0.5 for bits in widths]).astype(np.float16)
    codes = random.integers(8, 16, (len(widths), columns))
    scales = ((codes + 1) ** 2).astype(np.float16) * (largest / np.float16(256))[:, None]
    levels = [random.integers(0, 2**bits, (columns, size)) for bits, size in zip(widths, sizes, strict=True)]
    packed = [_words(group, bits) for group, bits in zip(levels, widths, strict=True)]
    groups = [
        (group - 2 ** (bits - 1)) * scale[:, None].astype(np.float32)
        for group, bits, scale in zip(levels, widths, scales, strict=True)
    ]
    starts = np.cumsum([0] + [group.shape[1] for group in packed[:-1]])
    packed_row = random.permutation(inputs)
    tensors = {
        "q_weight": np.hstack(packed).T,
        "q_scale": _words(codes, 4),
        "q_scale_max": largest,
        "q_groups": np.stack([widths, starts], 1).ravel().astype(np.int16),
        "q_invperm": packed_row.astype(np.int32),
    }
    return tensors, np.hstack(groups)[:outputs, packed_row]


def random_gptq(inputs, outputs, random):
    """As `random_exl2`, with the rows in activation order."""
    levels, zeros = random.integers(0, 16, (outputs, inputs)), random.integers(6, 9, (inputs // 32, outputs))
    scales = (random.uniform(0.15, 0.3, zeros.shape) / inputs**0.5).astype(np.float16)
    group = random.permutation(inputs) // 32
    tensors = {
        "qweight": _words(levels, 4).T,
        "qzeros": _words(zeros, 4),
        "scales": scales,
        "g_idx": group.astype(np.int32),
    }
    return tensors, (levels - (zeros[group] + 1).T) * scales[group].T.astype(np.float32)


def _write_tokenizer(folder):
    pieces = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def write_tiny(folder, family="llama", packer=random_exl2, **settings):
    """Gives the same model in transformers, in FP32. With no `packer` the folder holds FP16."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(family, **SIZES | settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    random, tensors = np.random.default_rng(0), {}
    for name, parameter in model.named_parameters():
        is_matrix = parameter.ndim == 2 and "embed" not in name and "norm" not in name
        if is_matrix and packer and (name != "lm_head.weight" or packer is random_exl2):
            parts, values = packer(*reversed(parameter.shape), random)
            tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
        else:
            values = random.normal(0, parameter.shape[-1] ** -0.5 if is_matrix else 0.3, parameter.shape)
            if "norm" in name:
                values += parameter.detach().numpy()
            tensors[name] = values = values.astype(np.float16)
        parameter.data = torch.tensor(values).float()
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: np.ascontiguousarray(part) for name, part in tensors.items()}, folder / "model.safetensors"
    )
    stated = {key: value for key, value in config.to_dict().items() if value is not None}
    (folder / "config.json").write_text(json.dumps(stated | {"architectures": [type(model).__name__]}))
    _write_tokenizer(folder)
    return model


def write_tiny_gemma3(folder, window):
    """Laid out as the 12B is: a multimodal model whose config states no length."""
    model = write_tiny(folder, "gemma3_text", sliding_window=window, query_pre_attn_scalar=32)
    weights = folder / "model.safetensors"
    save_file({f"language_model.{name}": part for name, part in load_file(weights).items()}, weights)
    text = SIZES | {"model_type": "gemma3_text", "sliding_window": window, "query_pre_attn_scalar": 32}
    del text["max_position_embeddings"]
    config = {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "text_config": text,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return model
