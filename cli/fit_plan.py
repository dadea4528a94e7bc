"""From the arguments of `fit` to its predictions."""

import argparse
import re
from collections.abc import Callable
from typing import get_args

from msgspec.structs import replace

from gputop_llm.cli import options
from gputop_llm.cli.measurements import measurements_in, stored_measurements
from gputop_llm.cli.settings import config_dir
from gputop_llm.core.commands import DEFAULT_CONTEXT
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.fit.calibration import Measurement
from gputop_llm.core.fit.cards import Card, find_by_name
from gputop_llm.core.fit.footprint import MOST_CARDS, FitEngine, Job
from gputop_llm.core.fit.prediction import Predictor, RunningCosts
from gputop_llm.core.sweep import MOST_STREAMS
from gputop_llm.models.built_in import DESIGNS, built_in_name
from gputop_llm.models.outline import Outline
from gputop_llm.reports.words.fit import FitReport
from gputop_llm.sensors.catalogue import cards
from gputop_llm.sensors.own_devices import own_cards

_COUNTED = re.compile(r"\s*(\d{1,2})\s*[x\u00d7*]\s*(.+)", re.IGNORECASE)
_PACKED = re.compile(r"EXL2|GPTQ|.*bpw")


def _tokens(text: str) -> int:
    thousands = text.lower().endswith("k")
    return options.within(int, 1, 2**14 if thousands else 2**24)(text[: -1 if thousands else None]) * (
        1024 if thousands else 1
    )


def _priced(text: str) -> tuple[str, float]:
    name, _, figure = text.rpartition("=")
    return name, options.within(float, 0, 10**7)(figure.strip().removeprefix("$"))


def add_fit_options(parser: options.Parser) -> None:
    parser.add_argument(
        "model", type=options.model_name, metavar="MODEL", help=f"{options.MODEL_HELP}, or a built-in shape"
    )
    add = parser.add_argument_group("the job").add_argument
    add(
        "--quant",
        type=options.names,
        action="extend",
        metavar="NAME",
        help="Q4_K_M, F16, 4.0bpw ...; repeatable (default: the model's own)",
    )
    add("--context", type=_tokens, metavar="N", help="tokens per stream, such as 8192 or 32k (default: 4096)")
    add("--batch", type=options.within(int, 1, MOST_STREAMS), default=1, metavar="N", help="streams at once")
    add(
        "--kv",
        choices=["f16", "q8", "q4"],
        type=options.kv_name,
        default="f16",
        help="precision of the KV cache",
    )
    add(
        "--engine",
        choices=get_args(FitEngine),
        help="default: current llama.cpp, or ExLlamaV2 for its formats",
    )
    add = parser.add_argument_group("the cards").add_argument
    add(
        "--gpu",
        type=options.names,
        action="extend",
        metavar="NAME",
        help='"RTX 4090" or "4x 3090"; repeatable, and two are compared (default: all)',
    )
    add("--count", type=options.within(int, 1, MOST_CARDS), default=1, metavar="N", help="cards of each kind")
    add("--split", choices=["layer", "tensor"], default="layer", help="how several cards share the model")
    add("--devices", action="append", default=[], metavar="CSV", help="your own devices and prices")
    add(
        "--calibrate",
        action="append",
        default=[],
        metavar="FILE",
        help="a bench's JSON, instead of the benches remembered here",
    )
    add("--no-calibration", action="store_true", help="ignore this machine's measurements")
    add = parser.add_argument_group("costs, in dollars").add_argument
    add(
        "--price",
        type=_priced,
        action="append",
        default=[],
        metavar="[GPU=]N",
        help="to buy one card; repeatable",
    )
    add(
        "--hourly",
        type=_priced,
        action="append",
        default=[],
        metavar="[GPU=]N",
        help="to rent one for an hour; repeatable",
    )
    add(
        "--electricity",
        type=options.within(float, 0, 100),
        default=RunningCosts().usd_per_kwh,
        metavar="N",
        help="per kWh (default: 0.15)",
    )
    add(
        "--years",
        type=options.within(float, 0.01, 100),
        default=RunningCosts().years,
        metavar="N",
        help="that a card serves (default: 3)",
    )


