"""The bench and replay screens."""

import pytest

from benchmarks.terminal import Terminal
from gputop_llm.core import events as ev
from gputop_llm.core.sweep import Cell, Limits
from gputop_llm.tui.app import GputopApp
from gputop_llm.tui.screens.bench import BenchScreen
from tests.scenes import BenchScene, Scene, model
from tests.store.test_recording import V1
from tests.support import PROGRAM, cli_json
from tests.tui.test_dashboard import HOSTILE, dashboard, screen_text

CELLS = [*(Cell(128, 21, batch=n) for n in (1, 8, 32, 256)), *(Cell(128, 21, n) for n in (2048, 8192))]


def midway():
    scene = BenchScene(CELLS).cell().cell()
    scene.begin_cell()
    scene.emit(ev.Failed, f"Out of GPU memory. {HOSTILE}")
    return scene.cell().cell((1,))


@pytest.mark.parametrize(
    ("scene", "size"),
    [(midway, (80, 24)), (lambda: BenchScene(CELLS, Limits(0.5)).finish(), (160, 50))],
    ids=["midway", "finished"],
)
def test_looks(snap_compare, scene, size):
    assert snap_compare(GputopApp(BenchScreen(scene())), terminal_size=size, run_before=screen_text)


@pytest.mark.slow
async def test_every_view_survives_any_size():
    scene = midway()
    async with GputopApp(BenchScreen(scene)).run_test() as pilot:
        for key, words in (("f5", "pp/stream"), ("f9", "by time per token"), ("f1", "keeping the finished")):
            await pilot.press(key)
            assert words in await screen_text(pilot)
            for size in ((9, 4), (300, 80), (80, 24)):
                await pilot.resize_terminal(*size)
                await screen_text(pilot)
            await pilot.press("escape")
        await pilot.press("escape")
    assert scene.calls == [("stop",)]


async def test_the_dashboard_benches_its_model_and_loads_it_again():
    scene = Scene(model())
    async with dashboard(scene).run_test() as pilot:
        await pilot.press("f3", *"--batch 2", "enter")
        assert "finished" in await screen_text(pilot)
        await pilot.press("escape")
        await screen_text(pilot)
    assert scene.calls == [("open_bench", "Llama-3-8B --batch 2"), ("load", "Llama-3-8B")]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "words"), [("run", "MEMORY-BOUND"), ("race", "Q4_0 is"), ("bench", "finished in")]
)
def test_a_recording_plays_in_its_own_screen(command, words):
    with Terminal([*PROGRAM, "replay", str(V1 / f"{command}.jsonl"), "--speed", "0.0625"]) as terminal:
        terminal.wait_for("REPLAY")
        terminal.type(b" \x1bOR\x0f\x12\x13\x1b[F")  # Pause; then keys that a replay ignores; then End.
        terminal.wait_for(words)
        terminal.type(b"0")
        terminal.wait_for(lambda text: words not in text and "paused" in text)
        terminal.type(b"q")
        terminal.drain(5)
        assert terminal.process.wait(5) == 0


@pytest.mark.slow
def test_the_save_key_keeps_a_conversation_and_a_bench(smol, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Terminal(
        [*PROGRAM, str(smol), "-p", "The capital of France?", "--greedy", "--measure-roofs", "never"]
    ) as terminal:
        terminal.wait_for("Paris.")
        terminal.type(b"\x1bOR")
        terminal.wait_for("a sweep of about a minute")
        terminal.type(b"--prompt-tokens 4 --gen-tokens 3\r")
        terminal.wait_for("finished in")
        terminal.type(b"\x13")
        terminal.wait_for("Saved")
    assert sorted(file.suffix for file in tmp_path.iterdir()) == [".csv", ".json", ".jsonl", ".md", ".svg"]
    (recording,) = tmp_path.glob("*.jsonl")
    result = cli_json("replay", recording)
    assert "Paris" in result["runs"][0]["text"] and result["bench"]["rows"][0]["repeats"] == 3
    with Terminal([*PROGRAM, "replay", str(recording)]) as terminal:
        for key, words in ((b"", "Devices"), (b"\x1b[F", "finished in"), (b"0", "Devices")):
            terminal.type(key)
            terminal.wait_for(words)
