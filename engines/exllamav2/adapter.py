"""Generating with ExLlamaV2's dynamic generator."""

import threading
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from typing import Any

import torch
from exllamav2.generator import ExLlamaV2DynamicJob, ExLlamaV2Sampler
from exllamav2.util import cuda_sync_active
from msgspec.structs import replace

from gputop_llm.core.commands import KV_ELEMENT_BYTES, Load, Sampling, Settings
from gputop_llm.core.errors import BadInput
from gputop_llm.core.events import Prefilled, Prefilling, RunEnded, Speculated, Token
from gputop_llm.core.model import EXLLAMA_EXPANSION_BYTES, ModelInfo, Rates, accumulates_in_fp32
from gputop_llm.engines.drafting.speculator import Speculator, new_speculator
from gputop_llm.engines.engine import LOGIT_ROWS, PENALTY_WINDOW, Arrays, Batch, Step, filler_tokens
from gputop_llm.engines.exllamav2 import causality
from gputop_llm.engines.exllamav2.batch import PagedBatch, UnpagedBatch
from gputop_llm.engines.exllamav2.drafting import DRAFT_LENGTHS, DraftingGenerator, ExLlamaDraftModel
from gputop_llm.engines.exllamav2.gpu_roofs import measure_ordinal
from gputop_llm.engines.exllamav2.loader import load_folder, release_memory
from gputop_llm.engines.exllamav2.placement import read_placements, with_real_windows
from gputop_llm.models.formats.folder_shape import folder_shape
from gputop_llm.models.locate import Located
from gputop_llm.models.storage import Report
from gputop_llm.models.templates.chat import ChatTemplate

# Quantized matmuls are tuned over their first 200 calls, and CUDA graphs are captured on call 205.
_QUANTIZED_WARM_UP_STEPS = 210
_PLAIN_WARM_UP_STEPS = 4
_SCORED_PER_PASS = 256
# Each number of rows up to this has its own tuning, during which every product waits for the device.
_TUNED_ROWS = 4
# The library raises probabilities to the power 1 / temperature in FP32. Below this they can all become zero.
_LOWEST_TEMPERATURE = 0.05


def _sampler_settings(sampling: Sampling) -> Any:
    penalty = {"token_repetition_penalty": sampling.repeat_penalty, "token_repetition_range": PENALTY_WINDOW}
    if sampling.temperature < _LOWEST_TEMPERATURE:
        return ExLlamaV2Sampler.Settings.greedy(**penalty)
    return ExLlamaV2Sampler.Settings(
        temperature=sampling.temperature,
        temperature_last=True,  # as in the llama.cpp adapter
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        min_p=sampling.min_p,
        **penalty,
    )


