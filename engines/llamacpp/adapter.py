"""Generating with llama.cpp."""

import codecs
import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import llama_cpp as lib
import numpy as np
from msgspec.structs import replace

from gputop_llm.core.commands import KV_ELEMENT_BYTES, Load, Sampling, Settings
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.events import FinishReason, Prefilled, Prefilling, RunEnded, Speculated, Token
from gputop_llm.core.model import ModelInfo, Rates
from gputop_llm.engines.drafting.speculator import Speculator, new_speculator
from gputop_llm.engines.engine import (
    LOGIT_ROWS,
    PENALTY_WINDOW,
    Arrays,
    Batch,
    Step,
    choose_context,
    filler_tokens,
    shared_prefix,
)
from gputop_llm.engines.llamacpp.batch import LlamaBatch
from gputop_llm.engines.llamacpp.draft_model import DRAFT_LENGTHS, LlamaDraftModel, refuse_recurrent
from gputop_llm.engines.llamacpp.files import gguf_file
from gputop_llm.engines.llamacpp.loader import CHUNK, open_context, open_model
from gputop_llm.engines.llamacpp.parked_caches import ParkedCaches
from gputop_llm.engines.llamacpp.placement import read_placements
from gputop_llm.engines.llamacpp.settings import as_loaded, idle_cpu_moe, with_settings
from gputop_llm.models.formats.gguf_header import read_gguf
from gputop_llm.models.formats.gguf_shape import gguf_format, gguf_shape
from gputop_llm.models.locate import Located
from gputop_llm.models.storage import Report
from gputop_llm.models.templates.chat import ChatTemplate
from gputop_llm.sensors.host import cpu_name, default_threads

_ABORTED = 2
_MOST_STREAMS = 256
# llama.cpp holds the logits of a whole pass at once.
_SCORED_PER_PASS = 256
_WARM_UP_STEPS = 3


