"""The dashboard's session, which can also list models and hand the machine over to a race or a bench."""

import argparse
import shlex
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gputop_llm.cli import options
from gputop_llm.cli.export import save_here
from gputop_llm.cli.journal import Journal
from gputop_llm.cli.session import Session
from gputop_llm.core.errors import BadInput

if TYPE_CHECKING:
    from gputop_llm.cli.bench_session import BenchSession
    from gputop_llm.cli.job import Job
    from gputop_llm.cli.race_session import RaceSession


def _parse(command: str, add_options: Callable[[options.Parser], None], arguments: str) -> argparse.Namespace:
    parser = options.Parser(f"gputop-llm {command}", "", "", add_help=False)
    add_options(parser)
    try:
        words = shlex.split(arguments)
    except ValueError as error:
        raise BadInput(f"{error}. Close the quote, or remove it.") from error
    return parser.parse_intermixed_args(words)


class DashboardSession(Session):
    """A race or a bench unloads the model: it needs the memory, and nothing may compete with it."""

    def __init__(self, args: argparse.Namespace, journal: Journal) -> None:
        super().__init__(options.load_request(args), options.settings(args), args.interval, journal=journal)
        self._args = args
        self._job: Job[Any] | None = None

    def __exit__(self, *details: object) -> None:
        if self._job:
            self._job.close()
            self._job.wait()
        super().__exit__(*details)

    def cached_models(self) -> list[str]:
        from gputop_llm.models.hub import cached_models

        return cached_models()

    def save(self) -> str:
        return save_here("gputop", {}, self._journal)

    def open_race(self, arguments: str) -> "RaceSession":
        from gputop_llm.cli.race_plan import DEFAULT_PROMPT, add_lane_options, plan_race, race_settings
        from gputop_llm.cli.race_session import RaceSession

        plan = plan_race(_parse("race", add_lane_options, arguments), self._load, race_settings(self._args))
        self.unload()
        self._job = race = RaceSession(plan, self._worker, journal=self._journal)
        race.race(self._last_prompt or DEFAULT_PROMPT)
        return race

    def open_bench(self, arguments: str) -> "BenchSession":
        from gputop_llm.cli.bench_plan import add_sweep_options, plan_bench
        from gputop_llm.cli.bench_session import BenchSession

        args = _parse("bench", add_sweep_options, arguments)
        plan = plan_bench(args, replace(self._load, model=args.model))
        self.unload()
        self._job = bench = BenchSession(plan, self._worker, journal=self._journal)
        bench.start()
        return bench

    def load(self, model: str) -> None:
        if self._job:
            # The model must wait for the job's memory, as the job waited for its.
            self._worker, self._job = self._job.last_worker, None
        super().load(model)