def _sampled(results: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Without banned strings, each streaming result is exactly one sampled token."""
    return [result for result in results if result["stage"] == "streaming"]


def _last_tokens(job: Any, count: int) -> list[int]:
    return list(job.sequences[0].sequence_ids.torch()[0, -count:].tolist())


class ExLlamaEngine:
    arrays = Arrays(
        torch,
        lambda rows: rows.half().cpu().numpy(),
        lambda rows, like: torch.from_numpy(rows).to(like.device).float(),
    )

    def __init__(self, model: Located, load: Load, report: Report, notify: Callable[[str], None]) -> None:
        folder = model.folder
        assert folder is not None
        causality.restore_causal_mask()
        loaded = load_folder(folder, load, report, notify)
        self._model, self._cache = loaded.model, loaded.cache
        self._load, self._paged, self._library_tokenizer = load, loaded.paged, loaded.tokenizer
        self.vocabulary: int = loaded.model.config.vocab_size
        self._tokenizer = loaded.tokenizer.tokenizer_model.hf_tokenizer
        # A tokenizer.json saved during training can ask for both, and would cut prompts silently.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._generator: Any = DraftingGenerator(
            loaded.model, loaded.cache, loaded.tokenizer, loaded.paged, load.draft_tokens
        )
        self._speculator: Speculator | None = None
        named_stop = self._tokenizer.token_to_id(folder.special_token("eos_token"))
        self._stops = sorted({*folder.stop_ids, named_stop} - {None})
        self.last_run: tuple[list[int], list[int]] = [], []
        # Within one pass the library attends to unquantized keys, which would hide the cache's damage.
        self._scored_per_pass = _SCORED_PER_PASS if load.kv == "f16" else 1
        self._placements = read_placements(loaded.model)

        source, shape, stored = folder.chat_template, folder_shape(folder), KV_ELEMENT_BYTES[load.kv]
        bos, eos = folder.special_token("bos_token"), folder.special_token("eos_token")
        fp16_copies = loaded.kv_copies + (load.kv != "f16")
        self.template = ChatTemplate(source, bos, eos) if source else None
        self.info = ModelInfo(
            name=model.name,
            format=folder.format,
            engine="exllamav2",
            engine_version=version("exllamav2"),
            attention=loaded.attention,
            context=loaded.context,
            shape=shape and with_real_windows(shape, loaded.model),
            placements=tuple(self._placements.values()),
            tensor_parallel=load.tensor_parallel,
            kv_element_bytes=stored,
            kv_traffic_bytes=stored + fp16_copies * EXLLAMA_EXPANSION_BYTES,
            prefill_chunk=self._generator.max_chunk_size,
            prefill_has_logits=False,
        )
        report("Testing causality")
        causality.check_causality(self.logits, self.vocabulary)
        self._warm_up_steps = _PLAIN_WARM_UP_STEPS if folder.format == "F16" else _QUANTIZED_WARM_UP_STEPS
        self._warm_up(self._warm_up_steps, report)
        self._untuned_rows = set() if folder.format == "F16" else set(range(2, _TUNED_ROWS + 1))
        if load.draft:
            self._speculator = self._prepare_drafting(model.draft, report, notify)

    def _prepare_drafting(
        self, draft: Located | None, report: Report, notify: Callable[[str], None]
    ) -> Speculator:
        small = None
        if draft:
            small = ExLlamaDraftModel(draft, self.info.context, report, notify)
            small.warm_up(_PLAIN_WARM_UP_STEPS if small.info.format == "F16" else _QUANTIZED_WARM_UP_STEPS)
            self.info = replace(self.info, draft=small.info)
        speculator = new_speculator(small, self.vocabulary, self._load.draft_tokens, DRAFT_LENGTHS, True)
        for done, length in enumerate(speculator.choices):
            report("Warming up for drafts", done, len(speculator.choices))
            self._untuned_rows.discard(length + 1)
            for _ in range(self._warm_up_steps):
                self._forward(filler_tokens(length + 1, self.vocabulary))
        self._generator.reset_page_table()
        return speculator

    def _warm_up(self, steps: int, report: Report) -> None:
        full_chunk = min(self.info.prefill_chunk, self._cache.max_seq_len - 1)
        for size, count in ((full_chunk, 1), (8, steps)):
            settings = Settings(max_tokens=count, ignore_eos=True)
            run = self.generate(filler_tokens(size, self.vocabulary), settings, False, threading.Event())
            for done, _ in enumerate(step for step in run if isinstance(step, Token)):
                report("Warming up", done, steps)
        self._generator.reset_page_table()

    def encode(self, text: str, add_special: bool) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special).ids)

    def generate(
        self, prompt: list[int], settings: Settings, reuse_cache: bool, cancelled: threading.Event
    ) -> Iterator[Step]:
        generator = self._generator
        if not reuse_cache:
            generator.reset_page_table()
        job = ExLlamaV2DynamicJob(
            input_ids=torch.tensor([prompt], dtype=torch.long),
            max_new_tokens=settings.max_tokens,
            gen_settings=_sampler_settings(settings.sampling),
            seed=settings.sampling.seed,
            stop_conditions=None if settings.ignore_eos else self._stops,
        )
        speculator = self._speculator
        if speculator:
            speculator.start(prompt, settings.sampling, reuse_cache)
        generator.enqueue(job)
        while not cancelled.is_set():
            is_first = job.new_tokens == 0
            if speculator and not is_first:
                results = self._drafted_pass(speculator, job, settings.max_tokens - job.new_tokens)
            else:
                results = _sampled(generator.iterate())
            if not results:
                cuda_sync_active()  # The chunk is only queued so far.
                yield Prefilling(time.monotonic(), job.sequences[0].kv_position)
                continue
            now, is_last = time.monotonic(), results[-1]["eos"]
            if is_first:
                yield self._prefilled(job, len(prompt), now)
            for place, result in enumerate(results):
                yield Token(now, result.get("text", ""), same_pass=place > 0)
            if speculator and is_first:
                speculator.opened_with(*_last_tokens(job, 1))
            elif speculator:
                yield Speculated(now, speculator.final_totals() if is_last else speculator.totals())
            if is_last:
                self.last_run = prompt, _last_tokens(job, job.new_tokens)
                yield self._ended(results[-1], now)
                return
        generator.cancel(job)
        if job.new_tokens == 0:
            generator.reset_page_table()
        yield RunEnded(time.monotonic(), "cancelled")

    def _drafted_pass(self, speculator: Speculator, job: Any, left: int) -> list[dict[str, Any]]:
        draft = speculator.propose(left)
        started = time.perf_counter()
        results = _sampled(self._generator.verify(job, draft))
        seconds = time.perf_counter() - started
        logits = self._generator.last_logits(self.vocabulary)
        speculator.passed(draft, _last_tokens(job, len(results)), seconds, logits)
        return results

    def _ended(self, result: dict[str, Any], now: float) -> RunEnded:
        if result["eos_reason"] != "stop_token":
            return RunEnded(now, "length")
        held = result.get("held", {}).get("text", "")
        # What is held ends with the stop token's own text, if it is not a special token.
        stop_text = self._library_tokenizer.get_id_to_piece_list(False)[result["eos_triggering_token_id"]]
        return RunEnded(now, "stop", held.removesuffix(stop_text))

    def _prefilled(self, job: Any, prompt_tokens: int, now: float) -> Prefilled:
        """The library prefills all but the last prompt token, and stamps the boundary after a device sync."""
        cached = job.cached_pages * self._generator.page_size + job.cached_tokens
        boundary = now - max(0.0, time.time() - job.time_first_token)
        return Prefilled(
            boundary, prompt_tokens - 1 - cached, cached, job.time_first_token - job.time_first_prefill
        )

    def decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=False))

    def predictions(self, tokens: list[int], first: int) -> Iterator[Any]:
        ids = torch.tensor([tokens], dtype=torch.long)
        self._generator.reset_page_table()
        self._cache.current_seq_len = 0
        if first:
            self._model.forward(ids[:, :first], self._cache, preprocess_only=True)
        for start in range(first, len(tokens), self._scored_per_pass):
            logits = self._model.forward(ids[:, start : start + self._scored_per_pass], self._cache)
            cuda_sync_active()  # Under tensor parallelism they are still on their way to the host.
            for rows in logits[0, :, : self.vocabulary].split(LOGIT_ROWS):
                yield rows.float()

    def time_step(self, tokens: int) -> float:
        filler = filler_tokens(tokens, self.vocabulary)
        self._generator.reset_page_table()
        if tokens in self._untuned_rows:
            # Or two tokens would seem far dearer than one, which the load has warmed up.
            self._untuned_rows.remove(tokens)
            for _ in range(self._warm_up_steps):
                self._forward(filler, last_id_only=True)
        cuda_sync_active()
        started = time.perf_counter()
        self._forward(filler, last_id_only=True)
        return time.perf_counter() - started

    def time_parts(self, tokens: list[int], sampling: Sampling, cancelled: threading.Event) -> Any:
        from gputop_llm.engines.exllamav2.part_times import time_parts

        settings, whole = _sampler_settings(sampling), [*self.last_run[0], *self.last_run[1]]
        return time_parts(self._generator, self.info, tokens, whole, settings, cancelled)

    def open_batch(self, streams: int, length: int) -> Batch:
        if length > self.info.context:
            # A sliding window can cap the context that was asked for, and the RoPE table ends there.
            raise BadInput(
                f"A stream needs {length:,} tokens of context, and the model loaded with "
                f"{self.info.context:,}. Shorten the cell."
            )
        rows = self._model.config.max_input_len
        if streams > rows:
            # The library would cut the step into chunks of no tokens.
            raise BadInput(
                f"ExLlamaV2 takes at most {rows:,} streams at this context. Lower --batch or raise --context."
            )
        self._generator = self._cache = None
        release_memory()
        sizes = (self._load, streams, length, self._warm_up_steps)
        if self._paged:
            return PagedBatch(self._model, self._library_tokenizer, *sizes)
        return UnpagedBatch(self._model, *sizes)

    def measure_gpu(self, device: str) -> Rates:
        ordinal = next(i for i, place in self._placements.items() if place.device == device)
        return measure_ordinal(ordinal, accumulates_in_fp32(self.info.engine, self.info.format))

    def peak_memory_bytes(self) -> dict[str, int]:
        """The most that torch has reserved on each GPU since the last call, by the device in `info`.

        That is its pool of tensors, without the CUDA context. Sampled VRAM can miss a peak this brief.
        """
        peaks = {}
        for ordinal, place in zip(self._placements, self.info.placements, strict=True):
            peaks[place.device] = int(torch.cuda.max_memory_reserved(ordinal))
            torch.cuda.reset_peak_memory_stats(ordinal)
        return peaks

    def _forward(self, tokens: list[int], last_id_only: bool = False) -> Any:
        """From an empty cache. This overwrites the generator's pages, so its page table must be reset."""
        self._cache.current_seq_len = 0
        logits = self._model.forward(
            torch.tensor([tokens], dtype=torch.long), self._cache, last_id_only=last_id_only
        )
        cuda_sync_active()
        self._cache.current_seq_len = 0
        return logits

    def logits(self, tokens: list[int]) -> Any:
        return self._forward(tokens)[0, :, : self.vocabulary].float().cpu()
