"""Generating with a llama-server of our own. It gets tokens, so prompts are the same as on other engines."""

import threading
import time
from collections.abc import Iterator
from pathlib import Path

from gputop_llm.core.commands import KV_ELEMENT_BYTES, Load, Settings
from gputop_llm.core.errors import BadInput
from gputop_llm.core.events import Prefilled, Prefilling, RunEnded, Speculated, Token
from gputop_llm.core.model import ModelInfo, Rates
from gputop_llm.core.text import one_line
from gputop_llm.engines.engine import PENALTY_WINDOW, Batch, Step, choose_context, filler_tokens
from gputop_llm.engines.llama_server.batch import GREEDY, LAST_CHUNK_FIELDS, ServerBatch
from gputop_llm.engines.llama_server.drafting import PassCounter, main_model_log
from gputop_llm.engines.llama_server.placement import read_placements
from gputop_llm.engines.llama_server.process import Json, ServerProcess
from gputop_llm.engines.llama_server.program import CHUNK, NAME, Slots, arguments
from gputop_llm.engines.llamacpp.settings import as_loaded, check_settings
from gputop_llm.models.formats.gguf_header import read_gguf
from gputop_llm.models.formats.gguf_shape import gguf_format, gguf_shape
from gputop_llm.models.locate import Located
from gputop_llm.models.storage import Report
from gputop_llm.models.templates.chat import ChatTemplate
from gputop_llm.sensors.host import cpu_name, default_threads
from gputop_llm.sensors.http import objects
from gputop_llm.sensors.machine_gpus import MachineGpus

_MOST_STREAMS = 256
_WARM_UP_STEPS = 3
_IDLE_POLL_S = 0.02


def completion_request(prompt: list[int], settings: Settings, reuse_cache: bool) -> Json:
    """Names every sampler, so that none of the server's own defaults applies."""
    sampling = settings.sampling
    is_greedy = sampling.temperature == 0
    return {
        "prompt": prompt,
        "n_predict": settings.max_tokens,
        "ignore_eos": settings.ignore_eos,
        "cache_prompt": reuse_cache,
        "samplers": ["penalties", "top_k", *([] if is_greedy else ["top_p", "min_p", "temperature"])],
        "repeat_penalty": sampling.repeat_penalty,
        "repeat_last_n": PENALTY_WINDOW,
        "top_k": 1 if is_greedy else sampling.top_k,
        "top_p": sampling.top_p,
        "min_p": sampling.min_p,
        "temperature": sampling.temperature,
        "seed": -1 if sampling.seed is None else sampling.seed,
        "return_progress": True,
        "timings_per_token": True,
        "response_fields": LAST_CHUNK_FIELDS,
    }