class LlamaEngine:
    arrays = Arrays(np, lambda rows: rows.astype(np.float16), lambda rows, _: rows.astype(np.float32))

    def __init__(self, model: Located, load: Load, report: Report, notify: Callable[[str], None]) -> None:
        if load.tensor_parallel:
            raise BadInput("--tensor-parallel needs ExLlamaV2. Drop it: llama.cpp splits a model by layers.")
        if (load.gpu_split or load.gpu_layers) and not lib.llama_supports_gpu_offload():
            notify("This build of llama.cpp has no GPU to use, so the whole model runs on the CPU.")
        path = gguf_file(model, report)
        header = read_gguf(path)
        shape = gguf_shape(header)
        context = choose_context(load.context, shape.trained_context if shape else None)
        threads = load.threads or default_threads()

        self._model, load_log = open_model(path, load, report)
        self._context = open_context(self._model, context, threads, load.kv, load=load)
        self._memory = lib.llama_get_memory(self._context)
        self._load = load
        self._vocab = lib.llama_model_get_vocab(self._model)
        self.vocabulary: int = lib.llama_vocab_n_tokens(self._vocab)
        self._extra_stops = set(model.folder.stop_ids if model.folder else ())
        self._piece_buffer = ctypes.create_string_buffer(256)
        self._cached: list[int] = []
        self._parked = ParkedCaches()
        self.last_run: tuple[list[int], list[int]] = [], []
        self._placements = read_placements(load_log, len(shape.layers) if shape else 0, cpu_name())

        source = header.metadata.get("tokenizer.chat_template")
        specials = (lib.llama_vocab_bos(self._vocab), lib.llama_vocab_eos(self._vocab))
        bos, eos = (self.decode([token]) if token >= 0 else "" for token in specials)
        self.template = ChatTemplate(source, bos, eos) if isinstance(source, str) else None
        info = ModelInfo(
            name=model.name,
            format=gguf_format(header),
            engine="llamacpp",
            engine_version=lib.__version__,
            attention="llama.cpp's choice",
            context=context,
            shape=shape,
            placements=tuple(self._placements.values()),
            threads=threads,
            kv_element_bytes=KV_ELEMENT_BYTES[load.kv],
            kv_traffic_bytes=KV_ELEMENT_BYTES[load.kv],
            prefill_chunk=CHUNK,
        )
        self.info: ModelInfo = as_loaded(info, load, path)
        if idle := idle_cpu_moe(self.info, load):
            notify(idle)
        report("Warming up")
        self._speculator: Speculator | None = None
        self._warm_up()
        if load.draft:
            self._speculator = self._prepare_drafting(model, load, report)

    def _prepare_drafting(self, model: Located, load: Load, report: Report) -> Speculator:
        refuse_recurrent(self._model, model.name)
        small, info = None, self.info
        if model.draft:
            small = LlamaDraftModel(model.draft, load, info.context, info.threads or 1, report)
            self.info = replace(info, draft=small.info)
        speculator = new_speculator(small, self.vocabulary, load.draft_tokens, DRAFT_LENGTHS, bool(info.gpus))
        # A GPU loads kernels for each length; a CPU only grows its buffer of logits.
        for length in speculator.choices if info.gpus else speculator.choices[-1:]:
            size = min(length + 1, info.context, info.prefill_chunk)
            self._forward(filler_tokens(size, self.vocabulary), all_logits=True)
            self._keep_prefix(0)
        return speculator

    def retune(self, load: Load) -> None:
        """Take other threads, chunk, flash attention or KV type, with the cache that those last had."""
        old, self._load, self.info = self._load, load, with_settings(self.info, load)
        threads = self.info.threads or 1
        if (old.chunk, old.flash_attn, old.kv) != (load.chunk, load.flash_attn, load.kv):
            self._parked.park(self._context, old, self._cached)
            lib.llama_free(self._context)
            self._context = self._memory = None
            self._context = open_context(self._model, self.info.context, threads, load.kv, load=load)
            self._memory = lib.llama_get_memory(self._context)
            self._cached = self._parked.restore(self._context, load)
        lib.llama_set_n_threads(self._context, threads, load.prefill_threads or threads)

    def _warm_up(self) -> None:
        """The first passes fault the mapped weights in. On a GPU, a full chunk also loads its kernels."""
        size = max(
            1, min(self.info.prefill_chunk if self.info.gpus else 4, self.info.context - _WARM_UP_STEPS)
        )
        settings = Settings(max_tokens=_WARM_UP_STEPS, ignore_eos=True)
        list(self.generate(filler_tokens(size, self.vocabulary), settings, False, threading.Event()))
        self._keep_prefix(0)

    def encode(self, text: str, add_special: bool) -> list[int]:
        raw = text.encode()
        # A token covers at least one byte; a tokenizer may add a BOS, an EOS and a space.
        tokens = (lib.llama_token * (len(raw) + 8))()
        count = lib.llama_tokenize(self._vocab, raw, len(raw), tokens, len(tokens), add_special, True)
        if count < 0:
            tokens = (lib.llama_token * -count)()
            count = lib.llama_tokenize(self._vocab, raw, len(raw), tokens, len(tokens), add_special, True)
        return list(tokens[:count])

    def generate(
        self, prompt: list[int], settings: Settings, reuse_cache: bool, cancelled: threading.Event
    ) -> Iterator[Step]:
        if self._speculator:
            self._speculator.start(prompt, settings.sampling, reuse_cache)
        # The last prompt token always runs, since its logits start the answer.
        shared = shared_prefix(prompt, self._cached)
        cached = self._keep_prefix(min(shared, len(prompt) - 1) if reuse_cache else 0)
        started = time.monotonic()
        with self._abortable(cancelled):
            chunk = self.info.prefill_chunk
            for start in range(cached, len(prompt), chunk):
                if cancelled.is_set() or not self._forward(prompt[start : start + chunk]):
                    self._keep_prefix(0)
                    yield RunEnded(time.monotonic(), "cancelled")
                    return
                if len(self._cached) < len(prompt):
                    yield Prefilling(time.monotonic(), len(self._cached))
            lib.llama_synchronize(self._context)
        now = time.monotonic()
        yield Prefilled(now, len(prompt) - cached, cached, now - started)

        self.last_run = prompt, []
        with self._sampler(settings.sampling, prompt) as sampler:
            yield from self._answer(sampler, settings, cancelled)

    def _answer(self, sampler: Any, settings: Settings, cancelled: threading.Event) -> Iterator[Step]:
        text, speculator = codecs.getincrementaldecoder("utf-8")("replace"), self._speculator
        answer = self.last_run[1]
        kept = [lib.llama_sampler_sample(sampler, self._context, -1)]
        if speculator:
            speculator.opened_with(kept[0])
        while True:
            now = time.monotonic()
            for place, token in enumerate(kept):
                piece = "" if self._is_stop(token) else text.decode(self._piece(token))
                yield Token(now, piece, same_pass=place > 0)
            answer += kept
            left = settings.max_tokens - len(answer)
            reason = self._finish_reason(kept[-1], left, settings, cancelled)
            if speculator and len(answer) > 1:
                yield Speculated(now, speculator.final_totals() if reason else speculator.totals())
            if reason:
                yield RunEnded(time.monotonic(), reason, text.decode(b"", final=True))
                return
            if speculator:
                kept = self._drafted_pass(speculator, sampler, kept[-1], left, settings.ignore_eos)
            else:
                self._forward(kept)
                kept = [lib.llama_sampler_sample(sampler, self._context, -1)]

    def _is_stop(self, token: int) -> bool:
        return token in self._extra_stops or bool(lib.llama_vocab_is_eog(self._vocab, token))

    def _finish_reason(
        self, last: int, left: int, settings: Settings, cancelled: threading.Event
    ) -> FinishReason | None:
        if not settings.ignore_eos and self._is_stop(last):
            return "stop"
        if left <= 0:
            return "length"
        return "cancelled" if cancelled.is_set() else None

    def _drafted_pass(
        self, speculator: Speculator, sampler: Any, last: int, left: int, ignore_eos: bool
    ) -> list[int]:
        """Every token kept is the sampler's own choice: the draft only says how many rows are of use."""
        draft = speculator.propose(min(left, self.info.prefill_chunk))
        started, before = time.perf_counter(), len(self._cached)
        self._forward([last, *draft], all_logits=True)
        kept = []
        for row, drafted in enumerate([*draft, None]):
            kept.append(lib.llama_sampler_sample(sampler, self._context, row))
            if kept[-1] != drafted or (not ignore_eos and self._is_stop(kept[-1])):
                break
        if len(kept) <= len(draft) and not self._keep_prefix(before + len(kept)):
            raise Problem("llama.cpp cannot rewind this model's cache after a rejected draft. Drop --draft.")
        seconds = time.perf_counter() - started
        logits = np.ctypeslib.as_array(lib.llama_get_logits(self._context), (len(kept), self.vocabulary))
        speculator.passed(draft, kept, seconds, logits)
        return kept

    def decode(self, tokens: list[int]) -> str:
        return b"".join(self._piece(token, special=True) for token in tokens).decode(errors="replace")

    def predictions(self, tokens: list[int], first: int) -> Iterator[Any]:
        self._keep_prefix(0)
        for start in range(0, first, CHUNK):
            self._forward(tokens[start : min(first, start + CHUNK)])
        for start in range(first, len(tokens), _SCORED_PER_PASS):
            part = tokens[start : start + _SCORED_PER_PASS]
            self._forward(part, all_logits=True)
            logits = np.ctypeslib.as_array(lib.llama_get_logits(self._context), (len(part), self.vocabulary))
            for row in range(0, len(part), LOGIT_ROWS):
                yield logits[row : row + LOGIT_ROWS]

    def time_step(self, tokens: int) -> float:
        self._keep_prefix(0)
        filler = filler_tokens(tokens, self.vocabulary)
        started = time.perf_counter()
        self._forward(filler)
        lib.llama_synchronize(self._context)
        return time.perf_counter() - started

    def time_parts(self, tokens: list[int], sampling: Sampling, cancelled: threading.Event) -> Any:
        from gputop_llm.engines.llamacpp.part_times import Conversation, time_parts

        def adopt(context: Any) -> None:
            self._context, self._memory = context, lib.llama_get_memory(context)

        conversation = Conversation(self._model, self._context, self._cached, self.info, self._load, adopt)
        with self._sampler(sampling, tokens) as sampler:
            return time_parts(conversation, tokens, sampler, cancelled)

    def open_batch(self, streams: int, length: int) -> Batch:
        if streams > _MOST_STREAMS:
            raise BadInput(f"llama.cpp runs at most {_MOST_STREAMS} streams at once. Use a smaller --batch.")
        lib.llama_free(self._context)
        self._context = self._memory = None
        threads = self.info.threads or 1
        self._context = open_context(self._model, length, threads, self._load.kv, streams, self._load)
        return LlamaBatch(self._context, streams, self.vocabulary)

    def weight_kernels(self) -> Any:
        from gputop_llm.engines.llamacpp.kernels import weight_kernels

        return weight_kernels(self.info, self.vocabulary)

    def measure_gpu(self, device: str) -> Rates:
        from gputop_llm.engines.llamacpp.gpu_roofs import measure_backend

        return measure_backend(
            next(name for name, place in self._placements.items() if place.device == device)
        )

    def _forward(self, tokens: list[int], all_logits: bool = False) -> bool:
        """False if it was aborted."""
        array = (lib.llama_token * len(tokens))(*tokens)
        batch = lib.llama_batch_get_one(array, len(tokens))
        if all_logits:
            batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        status = lib.llama_decode(self._context, batch)
        if status not in (0, _ABORTED):
            raise Problem(
                f"llama.cpp failed to evaluate the model (status {status}). Try a smaller --context."
            )
        self._cached += tokens
        return bool(status == 0)

    def _keep_prefix(self, length: int) -> int:
        """Cut the cache back, and say how much is left: a recurrent state can only be emptied."""
        if not lib.llama_memory_seq_rm(self._memory, 0, length, -1) or length == 0:
            lib.llama_memory_clear(self._memory, False)
            length = 0
        del self._cached[length:]
        return length

    @contextmanager
    def _abortable(self, cancelled: threading.Event) -> Iterator[None]:
        """A chunk can take a CPU many seconds. Decode steps are short, and spared the callback's cost."""
        callback = lib.ggml_abort_callback(lambda _: cancelled.is_set())
        lib.llama_set_abort_callback(self._context, callback, None)
        try:
            yield
        finally:
            lib.llama_set_abort_callback(self._context, lib.ggml_abort_callback(), None)

    @contextmanager
    def _sampler(self, sampling: Sampling, prompt: list[int]) -> Iterator[Any]:
        stages = []
        if sampling.repeat_penalty != 1:
            stages.append(
                lib.llama_sampler_init_penalties(
                    self.vocabulary, PENALTY_WINDOW, sampling.repeat_penalty, 0, 0
                )
            )
            for token in prompt[-PENALTY_WINDOW:]:
                lib.llama_sampler_accept(stages[0], token)
        if sampling.temperature == 0:
            stages.append(lib.llama_sampler_init_greedy())
        else:
            stages += [
                lib.llama_sampler_init_top_k(sampling.top_k),
                lib.llama_sampler_init_top_p(sampling.top_p, 1),
                lib.llama_sampler_init_min_p(sampling.min_p, 1),
                lib.llama_sampler_init_temp(sampling.temperature),
                lib.llama_sampler_init_dist(
                    lib.LLAMA_DEFAULT_SEED if sampling.seed is None else sampling.seed
                ),
            ]
        chain = lib.llama_sampler_chain_init(lib.llama_sampler_chain_default_params())
        for stage in stages:
            lib.llama_sampler_chain_add(chain, stage)
        try:
            yield chain
        finally:
            lib.llama_sampler_free(chain)

    def _piece(self, token: int, special: bool = False) -> bytes:
        buffer = self._piece_buffer
        length = lib.llama_token_to_piece(self._vocab, token, buffer, len(buffer), 0, special)
        if length < 0:
            self._piece_buffer = ctypes.create_string_buffer(-length)
            return self._piece(token, special)
        return buffer.raw[:length]
