"""ExLlamaV2's logits against plain torch over the dequantized weights. This runs in a process of its own."""

import json
import threading
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from benchmarks import random_model
from benchmarks.gpu_check.answers import Finding, Steps
from benchmarks.gpu_check.with_torch import import_library, load_engine, quiet
from gputop_llm.core.commands import KvPrecision, Load, Sampling, Settings
from gputop_llm.engines.engine import filler_tokens
from gputop_llm.models.formats.folder import ModelFolder

_MOST_KL = 1e-3
_CACHE_BITS = {"f16": None, "q8": 8, "q4": 4}
# A quantized cache may do this many times the damage of plain rounding to the same bits.
_CACHE_MARGIN = 5
# Rounding may swap two nearly equal logits. A token picked at random falls short by about 4.
_MOST_SHORTFALL = 0.25
_CONTEXT = 512


def _rounded(values: Any, bits: int | None) -> Any:
    """To nearest, in groups of 32, as a quantized cache might hold them."""
    if bits is None:
        return values
    groups = values.unflatten(-1, (-1, 32))
    step = groups.abs().amax(-1, keepdim=True) / (2 ** (bits - 1) - 1)
    return ((groups / step).round() * step).flatten(-2)


def _plain_logits(folder: Path, tokens: list[int], cache_bits: int | None = None) -> Any:
    """Llama's forward pass in FP32 on the CPU, sharing no code with ExLlamaV2."""
    config = json.loads((folder / "config.json").read_text())
    weights = {
        name.removesuffix(".weight"): w.float() for name, w in load_file(folder / "model.safetensors").items()
    }
    width = config["hidden_size"]
    head = width // config["num_attention_heads"]
    angles = torch.arange(len(tokens))[:, None] * config["rope_theta"] ** -(torch.arange(0, head, 2) / head)

    def norm(x: Any, name: str) -> Any:
        return rms_norm(x, [width], weights[name], config["rms_norm_eps"])

    def rotate(x: Any) -> Any:
        a, b = x.chunk(2, -1)
        return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

    x = weights["model.embed_tokens"][tokens]
    for layer in (f"model.layers.{index}" for index in range(config["num_hidden_layers"])):
        y = norm(x, f"{layer}.input_layernorm")
        q, k, v = (
            (y @ weights[f"{layer}.self_attn.{n}_proj"].T).view(1, len(x), -1, head).transpose(1, 2)
            for n in "qkv"
        )
        k, v = _rounded(rotate(k), cache_bits), _rounded(v, cache_bits)
        mixed = scaled_dot_product_attention(rotate(q), k, v, is_causal=True, enable_gqa=True)
        x = x + mixed.transpose(1, 2).reshape(len(x), -1) @ weights[f"{layer}.self_attn.o_proj"].T
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up, down = (weights[f"{layer}.mlp.{n}_proj"].T for n in ("gate", "up", "down"))
        x = x + (silu(y @ gate) * (y @ up)) @ down
    return norm(x, "model.norm") @ weights["lm_head"].T


def _mean_kl(expected: Any, found: Any) -> float:
    expected, found = expected.log_softmax(-1), found.float().cpu().log_softmax(-1)
    return float((expected.exp() * (expected - found)).sum(-1).mean())


def one_pass(model: Any, plain: Path, length: int) -> Finding:
    tokens = filler_tokens(length, model.config.vocab_size)
    found = model.forward(torch.tensor([tokens]))[0, :, : model.config.vocab_size]
    return Finding(
        f"one pass of {length} tokens", "KL", _mean_kl(_plain_logits(plain, tokens), found), _MOST_KL
    )


def token_by_token(model: Any, plain: Path, steps: Steps, kv: KvPrecision, batch: int) -> Finding:
    """Feeds each stream its own text, one token at a time. The worst stream counts."""
    from gputop_llm.engines.exllamav2.loader import new_cache

    vocabulary = model.config.vocab_size
    texts = torch.tensor(filler_tokens(batch * steps.fed, vocabulary)).view(batch, -1)
    cache = new_cache(model, Load("", kv=kv), _CONTEXT, batch)
    rows = [model.forward(column.contiguous(), cache).float().cpu() for column in texts.split(1, dim=1)]
    found = torch.cat(rows[-steps.compared :], 1)[..., :vocabulary]
    divergences, rounding = [], 0.0
    for text, logits in zip(texts.tolist(), found, strict=True):
        expected = _plain_logits(plain, text)[-steps.compared :]
        divergences.append(_mean_kl(expected, logits))
        if bits := _CACHE_BITS[kv]:
            rounding = max(rounding, _mean_kl(expected, _plain_logits(plain, text, bits)[-steps.compared :]))
    name = f"the last {steps.compared} of {steps.fed} decode steps, {kv} cache, batch {batch}"
    # Unlike Python's, torch's maximum keeps a NaN.
    return Finding(name, "KL", float(torch.tensor(divergences).max()), _MOST_KL + _CACHE_MARGIN * rounding)


def greedy_answer(engine: Any, plain: Path, tokens: int) -> Finding:
    """Through the generator that the product uses, whose warm-up has captured the graphs."""
    prompt = filler_tokens(8, engine.vocabulary)
    settings = Settings(tokens, Sampling(temperature=0), ignore_eos=True)
    list(engine.generate(prompt, settings, False, threading.Event()))
    answer = engine.last_run[1]
    logits = _plain_logits(plain, prompt + answer)[len(prompt) - 1 : -1]
    shortfall = logits.amax(-1) - logits[range(len(answer)), answer]
    name = f"a greedy answer of {len(answer)} tokens"
    return Finding(name, "worst logit below the best by", float(shortfall.max()), _MOST_SHORTFALL)


def write_pair(work: Path, size: str, tokenizer: Path, kind: str, bits: int) -> tuple[Path, Path]:
    """A packed model, and the same with its weights dequantized."""
    packed, plain = work / f"{size}-{kind}-{bits}", work / f"{size}-{kind}-{bits}-plain"
    for folder in (packed, plain):
        random_model.write_model(folder, getattr(random_model, size), tokenizer, kind, bits, folder == plain)
    return packed, plain


def load_cold(folder: Path) -> Any:
    """The library's model with no warm-up, so that its graphs are captured amid the steps that are fed."""
    import_library()
    from gputop_llm.engines.exllamav2.causality import restore_causal_mask
    from gputop_llm.engines.exllamav2.loader import load_folder

    restore_causal_mask()
    return load_folder(ModelFolder(folder), Load("", context=_CONTEXT), quiet, print).model


@torch.inference_mode()
def compare(work: Path, size: str, tokenizer: Path, kind: str, bits: int, steps: Steps) -> list[Finding]:
    packed, plain = write_pair(work, size, tokenizer, kind, bits)
    model = load_cold(packed)
    return [
        # Up to 32 rows and above use different kernels.
        *(one_pass(model, plain, length) for length in (16, 128)),
        *(token_by_token(model, plain, steps, kv, batch) for batch in (1, 2) for kv in _CACHE_BITS),
        greedy_answer(load_engine(packed, _CONTEXT), plain, steps.compared),
    ]
