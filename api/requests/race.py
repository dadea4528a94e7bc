"""What `race` takes, and the lanes that it stands for."""

import os
import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from importlib.resources import files
from itertools import product
from typing import Annotated, get_args

from msgspec.structs import replace

from gputop_llm.core.address import parse_address
from gputop_llm.core.commands import KvPrecision, Load, Settings
from gputop_llm.core.engines import engines_that_run
from gputop_llm.core.errors import BadInput
from gputop_llm.core.recommendation import SLIGHT_KL
from gputop_llm.models.spec import exl2_bits, names_a_server
from gputop_llm.requests import values
from gputop_llm.requests.base import Flag, Request
from gputop_llm.requests.common import (
    MODEL_HELP,
    PROMPT,
    FileName,
    FileNames,
    Generation,
    Loading,
    Prompting,
    Recorded,
    export_flag,
    name_list,
)
from gputop_llm.requests.draft_lanes import DRAFT_TOKENS, DRAFTS, draft_label, lane_drafts
from gputop_llm.runtime.race import RacePlan
from gputop_llm.store.text_files import read_text_file

FEWEST_LANES, MOST_LANES = 2, 6
DEFAULT_MAX_TOKENS = 128
DEFAULT_PROMPT = "Explain why the sky is blue, and why sunsets are red."
SUFFIXES = (".json", ".md", ".svg", ".html")


def _cache_names(value: object) -> list[str]:
    caches = [values.kv_name(name) for name in values.names(value)]
    if set(caches) - set(get_args(KvPrecision)):
        raise values.BadValue(f"'{','.join(values.names(value))}' is not a list of f16, q8 and q4")
    return caches


MAX_KL = Flag(
    values.within(float, 0, 100),
    "KL",
    f"recommend the fastest lane within this damage (default: {SLIGHT_KL}, which is slight)",
)


@dataclass
class Lanes(Request):
    """What tells a race's lanes apart, and how they are scored. The dashboard's dialog asks for these."""

    models: Annotated[
        FileNames,
        Flag(
            values.model_name,
            "MODEL",
            f"{MODEL_HELP}; the first is the reference",
            repeats="append",
            positional=True,
        ),
    ]
    _: KW_ONLY
    quants: Annotated[
        Sequence[str],
        Flag(values.names, "LIST", "a lane for each: F16,Q8_0,Q4_0, or on ExLlamaV2 F16,8.0bpw,4.0bpw"),
    ] = ()
    kv: Annotated[
        Sequence[KvPrecision],
        Flag(_cache_names, "LIST", "a lane for each KV-cache precision: f16,q8,q4", dest="caches"),
    ] = ()
    draft: Annotated[Sequence[str], DRAFTS] = ()
    draft_tokens: Annotated[int | None, DRAFT_TOKENS] = None
    served_model: Annotated[
        Sequence[str],
        Flag(
            values.names,
            "LIST",
            "a lane for each of a server's models",
            repeats="extend",
            spellings=("--model",),
            dest="served_models",
        ),
    ] = ()
    text: Annotated[
        FileName | None,
        Flag(values.file_name, "FILE", "score quality on this text (default: built-in passages)"),
    ] = None
    no_quality: Annotated[bool, Flag(values.switch, None, "measure speed and memory only")] = False
    max_kl: Annotated[float | None, MAX_KL] = None

    def scoring_text(self) -> str | None:
        if self.no_quality and self.max_kl is not None:
            raise BadInput("--no-quality is not allowed with --max-kl. Drop one.")
        if self.text is None:
            return None if self.no_quality else built_in_text()
        if self.no_quality:
            raise BadInput("--no-quality is not allowed with --text. Drop one.")
        return read_text_file(os.fspath(self.text), "--text")


@dataclass(kw_only=True)
class RaceRequest(Lanes, Prompting, Recorded, Loading, Generation):
    prompt: Annotated[str | None, PROMPT] = None
    export: Annotated[FileNames, export_flag(SUFFIXES)] = ()


