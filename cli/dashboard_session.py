"""The dashboard's session, which can also list models and hand the machine over to a race or a bench."""

import argparse
import shlex
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gputop_llm.cli import options
from gputop_llm.cli.journal import Journal
from gputop_llm.cli.server_options import fleet_sources
from gputop_llm.cli.session import Session
from gputop_llm.core.errors import BadInput
from gputop_llm.core.events import Notice
from gputop_llm.core.model import ENGINE_TITLES

if TYPE_CHECKING:
    from gputop_llm.cli.bench_session import BenchSession
    from gputop_llm.cli.job import Job
    from gputop_llm.cli.race_session import RaceSession
    from gputop_llm.core.commands import Load
    from gputop_llm.core.fit.cards import Card
    from gputop_llm.models.outline import Outline
    from gputop_llm.reports.words.fit import FitReport


def _parse(command: str, add_options: Callable[[options.Parser], None], arguments: str) -> argparse.Namespace:
    parser = options.Parser(f"gputop-llm {command}", "", "", add_help=False)
    add_options(parser)
    try:
        words = shlex.split(arguments)
    except ValueError as error:
        raise BadInput(f"{error}. Close the quote, or remove it.") from error
    return parser.parse_args(words) if "--" in words else parser.parse_intermixed_args(words)


class DashboardSession(Session):
    """A race or a bench unloads the model: it needs the memory, and nothing may compete with it."""

    def __init__(self, args: argparse.Namespace, journal: Journal) -> None:
        self._job_load = options.load_request(args)
        self._accepted: dict[str, Load] = {}
        self._outlines: dict[str, Outline] = {}
        self._own_cards: dict[str, Card] = {}
        super().__init__(
            self._job_load,
            options.settings(args),
            args.interval or (2 if args.low_bandwidth else 0.5),
            journal=journal,
        )
        self.has_fleet = False
        if sources := fleet_sources(args):
            from gputop_llm.sensors.fleets.polling import poll_fleet

            self.has_fleet = True
            threading.Thread(
                target=poll_fleet, args=[sources, self._publish, threading.Event()], name="fleet", daemon=True
            ).start()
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

    def local_servers(self) -> dict[str, str]:
        from gputop_llm.sensors.server_processes import find_servers

        return {
            server.address: f"{ENGINE_TITLES[server.kind]} of {server.user}, running"
            + ("" if server.port_seen else "; the port is a guess")
            for server in find_servers()
        }

    def save(self) -> str:
        from gputop_llm.cli.export import save_here

        return save_here("gputop", {}, self._journal)

    def open_race(self, arguments: str) -> "RaceSession":
        from gputop_llm.cli.race_plan import DEFAULT_PROMPT, add_lane_options, plan_race, race_settings
        from gputop_llm.cli.race_session import RaceSession

        plan = plan_race(
            _parse("race", add_lane_options, arguments), self._job_load, race_settings(self._args)
        )
        self.unload()
        self._job = race = RaceSession(plan, self._worker, journal=self._journal)
        race.race(self._last_prompt or DEFAULT_PROMPT)
        return race

    def open_bench(self, arguments: str) -> "BenchSession":
        from gputop_llm.cli.bench_plan import add_sweep_options, plan_bench
        from gputop_llm.cli.bench_session import BenchSession

        args = _parse("bench", add_sweep_options, arguments)
        plan = plan_bench(args, replace(self._job_load, model=args.model))
        self.unload()
        self._job = bench = BenchSession(plan, self._worker, journal=self._journal)
        bench.start()
        return bench

    def load(self, model: str) -> None:
        try:
            options.model_name(model)
        except (BadInput, argparse.ArgumentTypeError) as problem:
            self._publish(Notice(time.monotonic(), str(problem)))
            return
        if self._job:
            # The model must wait for the job's memory, as the job waited for its.
            self._worker, self._job = self._job.last_worker, None
        # These flags describe the server that was named with them, and would mislead about any other.
        named = self._job_load.server
        server = (
            named if self._args.model in (None, model) else replace(named, model=None, shape=None, pid=None)
        )
        load = replace(self._job_load, server=replace(server, watch="continuously"), check_room=True)
        if model == self._args.model:
            load = replace(load, fallback=getattr(self._args, "fallback", None))
        self._load = self._accepted.get(model, load)
        super().load(model)

    def load_unchecked(self, context: int | None) -> None:
        """The model that was just refused for its size, with the prompt that was waiting for it."""
        snapshot = self.snapshot()
        if snapshot.requested:
            self._accepted[snapshot.requested] = replace(
                self._load, context=context or self._load.context, check_room=False
            )
            self.load(snapshot.requested)
            if self._last_prompt and not snapshot.turns:
                self.ask(self._last_prompt)

    def predict(self, fields: dict[str, str]) -> "FitReport":
        """From the fit screen's form. It may wait for the hub."""
        from gputop_llm.cli.fit_plan import add_fit_options, predict
        from gputop_llm.sensors.own_devices import own_cards

        flags = [f"--{name}={text.strip(', ')}" for name, text in fields.items() if text and name != "model"]
        args = _parse("fit", add_fit_options, shlex.join([*flags, "--", fields["model"]]))
        self._own_cards = self._own_cards or own_cards()
        return predict(args, self._outline, self._own_cards)

    def _outline(self, name: str) -> "Outline":
        from gputop_llm.models.outline import Outline, read_outline

        snapshot = self.snapshot()
        model = snapshot.model
        if name == snapshot.requested and model and model.server and model.shape:
            return Outline(model.name, model.format, model.shape)
        if name not in self._outlines:
            self._outlines = dict(list(self._outlines.items())[-7:]) | {name: read_outline(name)}
        return self._outlines[name]
