"""Ollama. Only its own API gives timings, so that is used instead of its /v1."""

import contextlib

import psutil

from gputop_llm.core.address import Address
from gputop_llm.core.errors import Problem
from gputop_llm.core.speculation import Drafter
from gputop_llm.engines.servers.counters import Counters
from gputop_llm.engines.servers.dialect import Ask, Dialect, Json, Served, choose_model, optional, short_text
from gputop_llm.engines.servers.dialects.llama_flags import (
    LLAMA_FLAGS,
    ggml_element_bytes,
    llama_drafter,
    llama_kv_bytes,
)
from gputop_llm.engines.servers.flags import Flag, Flags, is_set
from gputop_llm.engines.servers.reply import Reply
from gputop_llm.models.formats.ggml_types import BY_NAME
from gputop_llm.models.formats.gguf_header import GgufHeader, GgufTensor
from gputop_llm.models.formats.tensors import positive
from gputop_llm.sensors.http import Http, Refused, objects, part

_VARIABLES = ("OLLAMA_NUM_PARALLEL", "OLLAMA_KV_CACHE_TYPE", "OLLAMA_FLASH_ATTENTION", "OLLAMA_KEEP_ALIVE")
_PARAMETERS = ("num_thread", "num_gpu", "num_batch", "draft_num_predict")


def _header(shown: object) -> GgufHeader | None:
    """The GGUF header that a reply of /api/show describes."""
    tensors, metadata = [], part(shown, "model_info")
    for entry in objects(part(shown, "tensors")):
        kind, dims = BY_NAME.get(str(entry.get("type"))), entry.get("shape")
        if kind is None or not isinstance(dims, list) or len(dims) > 4 or not all(map(positive, dims)):
            return None
        tensors.append(GgufTensor.of(str(entry.get("name")), tuple(dims), kind))
    if not tensors or not isinstance(metadata, dict):
        return None
    # An array that was left out comes as null or as empty. Of the tokenizer's, which are large, none is used.
    arrays = {
        key: None if key.startswith("tokenizer.") else tuple(value) or None
        for key, value in metadata.items()
        if isinstance(value, list)
    }
    return GgufHeader(metadata | arrays, tensors)


def _lacks_arrays(header: GgufHeader) -> bool:
    """Whether figures per layer were left out."""
    return any(
        value is None and not key.startswith(("tokenizer.", "general."))
        for key, value in header.metadata.items()
    )


def _weights_file(shown: object) -> str | None:
    lines = str(part(shown, "modelfile")).split("\n")
    return next((line.removeprefix("FROM ") for line in lines if line.startswith("FROM /")), None)


def _parameters(shown: object) -> tuple[tuple[str, str], ...]:
    """Those of a Modelfile that bear on speed. They come as text, a name and a value on each line."""
    pairs = (line.split() for line in str(part(shown, "parameters")).splitlines())
    return tuple((pair[0], pair[1][:20]) for pair in pairs if len(pair) == 2 and pair[0] in _PARAMETERS)


async def _models(http: Http, url: str) -> dict[str, Json]:
    return {str(entry.get("name")): entry for entry in objects(part(await optional(http, url), "models"))}


class Ollama(Dialect):
    forces_length = False
    # Greedy decoding of a bench's nonsense soon repeats itself, and Ollama ends a reply that does.
    bench_temperature = 1.0
    prefix_cache = "always"
    known_flags = (
        *LLAMA_FLAGS,
        Flag("--kv-cache-type"),
        *(Flag(name, name) for name in _VARIABLES),
    )

    def __init__(self, name: str, title: str) -> None:
        super().__init__(name, title)
        self._completed: tuple[object, GgufHeader] | None = None

    async def _whole_header(
        self, http: Http, url: str, model: str | None, shown: object
    ) -> GgufHeader | None:
        """Only a verbose reply holds arrays. It holds the tokenizer too, so it is asked for once."""
        header = _header(shown)
        if header is None or not _lacks_arrays(header):
            return header
        key = (url, model, part(shown, "modified_at"), header)
        if self._completed is None or self._completed[0] != key:
            with contextlib.suppress(Problem):  # It may be over the limit on a reply's size.
                header = _header(await http.json(url, {"model": model, "verbose": True})) or header
            self._completed = key, header
        return self._completed[1]

    async def answers_at(self, http: Http, address: Address) -> bool:
        try:
            return (await http.text(f"{address.root}/")).strip() == "Ollama is running"
        except Refused:
            return False

    async def identify(self, http: Http, address: Address, asked: str | None, listed: list[Json]) -> Served:
        api = f"{address.root}/api"
        running = await _models(http, f"{api}/ps")
        names = [entry["id"] for entry in listed] or list(await _models(http, f"{api}/tags"))
        model, unchosen = choose_model(names, asked, list(running), address)
        if model is None:
            unchosen = f"{address.title} has no model. Fetch one with `ollama pull`."
        shown = await optional(http, f"{api}/show", {"model": model}) if model else None
        entry = running.get(model or "")
        size, vram = positive(part(entry, "size")), positive(part(entry, "size_vram"))
        return Served(
            self.name,
            model,
            unchosen,
            version=short_text(part(await optional(http, f"{api}/version"), "version")),
            context=positive(part(entry, "context_length")),
            source=_weights_file(shown),
            header=await self._whole_header(http, f"{api}/show", model, shown),
            gpu_share=(vram or 0) / size if size else None,
            loaded=entry is not None,
            elsewhere=bool(part(shown, "remote_host")),
            flags=_parameters(shown),
            speculates="\nDRAFT " in str(part(shown, "modelfile")),
        )

    async def preload(self, http: Http, address: Address, served: Served, timeout_s: float) -> None:
        await http.json(f"{address.root}/api/generate", {"model": served.model, "stream": False}, timeout_s)

    def native_request(self, address: Address, served: Served, ask: Ask) -> tuple[str, Json]:
        sampling = ask.settings.sampling
        names = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "seed")
        options = {name: getattr(sampling, name) for name in names if getattr(sampling, name) is not None}
        options["num_predict"] = ask.settings.max_tokens
        body = {"model": served.model, "stream": True, "options": options}
        if ask.settings.raw:
            return f"{address.root}/api/generate", body | {"prompt": ask.text, "raw": True}
        return f"{address.root}/api/chat", body | {"messages": ask.messages}

    def read_native_line(self, reply: Reply, line: bytes, t: float) -> None:
        reply.feed_ollama(line, t)

    async def counters(self, http: Http, address: Address, served: Served) -> Counters:
        missing = "Ollama exposes no token rates, queue or cache use, and has no flag for them."
        return Counters({}, missing=missing)

    def kv_element_bytes(self, flags: Flags) -> float | None:
        """A runner's own flags are sure. Without flash attention, Ollama ignores the variable."""
        if "--cache-type-k" in flags:
            return llama_kv_bytes(flags)
        asked = flags.get("OLLAMA_KV_CACHE_TYPE", "") if is_set(flags, "OLLAMA_FLASH_ATTENTION") else ""
        return ggml_element_bytes(flags.get("--kv-cache-type", asked))

    def drafter(self, flags: Flags) -> Drafter | None:
        return llama_drafter(flags)

    def workers(self, server: psutil.Process, served: Served) -> list[psutil.Process]:
        """Each model has a runner of its own."""
        family = server.children(recursive=True)
        runners = [child for child in family if served.source and served.source in child.cmdline()]
        return runners or (family if len(family) == 1 and served.loaded else [])
