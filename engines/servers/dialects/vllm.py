"""vLLM."""

import uuid

from gputop_llm.core.address import Address
from gputop_llm.engines.servers.dialect import (
    Ask,
    Dialect,
    Json,
    Served,
    optional,
    sampling_extras,
    short_text,
)
from gputop_llm.sensors.http import Http, part


class Vllm(Dialect):
    owner = "vllm"
    prefix_cache = "salt"
    splits_tensors = fp32_sums = True
    no_metrics_advice = "Start it without --disable-log-stats."

    async def identify(self, http: Http, address: Address, asked: str | None, listed: list[Json]) -> Served:
        served = self.from_listing(address, asked, listed, [])
        about = await optional(http, f"{address.root}/version")
        return served._replace(version=short_text(part(about, "version")))

    def extras(self, ask: Ask) -> Json:
        extras = sampling_extras(ask, no_top_k=-1)
        extras["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        extras["cache_salt"] = ask.cache or uuid.uuid4().hex
        if ask.settings.ignore_eos:
            extras |= {"ignore_eos": True, "min_tokens": ask.settings.max_tokens}
        return extras
