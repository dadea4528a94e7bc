"""Running the app on a real terminal, which can send stray bytes, stall, or go away."""

import asyncio
import gc
import os
import select
import signal
import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from gputop_llm.core.display import Display
from gputop_llm.tui.app import GputopApp
from gputop_llm.tui.controller import BenchController, Controller, Player, RaceController
from gputop_llm.tui.internals.app_base import tolerate_invalid_input
from gputop_llm.tui.screens.live import LiveScreen

if TYPE_CHECKING:
    from gputop_llm.tui.screens.tune import TuneController

_HANG_UP_GRACE_S = 1.5
_EXIT_HUNG_UP = 130
Ending = Literal["quit", "signal", "crash"]


def _leave_when_hung_up() -> None:
    """End the process once its terminal is gone, since the event loop may then block for ever on a write."""
    poller = select.poll()
    poller.register(2, 0)  # Hang-ups and errors are always reported.
    poller.poll()
    time.sleep(_HANG_UP_GRACE_S)
    os._exit(_EXIT_HUNG_UP)


def show_dashboard(
    controller: Controller,
    first_prompt: str | None,
    on_fleet: bool,
    display: Display,
    only: Sequence[int] = (),
    read_only: bool = False,
    usual_modes: list[Any] | None = None,
) -> Ending:
    """With `usual_modes`, from `first_frame`, the app takes over a screen that is open already."""
    from gputop_llm.tui.monitor.view import View
    from gputop_llm.tui.screens.dashboard import Dashboard

    def make_app() -> GputopApp:
        home = Dashboard(controller, first_prompt, on_fleet, View(tuple(only), display.blocks, read_only))
        app = GputopApp(home, display, controller.on_next_change)
        if usual_modes:
            from gputop_llm.tui.internals.open_screen import open_screen_driver

            app.driver_class = open_screen_driver(usual_modes)
        return app

    return _show(make_app)


def show_race(controller: RaceController, first_prompt: str, display: Display) -> Ending:
    from gputop_llm.tui.screens.race import RaceScreen

    return _show(lambda: GputopApp(RaceScreen(controller, first_prompt), display))


def show_screen(make_screen: Callable[[], LiveScreen], display: Display) -> Ending:
    return _show(lambda: GputopApp(make_screen(), display))


def show_bench(controller: BenchController, display: Display) -> Ending:
    from gputop_llm.tui.screens.bench import BenchScreen

    return _show(lambda: GputopApp(BenchScreen(controller), display))


def show_tune(controller: "TuneController", display: Display) -> Ending:
    from gputop_llm.tui.screens.tune import TuneScreen

    return _show(lambda: GputopApp(TuneScreen(controller), display))


def show_replay(player: Player, display: Display) -> Ending:
    from gputop_llm.tui.replay import ReplayApp

    return _show(lambda: ReplayApp(player, display))


def _show(make_app: Callable[[], GputopApp]) -> Ending:
    tolerate_invalid_input()
    threading.Thread(target=_leave_when_hung_up, name="hang-up watch", daemon=True).start()

    app, signalled = make_app(), threading.Event()

    def leave() -> None:
        signalled.set()
        app.exit()

    async def run() -> None:
        # By default these would leave the terminal in the alternate screen.
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, leave)
        await app.run_async(mouse=False)

    gc.freeze()  # The imports never die, and need not be searched for cycles for a month.
    gc.enable()
    asyncio.run(run())
    if signalled.is_set():
        return "signal"
    return "crash" if app.return_code else "quit"
