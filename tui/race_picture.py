"""Drawing a finished race with no terminal."""

from textual.pilot import Pilot

from gputop_llm.core.folds.race import RaceSnapshot
from gputop_llm.tui.app import GputopApp
from gputop_llm.tui.controller import view_only
from gputop_llm.tui.screens.race import RaceScreen
from gputop_llm.tui.svg import screen_svg

_SIZE = (140, 40)


def race_svg(race: RaceSnapshot) -> str:
    app, pictures = GputopApp(RaceScreen(view_only(lambda: race), replays=False)), []

    async def take(pilot: Pilot[object]) -> None:
        # A panel's height follows from its drawing, and its drawing from the layout.
        for _ in range(3):
            app.show_latest()
            await pilot.pause()
        pictures.append(screen_svg(app))
        app.exit()

    app.run(headless=True, size=_SIZE, auto_pilot=take)
    return pictures[0]
