"""One look at a server's own counters. It asks for no generation."""

from typing import Any, NamedTuple
from urllib.parse import quote

from gputop_llm.core.address import Address
from gputop_llm.core.model import ENGINE_TITLES
from gputop_llm.engines.servers.kinds import Served, optional
from gputop_llm.sensors.http import Http, Refused, objects, part
from gputop_llm.sensors.metrics_text import Series, read_series

_PREFIXES = ("llamacpp:", "vllm:", "sglang:", "sglang_")
# Each figure's series, the preferred name first: some versions export an old and a new one.
_NAMES = {
    "decoded": ("generation_tokens_total", "tokens_predicted_total"),
    "prompted": ("prompt_tokens_total",),
    "cached": ("prompt_tokens_cached_total", "cached_tokens_total"),
    "running": ("num_requests_running", "num_running_reqs", "requests_processing"),
    "waiting": ("num_requests_waiting", "num_queue_reqs", "requests_deferred"),
    "kv": ("kv_cache_usage_perc", "gpu_cache_usage_perc", "token_usage", "kv_cache_usage_ratio"),
    "kv_tokens": ("num_used_tokens",),
    "ttft_sum": ("time_to_first_token_seconds_sum",),
    "ttft_count": ("time_to_first_token_seconds_count",),
    "itl_sum": (
        "inter_token_latency_seconds_sum",
        "time_per_output_token_seconds_sum",
        "tokens_predicted_seconds_total",
    ),
    "itl_count": (
        "inter_token_latency_seconds_count",
        "time_per_output_token_seconds_count",
        "tokens_predicted_total",
    ),
}
_LIVE, _CACHE_CONFIG = "realtime_tokens_total", "cache_config_info"
_WANTED = {
    prefix + name
    for prefix in _PREFIXES
    for names in (*_NAMES.values(), (_LIVE, _CACHE_CONFIG))
    for name in names
}
_TO_EXPOSE = {"llama-server": "--metrics", "sglang": "--enable-metrics"}


class Slot(NamedTuple):
    task: str
    busy: bool
    decoded: int
    prompted: int | None
    context: int | None


class Counters(NamedTuple):
    values: dict[str, float]
    """By the keys of _NAMES. `prompted` leaves cached tokens out where the server tells them apart."""
    slots: dict[str, Slot] | None = None
    lumpy: bool = False
    """`decoded` moves only when a request ends."""
    missing: str | None = None


def _figures(series: list[Series], model: str | None) -> tuple[dict[str, float], bool]:
    """And whether the decode counter is live."""
    by_name: dict[str, list[Series]] = {}
    named = any(each.labels.get("model_name") == model for each in series)
    for each in series:
        # Every rank of a parallel SGLang repeats the figures of the first.
        is_copy = each.labels.get("tp_rank", "0") != "0" or each.labels.get("pp_rank", "0") != "0"
        if (
            not is_copy
            and (not named or each.labels.get("model_name", model) == model)
            and 0 <= each.value < 1e18
        ):
            by_name.setdefault(
                next(each.name.removeprefix(p) for p in _PREFIXES if each.name.startswith(p)), []
            ).append(each)
    values = {}
    for figure, names in _NAMES.items():
        if found := next((by_name[name] for name in names if name in by_name), None):
            values[figure] = sum(each.value for each in found) / (len(found) if figure == "kv" else 1)
    if "prompted" in values:
        values["prompted"] = max(0, values["prompted"] - values.pop("cached", 0))
    for mode, figure in (("decode", "decoded"), ("prefill_compute", "prompted")):
        if _LIVE in by_name:
            values[figure] = sum(each.value for each in by_name[_LIVE] if each.labels.get("mode") == mode)
    sizes = [
        [each.labels.get(name, "") for name in ("num_gpu_blocks", "block_size")]
        for each in by_name.get(_CACHE_CONFIG, ())
    ]
    if (
        "kv" in values
        and sizes
        and all(size.isdecimal() and len(size) < 12 for pair in sizes for size in pair)
    ):
        values["kv_tokens"] = values["kv"] * sum(int(blocks) * int(block) for blocks, block in sizes)
    return values, _LIVE in by_name or any(each.name.startswith("vllm:") for each in series)


def _whole(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**31 else None


def _slot(entry: dict[str, Any]) -> Slot:
    # `next_token` is a list in some builds, an object in others, and absent on an unused slot.
    decoded = _whole(part(entry, "next_token", 0, "n_decoded") or part(entry, "next_token", "n_decoded")) or 0
    prompted = _whole(entry.get("n_prompt_tokens_processed"))
    context = (
        None if prompted is None else prompted + (_whole(entry.get("n_prompt_tokens_cache")) or 0) + decoded
    )
    return Slot(str(entry.get("id_task")), entry.get("is_processing") is True, decoded, prompted, context)


async def read_counters(http: Http, address: Address, served: Served) -> Counters:
    """Raises Problem if the server is gone, or is loading."""
    kind, title, slots, query = served.kind, ENGINE_TITLES[served.kind], None, ""
    if kind == "ollama":
        return Counters(
            {}, missing="Ollama exposes no token rates, queue or cache use, and has no flag for them."
        )
    if kind == "llama-server":
        props = await optional(http, f"{address.root}/props")
        if part(props, "is_sleeping"):
            return Counters({"running": 0}, missing="The model is asleep, and is left so.")
        query = (
            f"?model={quote(served.model or '')}&autoload=false" if part(props, "role") == "router" else ""
        )
        listed = await optional(http, f"{address.root}/slots{query}")
        slots = (
            {str(entry.get("id")): _slot(entry) for entry in objects(listed)}
            if isinstance(listed, list)
            else None
        )
    try:
        series = list(read_series(await http.text(f"{address.root}/metrics{query}"), _WANTED))
    except Refused as refusal:
        if refusal.status in (401, 403, 502, 503, 504):
            raise
        series = []
    values, live = _figures(series, served.model)
    missing = None
    if not values:
        lacks = (
            "its queue, prefill rate and latency"
            if slots
            else "its token rates, queue, cache use and latency"
        )
        fix = (
            f"Start it with {_TO_EXPOSE[kind]}."
            if kind in _TO_EXPOSE
            else "It has no /metrics that is known here."
        )
        fix = "Start it without --disable-log-stats." if kind == "vllm" else fix
        missing = f"{title} does not expose {lacks}. {fix}"
    elif kind == "llama-server":
        missing = f"{title} exposes no TTFT{'' if 'kv' in values else ' or cache use'}."
        missing += "" if slots else " Start it with --slots for a live decode rate."
    return Counters(values, slots, not live and slots is None, missing)
