"""One look at a server's own counters. It asks for no generation."""

from typing import NamedTuple

from gputop_llm.sensors.http import Http, Refused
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


async def read_metrics(http: Http, url: str, model: str | None) -> Counters:
    """The figures of a /metrics page; none if the server has no such page."""
    try:
        series = list(read_series(await http.text(url), _WANTED))
    except Refused as refusal:
        if refusal.status in (401, 403, 502, 503, 504):
            raise
        series = []
    values, live = _figures(series, model)
    return Counters(values, lumpy=not live)
