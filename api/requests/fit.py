"""What `fit` takes."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Literal, get_args

from gputop_llm.core.commands import KvPrecision
from gputop_llm.core.fit.footprint import MOST_CARDS, FitEngine
from gputop_llm.core.fit.prediction import RunningCosts
from gputop_llm.core.sweep import MOST_STREAMS
from gputop_llm.requests.base import Flag, Request
from gputop_llm.requests.common import MODEL, MODEL_HELP, FileName, FileNames, OneServedModel
from gputop_llm.requests.values import (
    file_name,
    kv_name,
    names,
    purchase_price,
    read_price,
    switch,
    tokens,
    within,
)

Prices = float | Mapping[str, float] | Sequence[tuple[str, float]]
"""One figure for every card, or a figure by card."""
Split = Literal["layer", "tensor"]

_JOB, _CARDS, _COSTS = "the job", "the cards", "costs, in dollars"
_USUAL_COSTS = RunningCosts()


@dataclass
class FitQuestion(Request):
    model: Annotated[FileName, MODEL._replace(help=f"{MODEL_HELP}, or a built-in shape")]
    _: KW_ONLY
    quant: Annotated[
        Sequence[str],
        Flag(
            names,
            "NAME",
            "Q4_K_M, F16, 4.0bpw ...; repeatable (default: the model's own)",
            _JOB,
            repeats="extend",
        ),
    ] = ()
    context: Annotated[
        int | None,
        Flag(tokens, "N", "tokens per stream, such as 8192 or 32k (default: 4096)", _JOB, short="-c"),
    ] = None
    batch: Annotated[int, Flag(within(int, 1, MOST_STREAMS), "N", "streams at once", _JOB)] = 1
    kv: Annotated[
        KvPrecision, Flag(kv_name, None, "precision of the KV cache", _JOB, get_args(KvPrecision))
    ] = "f16"
    engine: Annotated[
        FitEngine | None,
        Flag(
            str, None, "default: current llama.cpp, or ExLlamaV2 for its formats", _JOB, get_args(FitEngine)
        ),
    ] = None
    gpu: Annotated[
        Sequence[str],
        Flag(
            names,
            "NAME",
            '"RTX 4090" or "4x 3090"; repeatable, and two are compared (default: all)',
            _CARDS,
            repeats="extend",
        ),
    ] = ()
    count: Annotated[int, Flag(within(int, 1, MOST_CARDS), "N", "cards of each kind", _CARDS)] = 1
    split: Annotated[Split, Flag(str, None, "how several cards share the model", _CARDS, get_args(Split))] = (
        "layer"
    )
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


@dataclass(kw_only=True)
class FitRequest(FitQuestion, OneServedModel):
    """The question, and how to reach the model if it is a server's."""