class LlamaServerEngine:
    def __init__(self, program: Path, path: Path, model: Located, load: Load, report: Report) -> None:
        header = read_gguf(path)
        shape = gguf_shape(header)
        context = choose_context(load.context, shape.trained_context if shape else None)
        self._program, self._path, self._load = program, path, load
        self._threads = load.threads or default_threads()
        self._extra_stops = set(model.folder.stop_ids if model.folder else ())

        report("Loading weights")
        self._start(Slots(1, context))
        props = self._server.ask("/props")
        self.vocabulary: int = self._server.ask("/v1/models")["data"][0]["meta"]["n_vocab"]
        source = header.metadata.get("tokenizer.chat_template")
        bos, eos = props.get("bos_token", ""), props.get("eos_token", "")
        self.template = ChatTemplate(source, bos, eos) if isinstance(source, str) else None

        report("Warming up")
        self._warm_up(4, context)
        with MachineGpus() as machine:
            gpus = machine.identities()
        layer_count = len(shape.layers) if shape else 0
        self.info = ModelInfo(
            name=model.name,
            format=gguf_format(header),
            engine=NAME,
            engine_version=one_line(str(props.get("build_info", "unknown"))),
            attention="llama.cpp's choice",
            context=context,
            shape=shape,
            placements=read_placements(
                main_model_log(self._server.log()), layer_count, load.gpu_split, gpus, cpu_name()
            ),
            threads=self._threads,
            kv_element_bytes=KV_ELEMENT_BYTES[load.kv],
            kv_traffic_bytes=KV_ELEMENT_BYTES[load.kv],
            prefill_chunk=CHUNK,
        )
        self.info = as_loaded(self.info, load, path)
        if self.info.gpus:
            # A full chunk loads other kernels than a short prompt.
            self._warm_up(self.info.prefill_chunk, context)

    @property
    def pid(self) -> int:
        return self._server.pid

    def close(self) -> None:
        self._server.close()

    def _start(self, slots: Slots) -> None:
        check_settings(self._load, slots.streams)
        self._server = ServerProcess(self._program, arguments(self._path, self._load, self._threads, slots))
        self._slots = slots

    def _warm_up(self, tokens: int, context: int) -> None:
        self._run_filler(max(1, min(tokens, context - _WARM_UP_STEPS)), _WARM_UP_STEPS)

    def _run_filler(self, tokens: int, steps: int) -> Json:
        """The last chunk of a completion whose text nobody reads."""
        prompt = filler_tokens(tokens, self.vocabulary)
        chunks = self._server.complete(GREEDY | {"prompt": prompt, "n_predict": steps, "cache_prompt": False})
        return [chunk for chunk, _ in chunks][-1]

    def encode(self, text: str, add_special: bool) -> list[int]:
        request = {"content": text, "add_special": add_special, "parse_special": True}
        return list(self._server.ask("/tokenize", request)["tokens"])

    def generate(
        self, prompt: list[int], settings: Settings, reuse_cache: bool, cancelled: threading.Event
    ) -> Iterator[Step]:
        yield from self._steps(prompt, settings, reuse_cache, cancelled)
        # The server takes a moment to notice a hang-up, which must not count in the next run.
        while any(slot.get("is_processing") for slot in objects(self._server.ask("/slots"))):
            time.sleep(_IDLE_POLL_S)

    def _steps(
        self, prompt: list[int], settings: Settings, reuse_cache: bool, cancelled: threading.Event
    ) -> Iterator[Step]:
        seen, passes = 0, PassCounter(self._load.draft)
        for chunk, t in self._server.complete(completion_request(prompt, settings, reuse_cache), cancelled):
            if "prompt_progress" in chunk:  # Its count of tokens can still be the last request's.
                processed = chunk["prompt_progress"]["processed"]
                if 0 < processed < len(prompt):
                    yield Prefilling(t, processed)
                continue
            # More than one if the server held back the start of a character.
            fresh = chunk["tokens_predicted"] - seen
            if fresh and not seen:
                timings = chunk["timings"]
                computed = timings["prompt_n"]
                yield Prefilled(t, computed, len(prompt) - computed, timings["prompt_ms"] / 1000)
            seen += fresh
            is_stop = not self._extra_stops.isdisjoint(chunk.get("tokens", ()))
            if fresh:
                yield Token(
                    t, "" if is_stop else chunk["content"], fresh, same_pass=passes.is_same_pass(chunk)
                )
                if totals := passes.totals(chunk):
                    yield Speculated(t, totals)
            if is_stop and not settings.ignore_eos:
                yield RunEnded(t, "stop")
                return
            if chunk["stop"]:
                yield RunEnded(t, "length" if chunk["stop_type"] == "limit" else "stop")
                return
        yield RunEnded(time.monotonic(), "cancelled")

    def time_step(self, tokens: int) -> float:
        """By the server's clock, which stops once the logits have been read from the device."""
        # The server refuses a prompt that fills its context, so that one pass is a token short.
        last_chunk = self._run_filler(min(tokens, max(1, self._slots.length - 1)), 1)
        return float(last_chunk["timings"]["prompt_ms"]) / 1000

    def open_batch(self, streams: int, length: int) -> Batch:
        if streams > _MOST_STREAMS:
            raise BadInput(f"llama.cpp runs at most {_MOST_STREAMS} streams at once. Use a smaller --batch.")
        slots = Slots(streams, length, max(CHUNK, streams * length))
        if slots != self._slots:  # A server's caches are fixed when it starts.
            self._server.close()
            self._start(slots)
        return ServerBatch(self._server)

    def measure_gpu(self, device: str) -> Rates:
        raise RuntimeError("llama-server runs nothing but the model")
