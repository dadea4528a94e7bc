"""The dashboard's session, which can also list models and hand the machine over to a race."""

import argparse
import shlex

from gputop_llm.cli import options
from gputop_llm.cli.race_plan import DEFAULT_PROMPT, add_lane_options, plan_race, race_settings
from gputop_llm.cli.race_session import RaceSession
from gputop_llm.cli.session import Session
from gputop_llm.core.errors import BadInput


class DashboardSession(Session):
    def __init__(self, args: argparse.Namespace) -> None:
        super().__init__(options.load_request(args), options.settings(args), args.interval)
        self._race_settings = race_settings(args)
        self._race: RaceSession | None = None

    def __exit__(self, *details: object) -> None:
        if self._race:
            self._race.close()
            self._race.wait()
        super().__exit__(*details)

    def cached_models(self) -> list[str]:
        from gputop_llm.models.hub import cached_models

        return cached_models()

    def open_race(self, arguments: str) -> RaceSession:
        """Unloads the model: the lanes need the memory, and nothing may compete with them."""
        parser = options.Parser("gputop-llm race", "", "", add_help=False)
        add_lane_options(parser)
        try:
            words = shlex.split(arguments)
        except ValueError as error:
            raise BadInput(f"{error}. Close the quote, or remove it.") from error
        plan = plan_race(parser.parse_intermixed_args(words), self._load, self._race_settings)
        self.unload()
        self._race = RaceSession(plan, after=self._worker)
        self._race.race(self._last_prompt or DEFAULT_PROMPT)
        return self._race

    def load(self, model: str) -> None:
        if self._race:
            # The model must wait for the last lane's memory, as that lane waited for its.
            self._worker, self._race = self._race.last_worker, None
        super().load(model)
