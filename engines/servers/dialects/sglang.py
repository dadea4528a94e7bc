"""SGLang, which takes vLLM's requests. Its /health generates a token, so that is never asked."""

from typing import Any

from gputop_llm.core.address import Address
from gputop_llm.engines.servers.dialect import Ask, Json, Served, optional, short_text
from gputop_llm.engines.servers.dialects.vllm import Vllm
from gputop_llm.engines.servers.flags import PARALLEL_FLAGS, Flag, from_page
from gputop_llm.sensors.http import Http, part


async def _page(http: Http, address: Address, name: str) -> Any:
    """Older versions put `get_` before a page's name."""
    return await optional(http, f"{address.root}/{name}") or await optional(
        http, f"{address.root}/get_{name}"
    )


class Sglang(Vllm):
    owner = "sglang"
    no_metrics_advice = "Start it with --enable-metrics."
    known_flags = (
        *PARALLEL_FLAGS,
        Flag("--enable-dp-attention", is_switch=True),
        Flag("--kv-cache-dtype"),
        Flag("--quantization"),
        Flag("--max-running-requests"),
        Flag("--chunked-prefill-size"),
        Flag("--mem-fraction-static"),
        Flag("--cpu-offload-gb"),
        Flag("--disable-radix-cache", is_switch=True),
        Flag("--speculative-algorithm"),
        Flag("--speculative-num-draft-tokens"),
    )

    async def identify(self, http: Http, address: Address, asked: str | None, listed: list[Json]) -> Served:
        served = self.from_listing(address, asked, listed, [])
        model, server = await _page(http, address, "model_info"), await _page(http, address, "server_info")
        return served._replace(
            version=short_text(part(server, "version")),
            source=short_text(part(model, "model_path")),
            flags=tuple(from_page(self.known_flags, server).items()),
        )

    def extras(self, ask: Ask) -> Json:
        return super().extras(ask) | {"return_spec_tokens_details": True}
