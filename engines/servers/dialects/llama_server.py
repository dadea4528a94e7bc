"""llama.cpp's llama-server."""

import contextlib
import os
from pathlib import Path
from urllib.parse import quote

import psutil

from gputop_llm.core.address import Address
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
from gputop_llm.models.formats.tensors import positive
from gputop_llm.sensors.http import Http, Refused, objects, part
from gputop_llm.sensors.server_processes import flag

_GPU_FILES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg")


def _whole(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**31 else None


def _slot(entry: Json) -> Slot:
    # `next_token` is a list in some builds, an object in others, and absent on an unused slot.
    decoded = _whole(part(entry, "next_token", 0, "n_decoded") or part(entry, "next_token", "n_decoded")) or 0
    prompted = _whole(entry.get("n_prompt_tokens_processed"))
    cached = _whole(entry.get("n_prompt_tokens_cache")) or 0
    context = None if prompted is None else prompted + cached + decoded
    return Slot(str(entry.get("id_task")), entry.get("is_processing") is True, decoded, prompted, context)


class LlamaServer(Dialect):
    owner = "llamacpp"
    prefix_cache = "switch"
    no_metrics_advice = "Start it with --metrics."

    async def identify(self, http: Http, address: Address, asked: str | None, listed: list[Json]) -> Served:
        served = self.from_listing(address, asked, listed, [])
        meta = entry_of(listed, served.model).get("meta", {})
        if meta is None:
            raise Refused(f"{address.title} is still loading its model. Try again when it is ready.", 503)
        props = await optional(http, f"{address.root}/props")
        return served._replace(
            version=short_text(part(props, "build_info")),
            context=positive(part(props, "default_generation_settings", "n_ctx") or part(meta, "n_ctx")),
            source=short_text(part(props, "model_path")),
            parameters=positive(part(meta, "n_params")),
            bytes=positive(part(meta, "size")),
        )

    def extras(self, ask: Ask) -> Json:
        own = {"cache_prompt": ask.cache is not None, "timings_per_token": ask.live_counts}
        return super().extras(ask) | sampling_extras(ask, penalty="repeat_penalty") | own

    async def counters(self, http: Http, address: Address, served: Served) -> Counters:
        props = await optional(http, f"{address.root}/props")
        if part(props, "is_sleeping"):
            return Counters({"running": 0}, missing="The model is asleep, and is left so.")
        query = (
            f"?model={quote(served.model or '')}&autoload=false" if part(props, "role") == "router" else ""
        )
        listed = await optional(http, f"{address.root}/slots{query}")
        slots = {str(entry.get("id")): _slot(entry) for entry in objects(listed)} or None
        values = (await read_metrics(http, f"{address.root}/metrics{query}", served.model)).values
        return Counters(values, slots, lumpy=slots is None, missing=self._missing(values, bool(slots)))

    def _missing(self, values: dict[str, float], has_slots: bool) -> str:
        if not values and has_slots:
            return self.lacks("its queue, prefill rate and latency")
        if not values:
            return self.lacks("its token rates, queue, cache use and latency")
        missing = f"{self.title} exposes no TTFT{'' if 'kv' in values else ' or cache use'}."
        return missing if has_slots else f"{missing} Start it with --slots for a live decode rate."

    def workers(self, server: psutil.Process, served: Served) -> list[psutil.Process]:
        return [] if flag(server.cmdline(), "--rpc") else super().workers(server, served)

    def on_cpu(self, worker: psutil.Process, served: Served, words: list[str]) -> bool:
        if flag(words, "-ngl", "--gpu-layers", "--n-gpu-layers") == "0":
            return True
        with contextlib.suppress(OSError):
            files = [os.path.realpath(link) for link in Path(f"/proc/{worker.pid}/fd").iterdir()]
            return not any(file.startswith(_GPU_FILES) for file in files)
        return False
