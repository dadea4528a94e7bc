"""Batches in ExLlamaV2: its dynamic generator with flash-attn, and a cache with a row per stream without."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from exllamav2.generator import ExLlamaV2DynamicGenerator, ExLlamaV2DynamicJob, ExLlamaV2Sampler
from exllamav2.util import cuda_sync_active

from gputop_llm.core.commands import Load
from gputop_llm.core.errors import BadInput
from gputop_llm.engines.exllamav2.loader import PAGE, batch_cache_tokens, new_cache, whole_pages


class UnpagedBatch:
    def __init__(self, model: Any, load: Load, streams: int, length: int, warm_up_steps: int) -> None:
        self.warm_up_steps = warm_up_steps
        self._model, self._cache = model, new_cache(model, load, whole_pages(length), streams)
        self._contexts: list[list[int]] = []

    def prepare(self, contexts: list[list[int]]) -> None:
        if contexts != self._contexts and contexts[0]:
            self._cache.current_seq_len = 0
            self._model.forward(torch.tensor(contexts), self._cache, preprocess_only=True)
        self._contexts, self._cache.current_seq_len = contexts, len(contexts[0])
        cuda_sync_active()

    def run(self, prompts: list[list[int]], tokens: int) -> Iterator[None]:
        ids = torch.tensor(prompts)
        for _ in range(tokens):
            logits = self._model.forward(ids, self._cache, last_id_only=True)
            cuda_sync_active()  # Under tensor parallelism they are still on their way to the host.
            ids = logits[:, -1:, : self._model.config.vocab_size].argmax(-1).cpu()
            yield


class PagedBatch:
    def __init__(
        self, model: Any, tokenizer: Any, load: Load, streams: int, length: int, warm_up_steps: int
    ) -> None:
        self.warm_up_steps = warm_up_steps
        cache = new_cache(model, load, batch_cache_tokens(streams, length, paged=True))
        self._generator = ExLlamaV2DynamicGenerator(
            model, cache, tokenizer, max_batch_size=streams, max_q_size=1
        )
        self._contexts: list[list[int]] = []
        self._separator = model.config.vocab_size - 1

    def prepare(self, contexts: list[list[int]]) -> None:
        """Through the prefix cache. A job prefills all but its last token, hence one more."""
        self._contexts = contexts
        self._generator.reset_page_table()
        # The library would defragment as the last job ends, inside the last token's time.
        self._generator.last_defrag_serial = math.inf
        if contexts[0]:
            self._enqueue([[*context, self._separator] for context in contexts], 1)
            while self._generator.num_remaining_jobs():
                self._generator.iterate()
        cuda_sync_active()

    def run(self, prompts: list[list[int]], tokens: int) -> Iterator[None]:
        jobs = self._enqueue([old + new for old, new in zip(self._contexts, prompts, strict=True)], tokens)
        done = 0
        while self._generator.num_remaining_jobs():
            self._generator.iterate()
            if min(job.new_tokens for job in jobs) > done:
                done += 1
                yield
        reused = min(job.cached_pages * PAGE + job.cached_tokens for job in jobs)
        if reused < len(self._contexts[0]):
            raise BadInput(
                f"ExLlamaV2 kept only {reused:,} tokens of the depth. Use a --depth that is a multiple of "
                f"{PAGE}."
            )

    def _enqueue(self, texts: list[list[int]], tokens: int) -> list[Any]:
        greedy = ExLlamaV2Sampler.Settings.greedy(token_repetition_penalty=1.0)
        jobs = [ExLlamaV2DynamicJob(torch.tensor([text]), tokens, gen_settings=greedy) for text in texts]
        self._generator.enqueue(jobs)
        return jobs
