"""Loading a folder into ExLlamaV2, with checks for the cases where it fails silently."""

import gc
import glob
import math
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import exllamav2 as lib
import torch
from exllamav2 import attn

from gputop_llm.core.commands import KV_ELEMENT_BYTES, KvPrecision, Load
from gputop_llm.core.errors import BadInput
from gputop_llm.core.units import GIB, counted
from gputop_llm.engines.engine import choose_context
from gputop_llm.engines.exllamav2.patches import all_gpus_have_flash_kernels, uses_sdpa
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.storage import Report

PAGE = 256
_CACHES: dict[KvPrecision, str] = {
    "f16": "ExLlamaV2Cache",
    "q8": "ExLlamaV2Cache_Q8",
    "q4": "ExLlamaV2Cache_Q4",
}
# The library also accepts Qwen3 and GLM-4, but its tensor-parallel path skips norms that they need.
_TENSOR_PARALLEL = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM")
_TENSOR_PARALLEL_RESERVE_GIB = 0.5
_CACHE_GROUP = 32
_MLP_BLOCK = 64
# The keys that the library reads a model's length from, and the lengths of models that may omit them all.
_LENGTH_KEYS = (
    "max_sequence_length", "model_max_length", "max_position_embeddings", "max_seq_len", "n_positions",
)  # fmt: skip
_UNSTATED_LENGTHS = {"Gemma3ForConditionalGeneration": 131072}

_Progress = Callable[[int, int], None]


class LoadedModel(NamedTuple):
    model: Any
    cache: Any
    tokenizer: Any
    context: int
    paged: bool
    attention: str
    kv_copies: int = 0
    """The FP16 copies of the cache that attention writes and reads at every step."""


@contextmanager
def _glob_safe(path: Path) -> Iterator[str]:
    """The library globs its folder, so a path with brackets goes through a link."""
    if glob.escape(str(path)) == str(path):
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(scratch) / "model"
        link.symlink_to(path)
        yield str(link)


def _configure(folder: ModelFolder, path: str) -> Any:
    if not (folder.path / "tokenizer.json").is_file():
        raise BadInput(f"{folder.path} has no tokenizer.json. Copy it from the original model.")
    unknown = BadInput(
        f"ExLlamaV2 does not know the architecture {folder.architecture}. Use a GGUF version of the model."
    )
    try:
        # Left alone, the library would print a warning and run an unknown architecture as Llama.
        if (
            lib.architecture.ExLlamaV2ArchParams(folder.architecture, folder.config).arch_string
            != folder.architecture
        ):
            raise unknown
        config = lib.ExLlamaV2Config(path)
    except (AssertionError, ValueError, KeyError, TypeError) as error:
        raise BadInput(
            f"ExLlamaV2 cannot read {folder.path}: {str(error).strip(' #')}. Download it again."
        ) from error
    if "rope_parameters" in folder.text_config:
        # The library ignores this key of transformers 5, and would fall back to a theta of 10,000.
        rope = folder.rope
        if rope["rope_type"] != "default" or not rope["rope_theta"]:
            raise BadInput(
                "ExLlamaV2 cannot read this model's RoPE scaling, saved by transformers 5. In config.json, "
                "restate rope_parameters as rope_theta and rope_scaling, or use a GGUF version."
            )
        config.rotary_embedding_base = rope["rope_theta"]
    if folder.architecture.startswith("Qwen3"):
        # The library would apply LayerNorm to the queries and keys, where the model has RMSNorm.
        config.arch.lm.headnorm = "rmsnorm"
    return config


