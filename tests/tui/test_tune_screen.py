"""The tune screen."""

import pytest

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load
from gputop_llm.core.folds.tune import TuneState
from gputop_llm.core.sweep import Cell
from gputop_llm.core.trial import Stream
from gputop_llm.core.tuning.goal import Goal
from gputop_llm.tui.app import GputopApp
from gputop_llm.tui.screens.tune import TuneScreen
from tests.scenes import PID, Scene, model
from tests.tui.test_dashboard import HOSTILE, screen_text

NAME = "my model.gguf"


def take_turns(scene, rates, purpose="search"):
    for turn in range(3):
        for index, tok_s in rates.items():
            scene.emit(ev.TurnStarted, index, purpose)
            arrivals = tuple(scene.t + 0.1 + (1 + turn / 100) * n / tok_s for n in range(9))
            scene.emit(ev.Measured, (Stream(scene.t, 256, 0, 9, arrivals),))
            scene.t += 2


def midway():
    scene = Scene()
    scene.state = TuneState()
    scene.emit(ev.TuneStarted, Load(NAME, flash_attn="off"), Goal(), "0.1.0", "2026-01-01T00:00:00Z")
    scene.emit(ev.Entered, Load(NAME, flash_attn="off"))
    scene.emit(ev.TurnStarted, 0, "pilot")
    scene.emit(ev.Loaded, model(file=NAME), PID)
    scene.emit(ev.JobSized, Cell(256, 9))
    scene.emit(ev.Entered, Load(NAME, flash_attn="off", gpu_split=(5, 0)), "split", "decode", 0)
    scene.emit(ev.Judged, 1, "failed", error=f"Out of GPU memory. {HOSTILE}")
    scene.emit(ev.Skipped, "threads", "all_on_gpu")
    scene.emit(ev.Entered, Load(NAME, flash_attn="on"), "flash_attn", "decode", 0)
    take_turns(scene, {0: 100, 2: 120})
    scene.emit(ev.Judged, 2, "won", 1.2)
    scene.emit(ev.Entered, Load(NAME, flash_attn="on", draft="ngram"), "draft", "decode", 2)
    take_turns(scene, {2: 120, 3: 108})
    return scene


def finished():
    scene = midway()
    scene.emit(ev.Judged, 3, "slower", 0.9)
    take_turns(scene, {2: 118, 0: 100}, "proof")
    scene.emit(ev.TuneEnded, False)
    return scene


@pytest.mark.parametrize(
    ("scene", "size"), [(midway, (80, 24)), (finished, (160, 50))], ids=["midway", "finished"]
)
def test_looks(snap_compare, scene, size):
    assert snap_compare(GputopApp(TuneScreen(scene())), terminal_size=size, run_before=screen_text)


async def test_every_view_survives_any_size():
    async with GputopApp(TuneScreen(finished())).run_test() as pilot:
        for key, words in (("f5", "1.18x as fast"), ("f1", "keeping the best")):
            await pilot.press(key)
            assert words in await screen_text(pilot)
            for size in ((9, 4), (80, 24)):
                await pilot.resize_terminal(*size)
                await screen_text(pilot)
            await pilot.press("escape")
