"""Running the app on a real terminal, which can send stray bytes, stall, or go away."""

import asyncio
import codecs
import gc
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Literal

from textual.drivers import linux_driver

from gputop_llm.core.display import Display
from gputop_llm.tui.app import GputopApp
from gputop_llm.tui.controller import BenchController, Controller, Player, RaceController

_HANG_UP_GRACE_S = 1.5
_EXIT_HUNG_UP = 130
Ending = Literal["quit", "signal", "crash"]


def _leave_when_hung_up() -> None:
    """With its terminal gone, the event loop can block for ever on a write. The worker ends with us."""
    poller = select.poll()
    poller.register(2, 0)  # Hang-ups and errors are always reported.
    poller.poll()
    time.sleep(_HANG_UP_GRACE_S)
    os._exit(_EXIT_HUNG_UP)


def show_dashboard(
    controller: Controller, first_prompt: str | None, on_fleet: bool, display: Display
) -> Ending:
    from gputop_llm.tui.screens.dashboard import Dashboard

    return _show(
        lambda: GputopApp(Dashboard(controller, first_prompt, on_fleet), display, controller.on_next_change)
    )


def show_race(controller: RaceController, first_prompt: str, display: Display) -> Ending:
    from gputop_llm.tui.screens.race import RaceScreen

    return _show(lambda: GputopApp(RaceScreen(controller, first_prompt), display))


def show_bench(controller: BenchController, display: Display) -> Ending:
    from gputop_llm.tui.screens.bench import BenchScreen

    return _show(lambda: GputopApp(BenchScreen(controller), display))


def show_replay(player: Player, display: Display) -> Ending:
    from gputop_llm.tui.replay import ReplayApp

    return _show(lambda: ReplayApp(player, display))


def _show(make_app: Callable[[], GputopApp]) -> Ending:
    # One byte that is not UTF-8 would crash Textual's input thread, and it has no option for this.
    vars(linux_driver)["getincrementaldecoder"] = lambda name: partial(
        codecs.getincrementaldecoder(name), "replace"
    )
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
    return "signal" if signalled.is_set() else "crash" if app.return_code else "quit"
