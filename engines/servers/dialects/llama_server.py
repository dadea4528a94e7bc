"""llama.cpp's llama-server, alone or as a router of several models."""

import asyncio
import contextlib
import os
import time
from pathlib import Path
from urllib.parse import quote

import psutil

from gputop_llm.core.address import Address
from gputop_llm.core.errors import Problem
from gputop_llm.core.speculation import Drafter
from gputop_llm.engines.servers.counters import Counters, Slot, read_metrics
from gputop_llm.engines.servers.dialect import (
    Ask,
    Dialect,
    Json,
    Served,
    entry_of,
    optional,
    sampling_extras,
    short_text,
)
from gputop_llm.engines.servers.dialects.llama_flags import (
    LLAMA_FLAGS,
    llama_drafter,
    llama_kv_bytes,
    llama_offloads,
)
from gputop_llm.engines.servers.flags import Flags, count, from_page, from_words, of_process
from gputop_llm.models.formats.tensors import positive
from gputop_llm.sensors.http import Http, Refused, objects, part
from gputop_llm.sensors.server_processes import count_flag, flag

_GPU_FILES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg")
_LOAD_POLL_S = 0.1
# Some builds (8646 and 9222, not 7880) parse even a plain completion as a chat, and fail the request on
# a byte that is not UTF-8. This parser reads nothing, so they send U+FFFD as other builds do.
UNPARSED: Json = {"chat_parser": '{"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0}'}


