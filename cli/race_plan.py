"""From a race's arguments to its lanes."""

import argparse
import os
import re
from importlib.resources import files
from itertools import product
from typing import NamedTuple, get_args

from msgspec.structs import replace

from gputop_llm.cli import options
from gputop_llm.cli.text_files import read_text_file
from gputop_llm.core.address import parse_address
from gputop_llm.core.commands import KvPrecision, Load, Settings
from gputop_llm.core.errors import BadInput
from gputop_llm.models.spec import exl2_bits, names_a_server

FEWEST_LANES, MOST_LANES = 2, 6
DEFAULT_MAX_TOKENS = 128
DEFAULT_PROMPT = "Explain why the sky is blue, and why sunsets are red."


class RacePlan(NamedTuple):
    labels: tuple[str, ...]
    loads: tuple[Load, ...]
    settings: Settings
    text: str | None
    """What quality is scored on; None for speed alone."""


def built_in_text() -> str:
    return files("gputop_llm.models").joinpath("scoring_text.txt").read_text(encoding="utf-8").rstrip()


def _kv_list(text: str) -> list[str]:
    items = list(map(options.kv_name, options.names(text)))
    if set(items) - set(get_args(KvPrecision)):
        raise argparse.ArgumentTypeError(f"'{text}' is not a list of f16, q8 and q4")
    return items


def add_lane_options(parser: options.Parser) -> None:
    add = parser.add_argument
    add(
        "models",
        nargs="+",
        type=options.model_name,
        metavar="MODEL",
        help=f"{options.MODEL_HELP}; the first is the reference",
    )
    add(
        "--quants",
        type=options.names,
        metavar="LIST",
        help="a lane for each: F16,Q8_0,Q4_0, or on ExLlamaV2 F16,8.0bpw,4.0bpw",
    )
    add(
        "--kv",
        type=_kv_list,
        dest="caches",
        metavar="LIST",
        help="a lane for each KV-cache precision: f16,q8,q4",
    )
    add(
        "--model",
        type=options.names,
        action="extend",
        dest="served_models",
        metavar="LIST",
        help="a lane for each of a server's models",
    )
    quality = parser.add_mutually_exclusive_group()
    quality.add_argument(
        "--text", metavar="FILE", help="score quality on this text (default: built-in passages)"
    )
    quality.add_argument("--no-quality", action="store_true", help="measure speed and memory only")


def _short_names(models: list[str]) -> list[str]:
    """Each model's name, less the words that all of them start with."""
    if any(map(names_a_server, models)):
        return [
            parse_address(model).title if names_a_server(model) else _short_names([model])[0]
            for model in models
        ]
    names = [model.rstrip("/").rpartition("/")[2].removesuffix(".gguf") or model for model in models]
    shared = re.match(r".*([-:@ ]|(?<!\d)\.)", os.path.commonprefix(names)) if len(set(names)) > 1 else None  # noqa: RUF071
    return [name[shared.end() :] or name for name in names] if shared else names


def _local_lane(load: Load, quant: str | None, quants: list[str]) -> Load:
    """Beside EXL2 lanes, F16 runs on ExLlamaV2 too, so that only the bits differ."""
    if quant is None:
        return load
    if quant.upper() == "F16" and load.engine != "llamacpp" and any(map(exl2_bits, quants)):
        return replace(load, engine="exllamav2")
    return replace(load, model=f"{load.model}:{quant}")


def plan_race(args: argparse.Namespace, load: Load, settings: Settings) -> RacePlan:
    """`load` holds what every lane shares."""
    caches = args.caches or [load.kv]
    lanes: list[tuple[str, Load]] = []
    for model, name in zip(args.models, _short_names(args.models), strict=True):
        is_server = names_a_server(model)
        if is_server and (args.quants or args.caches):
            raise BadInput(
                "A server's quantization and cache cannot be chosen. Name its models with --model A,B."
            )
        for variant, kv in product((args.served_models if is_server else args.quants) or [None], caches):
            parts = (name if len(args.models) > 1 else None, variant, f"KV {kv}" if len(caches) > 1 else None)
            if is_server:
                lane = replace(load, model=model, server=replace(load.server, model=variant, watch=None))
            else:
                lane = _local_lane(replace(load, model=model, kv=kv), variant, args.quants or [])
            lanes.append((" ".join(filter(None, parts)), lane))
    if not FEWEST_LANES <= len(lanes) <= MOST_LANES:
        raise BadInput(
            f"A race has {FEWEST_LANES} to {MOST_LANES} lanes, and these arguments make {len(lanes)}. "
            "Name several models, or one with --quants F16,Q8_0,Q4_0, --kv f16,q8,q4 or a server's "
            "--model A,B."
        )
    labels: list[str] = []
    for position, (label, _) in enumerate(lanes, 1):
        labels.append(f"{label} #{position}" if label in labels else label)
    text = None
    if args.text is not None:
        text = read_text_file(args.text, "--text")
    elif not args.no_quality:
        text = built_in_text()
    return RacePlan(tuple(labels), tuple(lane for _, lane in lanes), settings, text)


def race_settings(args: argparse.Namespace) -> Settings:
    """Greedy unless asked otherwise, and then with one seed: chance must not tell the lanes apart."""
    settings = options.settings(args)
    sampling = replace(settings.sampling, temperature=args.temperature or 0.0, seed=args.seed or 0)
    return replace(settings, max_tokens=args.max_tokens or DEFAULT_MAX_TOKENS, sampling=sampling)
