"""The parts of the check that use torch directly. Each runs in a process of its own."""

import json
import os
import platform
import sys
import time
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn.functional import rms_norm, scaled_dot_product_attention, silu

from benchmarks import random_model
from gputop_llm.core.commands import Load
from gputop_llm.core.model import Rates
from gputop_llm.engines.engine import filler_tokens
from gputop_llm.engines.exllamav2 import environment, toolchain
from gputop_llm.models.folder import ModelFolder
from gputop_llm.models.locate import Located


def _quiet(*_: object, **__: object) -> None:
    pass


def _import_library() -> None:
    if obstacle := environment.obstacle():
        raise RuntimeError(f"{obstacle.cause}. {obstacle.remedy}")
    environment.import_library(_quiet, print)


def build() -> dict[str, object]:
    started = time.monotonic()
    _import_library()
    return {
        "import, with any compilation": f"{time.monotonic() - started:.0f} s on {os.cpu_count()} cores",
        "versions": f"Python {platform.python_version()}, torch {torch.__version__}, {toolchain.find_nvcc()}",
        "flash-attn": sys.modules["exllamav2.attn"].has_flash_attn,
    }


def roofs() -> tuple[str, Rates]:
    from gputop_llm.engines.exllamav2.gpu_roofs import measure_ordinal

    return str(torch.cuda.get_device_properties(0).uuid), measure_ordinal(0)


def write(folder: Path, size: str, tokenizer: Path, kind: str, bits: int, dequantized: bool = False) -> None:
    random_model.write_model(folder, getattr(random_model, size), tokenizer, kind, bits, dequantized, "cuda")


def _plain_logits(folder: Path, tokens: list[int]) -> Any:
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
        mixed = scaled_dot_product_attention(rotate(q), rotate(k), v, is_causal=True, enable_gqa=True)
        x = x + mixed.transpose(1, 2).reshape(len(x), -1) @ weights[f"{layer}.self_attn.o_proj"].T
        y = norm(x, f"{layer}.post_attention_layernorm")
        gate, up, down = (weights[f"{layer}.mlp.{n}_proj"].T for n in ("gate", "up", "down"))
        x = x + (silu(y @ gate) * (y @ up)) @ down
    return norm(x, "model.norm") @ weights["lm_head"].T


def packed_divergence(work: Path, size: str, tokenizer: Path, kind: str, bits: int) -> dict[int, float]:
    """Mean KL from the dequantized weights, by text length: up to 32 rows and above use different kernels."""
    _import_library()
    from gputop_llm.engines.exllamav2.adapter import ExLlamaEngine

    packed, plain = work / f"{size}-{kind}-{bits}", work / f"{size}-{kind}-{bits}-plain"
    write(packed, size, tokenizer, kind, bits)
    write(plain, size, tokenizer, kind, bits, dequantized=True)
    engine = ExLlamaEngine(
        Located("small", packed, ModelFolder(packed), None), Load("", context=256), _quiet, print
    )
    divergences = {}
    for length in (16, 128):
        tokens = filler_tokens(length, getattr(random_model, size).vocabulary)
        expected, found = _plain_logits(plain, tokens).log_softmax(-1), engine.logits(tokens).log_softmax(-1)
        divergences[length] = float((expected.exp() * (expected - found)).sum(-1).mean())
    return divergences


@torch.inference_mode()
def bare_rates(
    folder: Path, context: int, prompt: str, tokens: int, batches: list[int]
) -> tuple[float, dict[int, float]]:
    """Decode tokens/s with only the library: through its generator, and in total for each batch size."""
    _import_library()
    import exllamav2 as lib
    from exllamav2.generator import ExLlamaV2DynamicGenerator, ExLlamaV2DynamicJob, ExLlamaV2Sampler

    from gputop_llm.engines.exllamav2.causality import restore_causal_mask

    restore_causal_mask()
    config = lib.ExLlamaV2Config(str(folder))
    config.max_seq_len, config.max_input_len = context, min(context, config.max_input_len)
    model, tokenizer = lib.ExLlamaV2(config), lib.ExLlamaV2Tokenizer(config)
    model.load()
    paged = lib.attn.has_flash_attn_with_paged
    generator = ExLlamaV2DynamicGenerator(
        model, lib.ExLlamaV2Cache(model), tokenizer, max_batch_size=1, paged=paged
    )

    def stream() -> float:
        generator.enqueue(
            ExLlamaV2DynamicJob(
                tokenizer.encode(prompt), tokens, gen_settings=ExLlamaV2Sampler.Settings.greedy()
            )
        )
        stamps = []
        while generator.num_remaining_jobs():
            stamps += [
                time.perf_counter() for result in generator.iterate() if result["stage"] == "streaming"
            ]
        return (len(stamps) - 1) / (stamps[-1] - stamps[0])

    def batched(batch: int) -> float:
        cache, ids = (
            lib.ExLlamaV2Cache(model, batch_size=batch, max_seq_len=256),
            torch.ones((batch, 1), dtype=torch.long),
        )
        # Only the last steps count: the first 205 tune kernels and capture graphs.
        stamps = []
        for _ in range(min(256, tokens)):
            ids = model.forward(ids, cache)[..., : config.vocab_size].argmax(-1).cpu()
            stamps.append(time.perf_counter())
        timed = stamps[-min(40, len(stamps)) :]
        return batch * (len(timed) - 1) / (timed[-1] - timed[0])

    stream()
    return stream(), {batch: batched(batch) for batch in batches}
