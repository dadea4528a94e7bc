"""llama-swap, which starts a server for each model on demand.

Its /metrics is about itself. Any request under /upstream/ loads that model, so watching sends none.
"""

import shlex
from urllib.parse import quote

import psutil

from gputop_llm.core.address import Address
from gputop_llm.engines.servers.counters import Counters
from gputop_llm.engines.servers.dialect import Ask, Dialect, Json, Served, optional, short_text
from gputop_llm.engines.servers.dialects.llama_server import LlamaServer, with_command
from gputop_llm.sensors.http import Http, objects, part
from gputop_llm.sensors.server_processes import kind_of


def _words(command: object) -> list[str]:
    try:
        return shlex.split(short_text(command) or "", comments=True)
    except ValueError:
        return []


class LlamaSwap(LlamaServer):
    owner = "llama-swap"
    known_api = False
    prefix_cache = "always"

    async def identify(self, http: Http, address: Address, asked: str | None, listed: list[Json]) -> Served:
        page = await optional(http, f"{address.root}/running")
        running = {str(entry.get("model")): entry for entry in objects(part(page, "running"))}
        served = self.from_listing(address, asked, listed, [e["id"] for e in listed if e["id"] in running])
        entry = running.get(served.model or "")
        words = _words(part(entry, "cmd"))
        is_llama = bool(words) and words[0].endswith("llama-server")
        served = with_command(served, words if is_llama else [])
        return served._replace(loaded=page is None or part(entry, "state") == "ready")

    async def preload(self, http: Http, address: Address, served: Served, timeout_s: float) -> None:
        # A peer's model has no such page. Its request then tells what is wrong, if anything is.
        url = f"{address.root}/upstream/{quote(served.model or '')}/v1/models"
        await optional(http, url, patience_s=timeout_s)

    def extras(self, ask: Ask) -> Json:
        return Dialect.extras(self, ask)

    async def counters(self, http: Http, address: Address, served: Served) -> Counters:
        if not served.loaded:
            return Counters({}, missing="The model is not loaded, and is left so.")
        port = f", on port {served.worker_port} of that machine" if served.worker_port else ""
        return Counters({}, missing=f"llama-swap exposes no traffic. Watch the model's own server{port}.")

    def is_server(self, process: psutil.Process) -> bool:
        return process.name().startswith("llama-swap")

    def workers(self, server: psutil.Process, served: Served) -> list[psutil.Process]:
        return [each for each in super().workers(server, served) if kind_of(each) == "llama-server"]
