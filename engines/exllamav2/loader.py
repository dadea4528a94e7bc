"""Loading a folder into ExLlamaV2, past the traps that give wrong answers or no message."""

import glob
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import exllamav2 as lib
import torch
from exllamav2 import attn

from gputop_llm.core.commands import KvPrecision, Load
from gputop_llm.core.errors import BadInput
from gputop_llm.core.units import GIB, counted
from gputop_llm.engines.engine import choose_context
from gputop_llm.models.folder import ModelFolder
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


class LoadedModel(NamedTuple):
    model: Any
    cache: Any
    tokenizer: Any
    context: int
    paged: bool
    attention: str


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
    return config


def _check_split(folder: ModelFolder, load: Load) -> None:
    if load.gpu_layers is not None:
        raise BadInput(
            "--gpu-layers needs llama.cpp: ExLlamaV2 keeps every layer on a GPU. Add --engine llamacpp."
        )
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
    return -(-tokens // PAGE) * PAGE


def _place(model: Any, load: Load, progress: Callable[[int, int], None]) -> Any:
    """Load the weights, and return the cache."""
    cache_type, length = getattr(lib, _CACHES[load.kv]), model.config.max_seq_len
    if load.tensor_parallel:
        # The library's own automatic split parses nvidia-smi, and fails when GPUs are chosen by UUID.
        free = (torch.cuda.mem_get_info(index)[0] / GIB for index in range(torch.cuda.device_count()))
        split = list(load.gpu_split or (max(0.0, size - _TENSOR_PARALLEL_RESERVE_GIB) for size in free))
        model.load_tp(split, callback=progress, expect_cache_tokens=length, expect_cache_base=cache_type)
        return new_cache(model, load, length)
    if load.gpu_split:
        try:
            model.load(list(load.gpu_split), callback=progress)
        except AssertionError as error:
            if "Insufficient space" not in str(error):
                raise
            raise BadInput(
                "The model does not fit the sizes in --gpu-split. Raise them, or drop the flag."
            ) from error
        return new_cache(model, load, length)
    cache = cache_type(model, max_seq_len=length, lazy=True)
    model.load_autosplit(cache, callback=progress)
    return cache


def load_folder(
    folder: ModelFolder, load: Load, report: Report, notify: Callable[[str], None]
) -> LoadedModel:
    _check_split(folder, load)
    with _glob_safe(folder.path) as path:
        config = _configure(folder, path)
        context = choose_context(load.context, config.max_seq_len)
        if any(
            torch.cuda.get_device_properties(index).major < 8 for index in range(torch.cuda.device_count())
        ):
            config.no_flash_attn = True
        config.arch_compat_overrides(quiet=True)
        flash = attn.has_flash_attn and not config.no_flash_attn
        paged = flash and attn.has_flash_attn_with_paged
        windowed = config.arch.lm.swa or config.arch.lm.alternating_swa
        if windowed and not flash and 0 < config.sliding_window < context:
            context = config.sliding_window
            notify(
                "Without flash-attn this model is exact only within its window, so the context is "
                f"{context:,}."
            )
        config.max_seq_len = whole_pages(context)
        config.max_input_len = min(config.max_input_len, config.max_seq_len)

        model = lib.ExLlamaV2(config)
        cache = _place(model, load, lambda done, total: report("Loading weights", done, total))
        tokenizer = lib.ExLlamaV2Tokenizer(config)
    xformers = attn.has_xformers and not config.no_xformers
    kernel = "flash-attn" if flash else "xformers" if xformers else "torch"
    return LoadedModel(model, cache, tokenizer, context, paged, f"{'paged' if paged else 'unpaged'} {kernel}")