def _catalogue(args: argparse.Namespace, own: dict[str, Card]) -> list[Card]:
    known = list(
        ({card.name: card for card in cards()} | {card.name: card for card in own.values()}).values()
    )
    usual = config_dir() / "devices.csv"
    for name in [*[str(usual)] * usual.is_file(), *args.devices]:
        from gputop_llm.cli.device_files import with_devices

        known = with_devices(known, name)
    for field, prices in (("price_usd", args.price), ("hourly_usd", args.hourly)):
        # A price for one card beats a price for all, whichever comes first.
        for name, dollars in sorted(prices, key=lambda price: bool(price[0])):
            named = find_by_name(name, known) if name else None
            change = {"hourly_usd": None, "price_year": None} if field == "price_usd" else {}
            known = [
                replace(card, **change | {field: dollars}) if named in (None, card) else card
                for card in known
            ]
    return known


def _chosen(args: argparse.Namespace, known: list[Card]) -> list[tuple[Card, int]]:
    if not args.gpu:
        return [(card, args.count) for card in known if args.count == 1 or not card.shares_ram]
    chosen = []
    for typed in args.gpu:
        match = _COUNTED.fullmatch(typed)
        name, count = (match[2], int(match[1])) if match else (typed, args.count)
        if not 1 <= count <= MOST_CARDS:
            raise BadInput(f"'{typed}' asks for {count} cards. Give from 1 to {MOST_CARDS}.")
        local = [card for card in known if card.is_local] if name.lower() == "local" else None
        chosen += [(card, count) for card in local or [find_by_name(name, known)]]
    return list(dict.fromkeys(chosen))


def _outlines(args: argparse.Namespace, read: Callable[[str], Outline]) -> list[Outline]:
    if not args.quant:
        outline, name = read(args.model), built_in_name(args.model)
        return [outline.quantized(DESIGNS[name].usual_quant) if name == outline.name else outline]
    try:
        outline = read(args.model)
    except BadInput as error:
        # A repository of several GGUF files or EXL2 branches has the real sizes of each.
        try:
            return [read(f"{args.model}:{quant}") for quant in args.quant]
        except Problem:
            raise error from None
    return list({each.format: each for each in map(outline.quantized, args.quant)}.values())


def _engine(asked: FitEngine | None, quant: str) -> FitEngine:
    packed = bool(_PACKED.fullmatch(quant))
    if asked and packed != (asked == "exllamav2") and quant not in ("F16", "BF16"):
        other = "Q4_K_M" if packed else "4.0bpw"
        raise BadInput(f"{asked} does not run {quant}. Drop --engine, or give --quant {other}.")
    return asked or ("exllamav2" if packed else "llamacpp")


def _measured(args: argparse.Namespace, notes: list[str]) -> list[Measurement]:
    if args.calibrate:
        from gputop_llm.cli.saved_results import load_result

        return [run for name in args.calibrate for run in measurements_in(load_result(name), name)]
    try:
        return [] if args.no_calibration else stored_measurements()
    except BadInput as problem:
        notes.append(str(problem))
        return []


def predict(
    args: argparse.Namespace, read: Callable[[str], Outline], own: dict[str, Card] | None = None
) -> FitReport:
    own, notes = own or own_cards(), list[str]()
    chosen, measured = _chosen(args, _catalogue(args, own)), _measured(args, notes)
    if args.engine == "exllamav2" and not args.quant and built_in_name(args.model):
        args.quant = ["4.0bpw"]
    outlines = _outlines(args, read)
    shape = outlines[0].shape
    context = args.context or min(DEFAULT_CONTEXT, shape.trained_context or DEFAULT_CONTEXT)
    if context > (shape.trained_context or context):
        notes.append(f"The model was trained for {shape.trained_context:,} tokens, fewer than this context.")
    if strangers := {run.device for run in measured if args.calibrate} - set(own):
        notes.append(
            f"Measurements on {', '.join(sorted(strangers))} are not used: this machine has no such device."
        )
    job = Job(context, args.batch, args.kv, tensor_parallel=args.split == "tensor")
    jobs = [replace(job, engine=_engine(args.engine, outline.format)) for outline in outlines]
    predictors = [
        Predictor(outline.shape, outline.format, each) for outline, each in zip(outlines, jobs, strict=True)
    ]

    def runs_on(card: Card, engine: str) -> list[Measurement]:
        runs = [
            run
            for run in measured
            if run.engine == engine and run.device in own and own[run.device].name == card.name
        ]
        return [run for run in runs if card.memory != "RAM" or run.threads == runs[-1].threads]

    rows = tuple(
        predictor.predict(card, count, runs_on(card, each.engine))
        for card, count in chosen
        for predictor, each in zip(predictors, jobs, strict=True)
    )
    return FitReport(
        outlines[0].name,
        shape.parameters,
        job,
        RunningCosts(args.electricity, args.years),
        rows,
        tuple(notes),
    )
