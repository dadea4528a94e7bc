"""One look at a server's own counters. It asks for no generation."""

from collections import defaultdict
from collections.abc import Mapping
from math import isclose
from statistics import fmean
from typing import Literal, NamedTuple

from gputop_llm.sensors.http import Http, Refused
from gputop_llm.sensors.metrics_text import Series, read_series

_PREFIXES = ("llamacpp:", "vllm:", "sglang:", "sglang_")
# Each figure's series, the preferred name first: some versions export an old and a new one.
_NAMES = {
    "decoded": ("generation_tokens_total", "tokens_predicted_total"),
    "prompted": ("prompt_tokens_total",),
    "cached": ("prompt_tokens_cached_total", "cached_tokens_total", "prefix_cache_hits_total"),
    "running": ("num_requests_running", "num_running_reqs", "requests_processing"),
    "waiting": ("num_requests_waiting", "num_queue_reqs", "requests_deferred"),
    "preempted": ("num_preemptions_total", "num_retracted_requests_total"),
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
    # The lengths of ended requests.
    "prompt_sum": ("request_prompt_tokens_sum", "prompt_tokens_histogram_sum"),
    "prompt_count": ("request_prompt_tokens_count", "prompt_tokens_histogram_count"),
    "answer_sum": ("request_generation_tokens_sum", "generation_tokens_histogram_sum"),
    "answer_count": ("request_generation_tokens_count", "generation_tokens_histogram_count"),
    # Speculation. `passes` counts a batch once, and `verified` each stream of it.
    "passes": ("n_decode_total",),
    "verified": ("realtime_spec_verify_calls_total",),
    "drafted": ("spec_decode_num_draft_tokens_total",),
    "accepted": ("spec_decode_num_accepted_tokens_total",),
    "tokens_per_pass": ("spec_accept_length",),
    "positions": ("spec_num_draft_tokens",),
}
_AVERAGED = ("kv", "tokens_per_pass", "positions")
_LIVE, _CACHE_CONFIG = "realtime_tokens_total", "cache_config_info"
_LIVE_MODES = {"decoded": "decode", "prompted": "prefill_compute", "cached": "prefill_cache"}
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
    """By the keys of _NAMES. `prompted` leaves cached tokens out where the server tells them apart.

    `block_tokens` is what vLLM's blocks in use hold, if every layer caches every token.
    """
    slots: dict[str, Slot] | None = None
    lumpy: bool = False
    """`decoded` moves only when a request ends."""
    missing: str | None = None
    speculating: bool = False
    itl_is_per_pass: bool = False
    copies: int = 1
    """The data-parallel groups that have a request running."""
    shared_layers: Literal["experts", "feed-forward"] | None = None
    kv_type: str | None = None
    cache_config: Mapping[str, str] = {}
    """vLLM's settings for its cache."""


def _label_number(series: Series, name: str) -> int:
    text = series.labels.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 12 else 0


def _rank(series: Series) -> tuple[int, int]:
    return _label_number(series, "pp_rank"), _label_number(series, "tp_rank")


def _first_ranks(series: list[Series]) -> list[Series]:
    """Within a data-parallel group of SGLang's, every rank repeats the figures of the first."""
    first: dict[str | None, tuple[int, int]] = {}
    for each in series:
        if "tp_rank" in each.labels:
            group = each.labels.get("dp_rank")
            first[group] = min(first.get(group, _rank(each)), _rank(each))
    return [
        each
        for each in series
        if "tp_rank" not in each.labels or _rank(each) == first[each.labels.get("dp_rank")]
    ]


def _by_name(series: list[Series], model: str | None) -> dict[str, list[Series]]:
    """The model's own series, by their names without the server's prefix."""
    if any(each.labels.get("model_name") == model for each in series):
        series = [each for each in series if each.labels.get("model_name", model) == model]
    by_name = defaultdict(list)
    for each in _first_ranks(series):
        if 0 <= each.value < 1e18:
            prefix = next(prefix for prefix in _PREFIXES if each.name.startswith(prefix))
            by_name[each.name.removeprefix(prefix)].append(each)
    return dict(by_name)


def _series_of(figure: str, by_name: dict[str, list[Series]]) -> list[Series]:
    found = next((by_name[name] for name in _NAMES[figure] if name in by_name), [])
    # Under priority scheduling these two have a total beside their parts.
    totals = [each for each in found if each.labels.get("priority") == ""]
    return totals if totals and figure in ("running", "waiting") else found


def _block_capacity(configs: list[Series]) -> float | None:
    """The tokens that all of vLLM's engines hold; None for a hybrid model, whose layers take blocks apart."""
    # Each engine repeats the sum of all engines' blocks, and gives its own size in tokens.
    tokens = _label_number(configs[0], "num_gpu_blocks") * _label_number(configs[0], "block_size")
    stated = sum(_label_number(each, "kv_cache_size_tokens") for each in configs)
    return tokens if tokens and (not stated or isclose(stated, tokens, rel_tol=0.05)) else None


def _values(by_name: dict[str, list[Series]]) -> dict[str, float]:
    values = {}
    for figure in _NAMES:
        amounts = [each.value for each in _series_of(figure, by_name)]
        if amounts:
            values[figure] = fmean(amounts) if figure in _AVERAGED else sum(amounts)
    if "prompted" in values:
        values["prompted"] = max(0, values["prompted"] - values.get("cached", 0))
    if _LIVE in by_name:
        for figure, mode in _LIVE_MODES.items():
            values[figure] = sum(each.value for each in by_name[_LIVE] if each.labels.get("mode") == mode)
    capacity = _block_capacity(by_name[_CACHE_CONFIG]) if _CACHE_CONFIG in by_name else None
    if capacity and "kv" in values:
        values["block_tokens"] = values["kv"] * capacity
    return values


def parse_metrics(text: str, model: str | None) -> Counters:
    series = list(read_series(text, _WANTED))
    by_name = _by_name(series, model)
    values, running = _values(by_name), _series_of("running", by_name)
    is_vllm = any(each.name.startswith("vllm:") for each in series)
    groups = {(each.labels.get("engine"), each.labels.get("dp_rank")) for each in running if each.value}
    # Only data-parallel attention puts groups on different tensor-parallel ranks.
    splits_attention = len({_rank(each) for each in running}) > 1
    has_engines = len({each.labels.get("engine") for each in running}) > 1
    cache_config = by_name[_CACHE_CONFIG][0].labels if _CACHE_CONFIG in by_name else {}
    return Counters(
        values,
        lumpy=not (is_vllm or _LIVE in by_name),
        speculating=(is_vllm and "accepted" in values)
        or any(values.get(figure) for figure in ("accepted", "verified", "tokens_per_pass")),
        itl_is_per_pass=is_vllm,
        copies=max(1, len(groups)),
        shared_layers="feed-forward" if splits_attention else "experts" if has_engines else None,
        kv_type=cache_config.get("cache_dtype"),
        cache_config=cache_config,
    )


async def read_metrics(http: Http, url: str, model: str | None) -> Counters:
    """The figures of a /metrics page; none if the server has no such page."""
    try:
        return parse_metrics(await http.text(url), model)
    except Refused as refusal:
        if refusal.status in (401, 403, 502, 503, 504):
            raise
        return Counters({}, lumpy=True)
