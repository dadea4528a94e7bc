"""TabbyAPI, the server of ExLlamaV2 and V3."""

from statistics import fmean

from gputop_llm.core.address import Address
from gputop_llm.engines.servers.dialect import Ask, Dialect, Json, Served, optional, sampling_extras
from gputop_llm.engines.servers.flags import Flag, Flags, from_page
from gputop_llm.models.formats.tensors import positive
from gputop_llm.sensors.http import Http, part


class TabbyApi(Dialect):
    owner = "tabbyapi"
    prefix_cache = "always"
    known_flags = (Flag("--cache-mode"), Flag("--cache-size"), Flag("--max-batch-size"), Flag("--chunk-size"))

    async def identify(self, http: Http, address: Address, asked: str | None, listed: list[Json]) -> Served:
        current = await optional(http, f"{address.root}/v1/model")
        loaded = [entry["id"] for entry in listed if entry["id"] == part(current, "id")]
        served = self.from_listing(address, asked, listed, loaded)
        parameters = part(current, "parameters") if loaded == [served.model] else None
        return served._replace(
            context=positive(part(parameters, "max_seq_len")) or served.context,
            flags=tuple(from_page(self.known_flags, parameters).items()),
            speculates=bool(part(parameters, "draft")),
        )

    def kv_element_bytes(self, flags: Flags) -> float | None:
        """`Q4`, or the bits of keys and of values as `8,4`. Every 32 elements add a 16-bit scale."""
        bits = flags.get("--cache-mode", "").removeprefix("Q").replace(" ", "").split(",")
        if not all(each in tuple("2345678") for each in bits):
            return None
        return (fmean(map(int, bits)) + 0.5) / 8

    def extras(self, ask: Ask) -> Json:
        forcing = {"min_tokens": ask.settings.max_tokens, "loop_detect_window": 0}
        return sampling_extras(ask) | (forcing if ask.settings.ignore_eos else {})