def _check_split(folder: ModelFolder, load: Load) -> None:
    if load.gpu_layers is not None:
        raise BadInput(
            "--gpu-layers needs llama.cpp: ExLlamaV2 keeps every layer on a GPU. Add --engine llamacpp."
        )
    if load.cpu_moe:
        raise BadInput("--cpu-moe needs llama.cpp: ExLlamaV2 keeps experts on a GPU. Add --engine llamacpp.")
    if load.chunk and load.chunk % PAGE:
        raise BadInput(f"ExLlamaV2 reads prompts in pages. Use a --chunk that is a multiple of {PAGE}.")
    visible = torch.cuda.device_count()
    if load.gpu_split and len(load.gpu_split) > visible:
        raise BadInput(
            f"--gpu-split names {len(load.gpu_split)} GPUs, but CUDA sees {counted(visible, 'GPU')}. "
            "Shorten it."
        )
    # Only EXL2 matrices can be split, the head among them, and the MLP in steps of 128 columns.
    splittable = (
        folder.architecture in _TENSOR_PARALLEL
        and "lm_head.q_weight" in folder.tensors
        and folder.config.get("intermediate_size", 0) % 128 == 0
    )
    if load.tensor_parallel and not splittable:
        raise BadInput(
            "--tensor-parallel works only for EXL2 Llama, Mistral and Qwen2 models. Drop it to split by "
            "layers."
        )


def new_cache(model: Any, load: Load, length: int, streams: int = 1) -> Any:
    """For a model whose weights are in place."""
    cache_type = getattr(lib, _CACHES[load.kv])
    if load.tensor_parallel:
        return lib.ExLlamaV2Cache_TP(model, base=cache_type, batch_size=streams, max_seq_len=length)
    return cache_type(model, batch_size=streams, max_seq_len=length)


def whole_pages(tokens: int) -> int:
    return math.ceil(tokens / PAGE) * PAGE


def batch_cache_tokens(streams: int, length: int, paged: bool) -> int:
    # A context that ends inside a page is copied from there, which takes a spare page.
    return streams * (whole_pages(length + 1) + PAGE if paged else whole_pages(length))


def release_memory() -> None:
    """Hand what Python has dropped back to the driver."""
    gc.collect()
    torch.cuda.empty_cache()


def _free_bytes() -> list[int]:
    return [torch.cuda.mem_get_info(ordinal)[0] for ordinal in range(torch.cuda.device_count())]


