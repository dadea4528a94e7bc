"""vLLM."""

import contextlib
import uuid
from typing import ClassVar

from gputop_llm.core.address import Address
from gputop_llm.core.speculation import Drafter
from gputop_llm.engines.servers.counters import read_metrics
from gputop_llm.engines.servers.dialect import (
    Ask,
    Dialect,
    Json,
    Served,
    optional,
    sampling_extras,
    short_text,
)
from gputop_llm.engines.servers.flags import PARALLEL_FLAGS, Flag, Flags, count, from_page, is_set
from gputop_llm.sensors.http import Http, Refused, part

# By what a cache's type contains. Four-bit floats add a byte of scale to every 16 elements.
_KV_TYPES = {"fp8": 1, "int8": 1, "fp4": 9 / 16, "float16": 2, "bf16": 2, "float32": 4}
# The bits that these names give for keys and values. Their scales, a few bytes a head, are left out.
_KV_TYPES |= {"k8v4": 6 / 8, "int4": 4 / 8, "4bit": 4 / 8, "k3v4": 3.5 / 8, "k3v3": 3 / 8, "3bit": 3 / 8}


class Vllm(Dialect):
    owner = "vllm"
    prefix_cache = "salt"
    splits_tensors = fp32_sums = True
    no_metrics_advice = "Start it without --disable-log-stats."
    known_flags: ClassVar[tuple[Flag, ...]] = (
        *PARALLEL_FLAGS,
        Flag("--kv-cache-dtype"),
        Flag("--quantization -q"),
        Flag("--max-num-seqs"),
        Flag("--max-num-batched-tokens"),
        Flag("--max-model-len"),
        Flag("--gpu-memory-utilization --device-memory-utilization"),
        Flag("--cpu-offload-gb"),
        Flag("--offload-group-size"),
        Flag("--enable-prefix-caching", is_switch=True),
        Flag("--no-enable-prefix-caching", is_switch=True),
        Flag("--speculative-config -sc"),
        Flag("--spec-method"),
        Flag("--spec-tokens"),
    )

    async def identify(self, http: Http, address: Address, asked: str | None, listed: list[Json]) -> Served:
        served = self.from_listing(address, asked, listed, [])
        about = await optional(http, f"{address.root}/version")
        with contextlib.suppress(Refused):
            metrics = await read_metrics(http, f"{address.root}/metrics", served.model)
            stated = {
                "kv_cache_dtype": metrics.kv_type,
                "gpu_memory_utilization": metrics.cache_config.get("gpu_memory_utilization"),
                "no_enable_prefix_caching": metrics.cache_config.get("enable_prefix_caching") == "False",
            }
            flags = from_page(self.known_flags, stated)
            served = served._replace(flags=tuple(flags.items()), speculates=metrics.speculating)
        return served._replace(version=short_text(part(about, "version")))

    def extras(self, ask: Ask) -> Json:
        extras = sampling_extras(ask, no_top_k=-1)
        extras["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
        extras["cache_salt"] = ask.cache or uuid.uuid4().hex
        if ask.settings.ignore_eos:
            extras |= {"ignore_eos": True, "min_tokens": ask.settings.max_tokens}
        return extras

    def kv_element_bytes(self, flags: Flags) -> float | None:
        kind = flags.get("--kv-cache-dtype", "")
        return next((size for name, size in _KV_TYPES.items() if name in kind), None)

    def drafter(self, flags: Flags) -> Drafter | None:
        names = ("--speculative-config", "--spec-method", "--speculative-algorithm")
        method = " ".join(flags[name].lower() for name in names if is_set(flags, name))
        if not method:
            return None
        return "ngram" if "ngram" in method or "suffix" in method else "model"

    def offloads(self, flags: Flags, layers: int) -> bool:
        return is_set(flags, "--cpu-offload-gb") or is_set(flags, "--offload-group-size")

    def prefill_chunk(self, flags: Flags) -> int | None:
        return count(flags, "--max-num-batched-tokens") or count(flags, "--chunked-prefill-size")
