"""Old functions that took or filled an argparse parser or its Namespace, over today's requests."""

import argparse
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from gputop_llm.cli.flags import add_flags, keywords
from gputop_llm.cli.parser import Parser, add_plain, argument_type
from gputop_llm.core.commands import KEY_VARIABLE, Load, ServerOptions, Settings
from gputop_llm.core.fit.cards import Card
from gputop_llm.models.outline import Outline
from gputop_llm.reports.words.fit import FitReport
from gputop_llm.requests import access, bench, common, race, values
from gputop_llm.requests.base import Request, flags_of
from gputop_llm.requests.fit import FitQuestion
from gputop_llm.requests.run import RunRequest
from gputop_llm.requests.values import Number
from gputop_llm.runtime.bench import BenchPlan
from gputop_llm.runtime.race import RacePlan

if TYPE_CHECKING:
    from gputop_llm.sensors.fleets.polling import Sources

Asked = TypeVar("Asked", bound=Request)


def _request(request_type: type[Asked], args: argparse.Namespace) -> Asked:
    return request_type(**keywords(args, request_type))


def within(kind: Callable[[str], Number], low: float, high: float) -> Callable[[str], Number]:
    return argument_type(values.within(kind, low, high))


def listed(parse: Callable[[str], Number]) -> Callable[[str], list[Number]]:
    return argument_type(values.listed(parse))


names = argument_type(values.names)
kv_name = argument_type(values.kv_name)
seconds = argument_type(values.seconds)
utf8 = argument_type(values.text)
model_name = argument_type(values.model_name)


def add_results(parser: Parser, exports: tuple[str, ...] = ()) -> None:
    add_plain(parser)
    if exports:
        parser.add_argument(
            "--export", action="append", default=[], metavar="FILE", help=common.export_flag(exports).help
        )


def add_recording(parser: Parser) -> None:
    add_flags(parser, common.Recorded)


def add_prompt(parser: Parser) -> None:
    add_flags(parser, RunRequest, only=("prompt", "prompt_file"))


def add_loading(parser: Parser, kv: bool = True) -> None:
    loading = common.LoadingOneModel if kv else common.Loading
    add_flags(parser, loading, only=flags_of(loading).keys() - flags_of(common.OneServedModel).keys())


def add_generation(parser: Parser) -> None:
    add_flags(parser, common.Generation)


def add_server(parser: Parser, one_model: bool = True) -> None:
    add_flags(parser, common.OneServedModel if one_model else common.ServerAccess)


def add_sweep_options(parser: Parser) -> None:
    add_flags(parser, bench.Sweep)


def add_lane_options(parser: Parser) -> None:
    add_flags(parser, race.Lanes)


def add_fit_options(parser: Parser) -> None:
    add_flags(parser, FitQuestion)


def server_options(args: argparse.Namespace) -> ServerOptions:
    """Also leaves the key in the environment, where a worker that is given none finds it."""
    asked = _request(common.OneServedModel, args)
    key = asked.api_key()
    if key:
        os.environ[KEY_VARIABLE] = key
    return asked.server_options()


def load_request(args: argparse.Namespace) -> Load:
    server_options(args)
    return _request(common.LoadingOneModel, args).load(getattr(args, "model", None) or "")


def settings(args: argparse.Namespace) -> Settings:
    return _request(common.Generation, args).settings()


def fleet_sources(args: argparse.Namespace) -> "Sources | None":
    return access.fleet_sources(args.dcgm, args.prometheus, args.ca_file)


def read_prompt(args: argparse.Namespace) -> str | None:
    given = keywords(argparse.Namespace(prompt=args.prompt, prompt_file=args.prompt_file), RunRequest)
    return common.Prompting(prompt_file=given["prompt_file"]).read_prompt(given["prompt"])


def plan_bench(args: argparse.Namespace, load: Load) -> BenchPlan:
    given = keywords(args, bench.Sweep)
    given["model"] = load.model
    return bench.plan_bench(bench.Sweep(**given), load)


def plan_race(args: argparse.Namespace, load: Load, settings: Settings) -> RacePlan:
    return race.plan_race(_request(race.Lanes, args), load, settings)


def race_settings(args: argparse.Namespace) -> Settings:
    return race.race_settings(_request(common.Generation, args))


def predict(
    args: argparse.Namespace, read: Callable[[str], Outline], own: dict[str, Card] | None = None
) -> FitReport:
    from gputop_llm.calls import fit

    return fit.predict(_request(FitQuestion, args), read, own)
