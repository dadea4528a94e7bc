"""Running the app on a real terminal, which can send stray bytes, stall, or go away."""

import asyncio
import codecs
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Literal

from textual.drivers import linux_driver

from gputop_llm.tui.app import GputopApp
from gputop_llm.tui.bench_screen import BenchScreen
from gputop_llm.tui.controller import BenchController, Controller, Player, RaceController
from gputop_llm.tui.dashboard import Dashboard
from gputop_llm.tui.race_screen import RaceScreen
from gputop_llm.tui.replay import ReplayApp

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


def show_dashboard(controller: Controller, first_prompt: str | None, on_fleet: bool) -> Ending:
    return _show(lambda: GputopApp(Dashboard(controller, first_prompt, on_fleet)))


def show_race(controller: RaceController, first_prompt: str) -> Ending:
    return _show(lambda: GputopApp(RaceScreen(controller, first_prompt)))


def show_bench(controller: BenchController) -> Ending:
    return _show(lambda: GputopApp(BenchScreen(controller)))


def show_replay(player: Player) -> Ending:
    return _show(lambda: ReplayApp(player))


def _show(make_app: Callable[[], GputopApp]) -> Ending:
    # Exported sizes would override the real one.
    for name in ("COLUMNS", "LINES"):
        os.environ.pop(name, None)
    if not os.environ.get("NO_COLOR"):
        os.environ.pop("NO_COLOR", None)  # Textual counts an empty one as set.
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

    asyncio.run(run())
    return "signal" if signalled.is_set() else "crash" if app.return_code else "quit"
