"""Decode rates with only the library, and the adapter's beside them. This runs in a process of its own.

Both use one loaded model: two copies of the FP16 one would not fit 24 GB.
"""

import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check.with_torch import load_engine
from gputop_llm.core.commands import Sampling, Settings
from gputop_llm.core.events import Token
from gputop_llm.engines.engine import filler_tokens

_PAGE = 256
_BATCH_PROMPT = 4
_engine: Any = None


def load(folder: Path, context: int) -> None:
    global _engine
    _engine = load_engine(folder, context)


def _steps_per_second(steps: Iterator[object]) -> float:
    stamps = [time.perf_counter() for _ in steps]
    return (len(stamps) - 1) / (stamps[-1] - stamps[0])


def _generator(streams: int, cache_tokens: int) -> Any:
    import exllamav2 as lib
    from exllamav2.generator import ExLlamaV2DynamicGenerator

    model, tokenizer = _engine._model, _engine._library_tokenizer
    cache = lib.ExLlamaV2Cache(model, max_seq_len=cache_tokens)
    return ExLlamaV2DynamicGenerator(model, cache, tokenizer, max_batch_size=streams, paged=_engine._paged)


def _generator_steps(generator: Any, prompts: list[list[int]], tokens: int) -> Iterator[None]:
    from exllamav2.generator import ExLlamaV2DynamicJob, ExLlamaV2Sampler

    greedy = ExLlamaV2Sampler.Settings.greedy(token_repetition_penalty=1.0)
    generator.reset_page_table()
    generator.enqueue(
        [ExLlamaV2DynamicJob(torch.tensor([ids]), tokens, gen_settings=greedy) for ids in prompts]
    )
    while generator.num_remaining_jobs():
        if any(result["stage"] == "streaming" for result in generator.iterate()):
            yield


def _forward_steps(cache: Any, prompts: list[list[int]], tokens: int) -> Iterator[None]:
    model, ids = _engine._model, torch.tensor(prompts)
    cache.current_seq_len = 0
    for _ in range(tokens):
        ids = model.forward(ids, cache)[:, -1:, : model.config.vocab_size].argmax(-1).cpu()
        yield


@torch.inference_mode()
def stream_rate(prompt: str, tokens: int) -> float:
    """Of the library's own generator."""
    generator = _generator(1, _engine.info.context)
    return _steps_per_second(_generator_steps(generator, [_engine.encode(prompt, True)], tokens))


def stream_pairs(prompt: str, tokens: int, count: int) -> list[tuple[float, float]]:
    """The adapter's rate and then the bare one, `count` times."""
    settings = Settings(tokens, Sampling(temperature=0), ignore_eos=True)

    def ours() -> float:
        steps = _engine.generate(_engine.encode(prompt, True), settings, False, threading.Event())
        return _steps_per_second(step for step in steps if isinstance(step, Token))

    return [(ours(), stream_rate(prompt, tokens)) for _ in range(count)]


@torch.inference_mode()
def batch_pairs(streams: int, tokens: int, count: int) -> list[tuple[float, float]]:
    """The same in total over a batch. Without flash-attn the generator cannot batch, so it is not used."""
    import exllamav2 as lib

    filler = filler_tokens(streams * _BATCH_PROMPT, _engine.vocabulary)
    prompts = [filler[stream::streams] for stream in range(streams)]
    batch = _engine.open_batch(streams, _PAGE)
    if _engine._paged:
        bare = partial(_generator_steps, _generator(streams, streams * _PAGE))
    else:
        bare = partial(
            _forward_steps, lib.ExLlamaV2Cache(_engine._model, batch_size=streams, max_seq_len=_PAGE)
        )

    def ours(steps: int) -> float:
        batch.prepare([[] for _ in prompts])
        return streams * _steps_per_second(batch.run(prompts, steps))

    # Kernels are tuned and graphs captured in the model, so this warms both loops.
    ours(batch.warm_up_steps + 1)
    return [(ours(tokens), streams * _steps_per_second(bare(prompts, tokens))) for _ in range(count)]