def _whole(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**31 else None


def _slot(entry: Json) -> Slot:
    # `next_token` is a list in some builds, an object in others, and absent on an unused slot.
    decoded = _whole(part(entry, "next_token", 0, "n_decoded") or part(entry, "next_token", "n_decoded")) or 0
    prompted = _whole(entry.get("n_prompt_tokens_processed"))
    cached = _whole(entry.get("n_prompt_tokens_cache")) or 0
    context = None if prompted is None else prompted + cached + decoded
    return Slot(str(entry.get("id_task")), entry.get("is_processing") is True, decoded, prompted, context)


def _in_state(listed: list[Json], *states: str) -> list[str]:
    return [entry["id"] for entry in listed if part(entry, "status", "value") in states]


def _of_model(served: Served) -> str:
    return f"?model={quote(served.model or '', safe='')}&autoload=false"


def with_command(served: Served, words: list[str]) -> Served:
    """Add what follows from the command with which a router or a proxy starts the model."""
    return served._replace(
        source=flag(words, "--model", "-m"),
        flags=tuple(from_words(LLAMA_FLAGS, words).items()),
        worker_port=count_flag(words, "--port") or 0,
    )


class LlamaServer(Dialect):
    owner = "llamacpp"
    prefix_cache = "switch"
    no_metrics_advice = "Start it with --metrics."
    known_flags = LLAMA_FLAGS

    async def identify(self, http: Http, address: Address, asked: str | None, listed: list[Json]) -> Served:
        likely = _in_state(listed, "loaded", "loading") or _in_state(listed, "sleeping")
        served = self.from_listing(address, asked, listed, likely)
        entry = entry_of(listed, served.model)
        meta = entry.get("meta", {})
        props = await optional(http, f"{address.root}/props")
        version = short_text(part(props, "build_info"))
        if part(props, "role") == "router":
            words = part(entry, "status", "args")
            served = with_command(served, [str(word) for word in words] if isinstance(words, list) else [])
            props = await optional(http, f"{address.root}/props{_of_model(served)}")
            served = served._replace(loaded=part(entry, "status", "value") == "loaded")
        elif meta is None:
            raise Refused(f"{address.title} is still loading its model. Try again when it is ready.", 503)
        # The slots' number, also where it is left to the server or its command line cannot be read.
        slots = from_page(LLAMA_FLAGS, {"parallel": positive(part(props, "total_slots"))})
        return served._replace(
            flags=tuple((dict(served.flags) | slots).items()),
            version=short_text(part(props, "build_info")) or version,
            context=positive(part(props, "default_generation_settings", "n_ctx") or part(meta, "n_ctx")),
            source=short_text(part(props, "model_path")) or served.source,
            parameters=positive(part(meta, "n_params")),
            bytes=positive(part(meta, "size")),
            loaded=served.loaded and not part(props, "is_sleeping"),
        )

    async def preload(self, http: Http, address: Address, served: Served, timeout_s: float) -> None:
        if served.worker_port is not None:
            await self._load_in_router(http, address, served, timeout_s)
        # Tokenizing wakes a sleeping model, and is answered once that is done.
        await http.json(f"{address.root}/tokenize", {"model": served.model, "content": ""}, timeout_s)

    async def _load_in_router(self, http: Http, address: Address, served: Served, timeout_s: float) -> None:
        async def state() -> object:
            listed = objects(part(await http.json(f"{address.api}/models"), "data"))
            return next(
                (part(each, "status", "value") for each in listed if each.get("id") == served.model), None
            )

        if await state() == "unloaded":
            await http.json(f"{address.root}/models/load", {"model": served.model}, timeout_s)
        deadline = time.monotonic() + timeout_s
        while await state() == "loading":
            if time.monotonic() > deadline:
                raise Problem(f"{served.model} did not load within {timeout_s:g} s. Raise --timeout.")
            await asyncio.sleep(_LOAD_POLL_S)
        if await state() not in ("loaded", "sleeping"):
            raise Problem(f"{address.title} could not load {served.model}. See the server's log.")

    def extras(self, ask: Ask) -> Json:
        own = {"cache_prompt": ask.cache is not None, "timings_per_token": ask.live_counts}
        own |= UNPARSED if ask.settings.raw else {}
        return super().extras(ask) | sampling_extras(ask, penalty="repeat_penalty") | own

    async def counters(self, http: Http, address: Address, served: Served) -> Counters:
        # /slots and /metrics wake a sleeping model, even with autoload=false. /props does not.
        props, query = await optional(http, f"{address.root}/props"), ""
        if part(props, "role") == "router":
            query = _of_model(served)
            props = await optional(http, f"{address.root}/props{query}")
            if props is None:
                return Counters({"running": 0}, missing="The model is not loaded, and is left so.")
        if part(props, "is_sleeping"):
            return Counters({"running": 0}, missing="The model is asleep, and is left so.")
        listed = objects(await optional(http, f"{address.root}/slots{query}"))
        slots = {str(entry.get("id")): _slot(entry) for entry in listed} or None
        metrics = await read_metrics(http, f"{address.root}/metrics{query}", served.model)
        speculating = metrics.speculating or any(entry.get("speculative") is True for entry in listed)
        missing = self._missing(metrics.values, bool(slots), speculating)
        return Counters(metrics.values, slots, slots is None, missing, speculating)

    def _missing(self, values: dict[str, float], has_slots: bool, speculating: bool) -> str:
        if not values and speculating:
            return self.lacks("its queue, its latency, or the passes that a verdict on speculation needs")
        if not values and has_slots:
            return self.lacks("its queue, prefill rate and latency")
        if not values:
            return self.lacks("its token rates, queue, cache use and latency")
        missing = f"{self.title} exposes no TTFT{'' if 'kv' in values else ' or cache use'}."
        return missing if has_slots else f"{missing} Start it with --slots for a live decode rate."

    def workers(self, server: psutil.Process, served: Served) -> list[psutil.Process]:
        found = super().workers(server, served)
        if served.worker_port is not None:
            found = [each for each in found[1:] if count_flag(each.cmdline(), "--port") == served.worker_port]
        return [] if found and "--rpc" in of_process(LLAMA_FLAGS, found[0]) else found

    def on_cpu(self, worker: psutil.Process, flags: Flags, served: Served) -> bool:
        if flags.get("--n-gpu-layers") == "0" or flags.get("--device") == "none":
            return True
        with contextlib.suppress(OSError):
            files = [os.path.realpath(link) for link in Path(f"/proc/{worker.pid}/fd").iterdir()]
            return not any(file.startswith(_GPU_FILES) for file in files)
        return False

    def kv_element_bytes(self, flags: Flags) -> float | None:
        return llama_kv_bytes(flags)

    def drafter(self, flags: Flags) -> Drafter | None:
        return llama_drafter(flags)

    def offloads(self, flags: Flags, layers: int) -> bool:
        return llama_offloads(flags, layers)

    def splits_layers(self, flags: Flags) -> bool:
        return flags.get("--split-mode") in ("row", "tensor")

    def prefill_chunk(self, flags: Flags) -> int | None:
        return count(flags, "--ubatch-size")