def _cache_sizes(folder: ModelFolder, config: Any, load: Load, paged: bool) -> list[int]:
    """The caches that an automatic split tries to leave room for, in tokens: the context's comes last.

    The library fills each GPU before it goes on to the next, so a bench's cache would not fit later.
    """
    if load.room_for is None or torch.cuda.device_count() < 2:
        return [config.max_seq_len]
    elements = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    spare_bytes = sum(_free_bytes()) - sum(file.stat().st_size for file in folder.weight_files)
    sizes, tokens = [], batch_cache_tokens(load.room_for.batch, load.room_for.length, paged)
    while tokens > config.max_seq_len:
        if tokens * elements * KV_ELEMENT_BYTES[load.kv] <= spare_bytes:
            sizes.append(tokens)
        tokens = whole_pages(tokens // 2)
    return [*sizes, config.max_seq_len]


def _autosplit(config: Any, load: Load, cache_tokens: int, progress: _Progress) -> Any:
    """The cache only holds its place, and is dropped."""
    model = lib.ExLlamaV2(config)
    cache = getattr(lib, _CACHES[load.kv])(model, max_seq_len=cache_tokens, lazy=True)
    try:
        model.load_autosplit(cache, callback=progress)
    except RuntimeError:
        model.unload()
        raise
    return model


def _split_automatically(config: Any, load: Load, cache_sizes: list[int], progress: _Progress) -> Any:
    """With room for the first of these caches that fits."""
    for tokens in cache_sizes[:-1]:
        try:
            return _autosplit(config, load, tokens, progress)
        except RuntimeError as error:
            if "Insufficient VRAM" not in str(error):
                raise
        release_memory()
    return _autosplit(config, load, cache_sizes[-1], progress)


def _split_tensors(config: Any, load: Load, progress: _Progress) -> Any:
    # The library's own automatic split parses nvidia-smi, and fails when GPUs are chosen by UUID.
    usable = (max(0.0, free / GIB - _TENSOR_PARALLEL_RESERVE_GIB) for free in _free_bytes())
    model = lib.ExLlamaV2(config)
    model.load_tp(
        list(load.gpu_split or usable),
        callback=progress,
        expect_cache_tokens=config.max_seq_len,
        expect_cache_base=getattr(lib, _CACHES[load.kv]),
    )
    return model


def _split_as_given(config: Any, sizes: tuple[float, ...], progress: _Progress) -> Any:
    model = lib.ExLlamaV2(config)
    try:
        model.load(list(sizes), callback=progress)
    except AssertionError as error:
        if "Insufficient space" not in str(error):
            raise
        raise BadInput(
            "The model does not fit the sizes in --gpu-split. Raise them, or drop the flag."
        ) from error
    return model


def _check_kernel_sizes(folder: ModelFolder, config: Any, load: Load) -> None:
    """Sizes at which a kernel gives wrong answers and no error."""
    if load.kv != "f16" and config.head_dim % _CACHE_GROUP:
        raise BadInput(
            f"ExLlamaV2's quantized cache needs a head size that is a multiple of {_CACHE_GROUP}, and this "
            f"model's is {config.head_dim}. Use --kv f16."
        )
    # The library pads the width to a multiple of 32.
    columns = math.ceil(config.intermediate_size / 32) * 32
    if folder.format != "F16" and not config.arch.lm.is_moe and columns % _MLP_BLOCK:
        raise BadInput(
            f"ExLlamaV2's fused MLP needs a width that is a multiple of {_MLP_BLOCK}, and this model's is "
            f"{config.intermediate_size:,}. Use an unquantized or a GGUF version of it."
        )


def _choose_context(folder: ModelFolder, config: Any, asked: int | None) -> int:
    """Where a config states no length, the library's 2,048 is only a guess."""
    if any(folder.text_config.get(key) for key in _LENGTH_KEYS):
        return choose_context(asked, config.max_seq_len)
    if folder.architecture in _UNSTATED_LENGTHS:
        return choose_context(asked, _UNSTATED_LENGTHS[folder.architecture])
    return asked or int(config.max_seq_len)


def load_folder(
    folder: ModelFolder, load: Load, report: Report, notify: Callable[[str], None]
) -> LoadedModel:
    def progress(done: int, total: int) -> None:
        report("Loading weights", done, total)

    _check_split(folder, load)
    with _glob_safe(folder.path) as path:
        config = _configure(folder, path)
        _check_kernel_sizes(folder, config, load)
        context = _choose_context(folder, config, load.context)
        if load.flash_attn == "off" or not all_gpus_have_flash_kernels():
            config.no_flash_attn = True
        # The library's xformers path copies K and V for every query head, and our torch path does not.
        config.no_xformers = True
        config.arch_compat_overrides(quiet=True)
        flash = attn.has_flash_attn and not config.no_flash_attn
        if load.flash_attn == "on" and not flash:
            raise BadInput(
                "--flash-attn on needs the flash-attn package and an Ampere or newer GPU. Drop it."
            )
        paged = flash and attn.has_flash_attn_with_paged
        windowed = config.arch.lm.swa or config.arch.lm.alternating_swa
        if windowed and not flash and 0 < config.sliding_window < context:
            context = config.sliding_window
            notify(
                "Without flash-attn this model is exact only within its window, so the context is "
                f"{context:,}."
            )
        config.max_seq_len = whole_pages(context)
        config.max_input_len = min(load.chunk or config.max_input_len, config.max_seq_len)

        if load.tensor_parallel:
            model = _split_tensors(config, load, progress)
        elif load.gpu_split:
            model = _split_as_given(config, load.gpu_split, progress)
        else:
            model = _split_automatically(config, load, _cache_sizes(folder, config, load, paged), progress)
        release_memory()
        cache = new_cache(model, load, config.max_seq_len)
        tokenizer = lib.ExLlamaV2Tokenizer(config)
    attention = f"{'paged' if paged else 'unpaged'} {'flash-attn' if flash else 'torch'}"
    groups = config.num_key_value_groups
    copies = groups if groups > 1 and not flash and not uses_sdpa(config) else 0
    return LoadedModel(model, cache, tokenizer, context, paged, attention, copies)
