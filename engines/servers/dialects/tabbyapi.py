"""TabbyAPI, the server of ExLlamaV2 and V3."""

from gputop_llm.core.address import Address
from gputop_llm.engines.servers.dialect import Ask, Dialect, Json, Served, optional, sampling_extras
from gputop_llm.models.formats.tensors import positive
from gputop_llm.sensors.http import Http, part


class TabbyApi(Dialect):
    owner = "tabbyapi"
    prefix_cache = "always"

    async def identify(self, http: Http, address: Address, asked: str | None, listed: list[Json]) -> Served:
        current = await optional(http, f"{address.root}/v1/model")
        loaded = [entry["id"] for entry in listed if entry["id"] == part(current, "id")]
        served = self.from_listing(address, asked, listed, loaded)
        return served._replace(context=positive(part(current, "parameters", "max_seq_len")) or served.context)

    def extras(self, ask: Ask) -> Json:
        forcing = {"min_tokens": ask.settings.max_tokens, "loop_detect_window": 0}
        return sampling_extras(ask) | (forcing if ask.settings.ignore_eos else {})
