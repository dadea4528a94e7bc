"""What `fit` takes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal, get_args

from gputop_llm.core.errors import BadInput
from gputop_llm.core.fit.estimate import CHUNK
from gputop_llm.core.fit.footprint import MOST_CARDS, FitEngine
from gputop_llm.core.fit.prediction import RunningCosts
from gputop_llm.core.sweep import MOST_STREAMS
from gputop_llm.requests.base import Flag, Request
from gputop_llm.requests.common import MODEL, MODEL_HELP, FileName, FileNames, OneServedModel
from gputop_llm.requests.exports import EXPORT
from gputop_llm.requests.values import (
    BadValue,
    file_name,
    kv_name,
    large_figure,
    names,
    purchase_price,
    read_price,
    switch,
    token_count,
    tokens,
    within,
)

Prices = float | Mapping[str, float] | Sequence[tuple[str, float]]
"""One figure for every card, or a figure by card."""
Split = Literal["layer", "tensor"]
Cache = Literal["f16", "q8", "q4", "fp8"]

_JOB, _CARDS, _COSTS = "the job", "the cards", "costs, in dollars"
_SEARCH, _RAM = "what to buy", "what does not fit goes to RAM"
_USUAL_COSTS = RunningCosts()
_MOST_USERS = 2**16
_SIZE = re.compile(r"(.+?) ?(?:([kmgt])i?b?)?")
_LEAST_RAM, _MOST_RAM = 2**24, 2**44


def _ram_bytes(value: object) -> int:
    """From `64`, `64G`, `64 GB` or `1.5TiB`, in binary units as RAM is sold; or from a number of bytes."""
    match = _SIZE.fullmatch(str(value).strip().lower())
    figure, unit = match.groups() if match else ("", None)
    refusal = BadValue(f"'{value}' is no size of RAM. Give one such as 64G, or 0 for no offload")
    try:
        number = within(float, 0, _MOST_RAM)(figure)
    except BadValue:
        raise refusal from None
    is_bytes = not unit and number >= _LEAST_RAM
    size = round(number if is_bytes else number * 1024 ** ("kmgt".index(unit or "g") + 1))
    if size and not _LEAST_RAM <= size <= _MOST_RAM:
        raise refusal
    return size


def _dollars(value: object) -> float:
    """From `2000`, `$2,000` or `2k`."""
    if "=" in str(value):
        raise BadValue(f"'{value}' is no sum of dollars")
    if str(value).lower().endswith("k"):
        return 1000 * read_price(str(value)[:-1])[1]
    return purchase_price(value)[1]


def _cache_name(value: object) -> str:
    return re.sub(r"^fp8_e(4m3|5m2)$", "fp8", kv_name(value))


@dataclass
class FitQuestion(Request):
    model: Annotated[
        FileName | None,
        MODEL._replace(help=f"{MODEL_HELP}, or a built-in shape; leave it out to see what runs on --gpu"),
    ] = None
    _: KW_ONLY
    quant: Annotated[
        Sequence[str],
        Flag(
            names,
            "NAME",
            "Q4_K_M, F16, 4.0bpw, FP8, AWQ ...; repeatable (default: the model's own)",
            _JOB,
            repeats="extend",
        ),
    ] = ()
    context: Annotated[
        int | None,
        Flag(tokens, "N", "tokens per stream, such as 8192 or 32k (default: 4096)", _JOB, short="-c"),
    ] = None
    batch: Annotated[int, Flag(within(int, 1, MOST_STREAMS), "N", "streams at once", _JOB)] = 1
    kv: Annotated[Cache, Flag(_cache_name, None, "precision of the KV cache", _JOB, get_args(Cache))] = "f16"
    engine: Annotated[
        FitEngine | None,
        Flag(
            str,
            None,
            "default: current llama.cpp, or the one that runs the format; vllm for --users",
            _JOB,
            get_args(FitEngine),
        ),
    ] = None
    chunk: Annotated[
        int, Flag(token_count(16, 2**16), "N", "llama.cpp's prompt chunk (default: 512)", _JOB, short="-ub")
    ] = CHUNK
    memory_share: Annotated[
        float | None,
        Flag(
            within(float, 0.05, 1),
            "SHARE",
            "of each card, for vllm or sglang (default: the engine's own)",
            _JOB,
            spellings=("--memory-share", "--gpu-memory-utilization", "--mem-fraction-static"),
        ),
    ] = None
    budget: Annotated[
        float | None, Flag(_dollars, "USD", "list only what this buys, the fastest first", _SEARCH)
    ] = None
    users: Annotated[
        int | None,
        Flag(within(int, 1, _MOST_USERS), "N", "find the cheapest cards for so many at once", _SEARCH),
    ] = None
    min_tok_s: Annotated[
        float | None, Flag(within(float, 0.01, 10**5), "R", "the rate that each of them needs", _SEARCH)
    ] = None
    ram: Annotated[
        int | float | str | None,
        Flag(_ram_bytes, "SIZE", "such as 64G, or 0 for none (default: this machine's)", _RAM),
    ] = None
    ram_bandwidth: Annotated[
        float | None,
        Flag(
            large_figure(0.1, 10**4),
            "GB_S",
            "as measured, about three quarters of the modules' nominal rate (default: this machine's)",
            _RAM,
        ),
    ] = None
    gpu: Annotated[
        Sequence[str],
        Flag(
            names,
            "NAME",
            '"RTX 4090", "4x 3090", "4090+3090" or local; repeatable, and two are compared (default: all)',
            _CARDS,
            repeats="extend",
        ),
    ] = ()
    count: Annotated[int, Flag(within(int, 1, MOST_CARDS), "N", "cards of each kind", _CARDS)] = 1
    split: Annotated[
        Split | None,
        Flag(
            str,
            None,
            "how cards share the model (default: tensor for vllm and sglang)",
            _CARDS,
            get_args(Split),
        ),
    ] = None
    devices: Annotated[
        FileNames, Flag(file_name, "CSV", "your own devices and prices", _CARDS, repeats="append")
    ] = ()
    calibrate: Annotated[
        FileNames,
        Flag(
            file_name,
            "FILE",
            "a bench's JSON, instead of the benches remembered here",
            _CARDS,
            repeats="append",
        ),
    ] = ()
    no_calibration: Annotated[bool, Flag(switch, None, "ignore this machine's measurements", _CARDS)] = False
    price: Annotated[
        Prices, Flag(purchase_price, "[GPU=]N", "to buy one card; repeatable", _COSTS, repeats="append")
    ] = ()
    hourly: Annotated[
        Prices, Flag(read_price, "[GPU=]N", "to rent one for an hour; repeatable", _COSTS, repeats="append")
    ] = ()
    electricity: Annotated[float, Flag(within(float, 0, 100), "N", "per kWh (default: 0.15)", _COSTS)] = (
        _USUAL_COSTS.usd_per_kwh
    )
    years: Annotated[
        float, Flag(within(float, 0.01, 100), "N", "that a card serves (default: 3)", _COSTS)
    ] = _USUAL_COSTS.years

    def __post_init__(self) -> None:
        self.model = self.model or None
        super().__post_init__()
        if not self.model and not self.gpu:
            raise BadInput("Give a MODEL to compare cards for, or --gpu NAME to see what runs on one.")
        if self.users and self.batch not in (1, self.users):
            raise BadInput("--users sets the batch. Drop --batch.")

    @property
    def ram_bytes(self) -> int | None:
        return None if self.ram is None else _ram_bytes(self.ram)


@dataclass(kw_only=True)
class FitRequest(FitQuestion, OneServedModel):
    """The question, and how to reach the model if it is a server's."""

    export: Annotated[FileNames, EXPORT] = ()
