"""What `tune` takes, and the search that it stands for."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated, get_args

from msgspec.structs import replace

from gputop_llm.core.commands import DEFAULT_CONTEXT
from gputop_llm.core.errors import BadInput
from gputop_llm.core.tuning.goal import DEFAULT_BUDGET_S, THROUGHPUT_STREAMS, Aim, Goal
from gputop_llm.models.spec import names_a_server
from gputop_llm.reports.tune import SUFFIXES
from gputop_llm.requests import values
from gputop_llm.requests.base import Flag, Request
from gputop_llm.requests.common import (
    MODEL,
    FileName,
    FileNames,
    LoadingOneModel,
    Prompting,
    Recorded,
    export_flag,
)
from gputop_llm.runtime.tune import TunePlan

_JOB = "the job"
_USUAL_ROOM = 1024
_LEAST_PROMPT, _LEAST_ANSWER = 8, 8


def _budget(value: object) -> float:
    typed = str(value).strip().lower()
    for unit, seconds in (("min", 60), ("m", 60), ("h", 3600)):
        if typed.endswith(unit):
            return seconds * values.within(float, 0.01, 1440)(typed.removesuffix(unit))
    return values.within(float, 1, 86_400)(typed.removesuffix("s"))


@dataclass
class _Job(Request):
    model: Annotated[FileName, MODEL._replace(help="a folder, a .gguf file or a hub id")]
    _: KW_ONLY
    aim: Annotated[
        Aim,
        Flag(str, None, "the rate to raise (default: decode)", _JOB, get_args(Aim), spellings=("--for",)),
    ] = "decode"
    budget: Annotated[
        float | str, Flag(_budget, "TIME", "the longest search, such as 90s or 5m (default: 90s)", _JOB)
    ] = DEFAULT_BUDGET_S
    depth: Annotated[
        int, Flag(values.token_count(0, 2**22), "N", "tokens in the cache before the prompt", _JOB)
    ] = 0
    batch: Annotated[
        int | None, Flag(values.within(int, 2, 256), "N", "streams, for throughput (default: 4)", _JOB)
    ] = None
    prompt: Annotated[
        str | None,
        Flag(values.text, "TEXT", "a typical prompt (default: prose)", _JOB, spellings=("-p", "--prompt")),
    ] = None
    prompt_tokens: Annotated[
        int | None, Flag(values.token_count(2, 2**22), "N", "default: as many as the budget allows", _JOB)
    ] = None
    gen_tokens: Annotated[
        int | None,
        Flag(values.token_count(2, 2**22), "N", "default: as many as the budget allows", _JOB, short="-n"),
    ] = None
    max_kl: Annotated[
        float | None,
        Flag(
            values.within(float, 0, 100),
            "KL",
            "also try KV types and quantizations, within this mean KL",
            _JOB,
        ),
    ] = None


@dataclass(kw_only=True)
class TuneRequest(_Job, Prompting, Recorded, LoadingOneModel):
    export: Annotated[FileNames, export_flag((*SUFFIXES, ".html"))] = ()


def _goal(request: TuneRequest, own_prompt: bool) -> Goal:
    many = request.aim == "throughput"
    if request.batch and not many:
        raise BadInput("--batch names a job of several streams. Add --for throughput.")
    if own_prompt and many:
        raise BadInput(
            "Several streams are measured on random tokens. Drop the prompt; give --prompt-tokens."
        )
    if own_prompt and request.prompt_tokens:
        raise BadInput("A prompt has its own length. Drop it, or drop --prompt-tokens.")
    batch = (request.batch or THROUGHPUT_STREAMS) if many else 1
    lengths = request.prompt_tokens, request.gen_tokens
    return Goal(
        request.aim, float(request.budget), request.depth, batch, *lengths, request.max_kl, own_prompt
    )


def plan_tune(request: TuneRequest) -> TunePlan:
    load, prompt = request.load(request.model), request.read_prompt(request.prompt)
    if names_a_server(load.model):
        raise BadInput(
            "tune must load the model itself, and cannot restart a server. Give the model's file with "
            "--engine llama-server, or `bench` the address for advice on its flags."
        )
    goal = _goal(request, prompt is not None)
    needed = goal.depth + (goal.prompt_tokens or _LEAST_PROMPT) + (goal.gen_tokens or _LEAST_ANSWER)
    if load.context and needed > load.context:
        raise BadInput(
            f"The job takes {needed:,} tokens, over --context {load.context}. Raise that, or lower --depth."
        )
    if not load.context and needed + _USUAL_ROOM // 4 > DEFAULT_CONTEXT:
        load = replace(load, context=(needed // _USUAL_ROOM + 1) * _USUAL_ROOM)
    return TunePlan(load, goal, prompt)