def built_in_text() -> str:
    return files("gputop_llm.models").joinpath("scoring_text.txt").read_text(encoding="utf-8").rstrip()


def race_settings(asked: Generation) -> Settings:
    """Greedy unless asked otherwise, and then with one seed: chance must not tell the lanes apart."""
    settings = asked.settings()
    sampling = replace(settings.sampling, temperature=asked.temperature or 0.0, seed=asked.seed or 0)
    return replace(settings, max_tokens=asked.max_tokens or DEFAULT_MAX_TOKENS, sampling=sampling)


def _file_stem(model: str) -> str:
    return model.rstrip("/").rpartition("/")[2].removesuffix(".gguf") or model


def short_names(models: list[str]) -> list[str]:
    """Each model's name, less the words that all of them start with."""
    if any(map(names_a_server, models)):
        return [
            parse_address(model).title if names_a_server(model) else _file_stem(model) for model in models
        ]
    names = [_file_stem(model) for model in models]
    shared_words = re.match(r".*([-:@ ]|(?<!\d)\.)", os.path.commonprefix(names))  # noqa: RUF071
    if shared_words is None or len(set(names)) == 1:
        return names
    return [name[shared_words.end() :] or name for name in names]


def _local_lane(load: Load, quant: str | None, quants: Sequence[str]) -> Load:
    """Beside EXL2 lanes, F16 runs on their engine too, so that only the bits differ."""
    if quant is None:
        return load
    exl2_engines = [engine.name for engine in engines_that_run("EXL2") if load.engine in (None, engine.name)]
    if quant.upper() == "F16" and exl2_engines and any(map(exl2_bits, quants)):
        return replace(load, engine=exl2_engines[0])
    return replace(load, model=f"{load.model}:{quant}")


def _labelled_loads(lanes: Lanes, load: Load) -> list[tuple[str, Load]]:
    models, caches = name_list(lanes.models), lanes.kv or [load.kv]
    drafts = lane_drafts(lanes.draft, lanes.draft_tokens)
    loads = []
    for model, name in zip(models, short_names(models), strict=True):
        is_server = names_a_server(model)
        if is_server and (lanes.quants or lanes.kv):
            raise BadInput(
                "A server's quantization and cache cannot be chosen. Name its models with --model A,B."
            )
        if is_server and len(drafts) > 1:
            raise BadInput("A server speculates only if it was started to. Drop --draft.")
        variants: Sequence[str | None] = (lanes.served_model if is_server else lanes.quants) or [None]
        for variant, kv, draft in product(variants, caches, drafts):
            parts = (name if len(models) > 1 else None, variant, f"KV {kv}" if len(caches) > 1 else None)
            if is_server:
                lane = replace(load, model=model, server=replace(load.server, model=variant, watch=None))
            else:
                lane = _local_lane(replace(load, model=model, kv=kv), variant, lanes.quants)
            lane = replace(lane, draft=draft, draft_tokens=lanes.draft_tokens if draft else None)
            drafter = draft_label(draft) if len(drafts) > 1 else None
            loads.append((" ".join(filter(None, (*parts, drafter))), lane))
    return loads


def plan_race(lanes: Lanes, load: Load, settings: Settings) -> RacePlan:
    """`load` holds what every lane shares."""
    loads = _labelled_loads(lanes, load)
    if not FEWEST_LANES <= len(loads) <= MOST_LANES:
        raise BadInput(
            f"A race has {FEWEST_LANES} to {MOST_LANES} lanes, and these arguments make {len(loads)}. "
            "Name several models, or one with --quants F16,Q8_0,Q4_0, --kv f16,q8,q4, --draft ngram or a "
            "server's --model A,B."
        )
    labels: list[str] = []
    for position, (label, _) in enumerate(loads, 1):
        labels.append(f"{label} #{position}" if label in labels else label)
    return RacePlan(
        tuple(labels), tuple(lane for _, lane in loads), settings, lanes.scoring_text(), lanes.max_kl
    )
