"""The screens, over made-up events."""

import subprocess
import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from rich.cells import cell_len
from textual import events

from gputop_llm.core import events as ev
from gputop_llm.core.text import printable
from gputop_llm.tui.app import GputopApp
from gputop_llm.tui.panels.plot import plot
from gputop_llm.tui.screens.dashboard import Dashboard
from gputop_llm.tui.widgets.wrapping import Wrapper
from tests.scenes import Scene, gpu, model

HOSTILE = "[/bold] [/INST] \x1b]0;x\x07\x9b2J [/"


def streaming():
    scene = Scene(model(), [gpu(), gpu(1, busy_pct=0, power_w=21.0, memory_used_bytes=0, processes=())])
    scene.wait(3)
    scene.run(300, 110.0, prompt="Hello", tokens=12, seconds=0.009)
    scene.wait(2)
    scene.emit(ev.Cleared)
    scene.start()
    scene.decode(500, 128)
    return scene


def probed():
    scene = streaming()
    scene.emit(ev.RunEnded, "length")
    for power, seconds in enumerate([0.008] * 6 + [0.012, 0.02, 0.04, 0.07]):
        scene.emit(ev.ProbeStep, 2**power, seconds)
    return scene


def monitoring():
    counters = {"name": "NVIDIA H100 80GB HBM3", "sm_pct": 62, "tensor_pct": 3, "dram_pct": 58}
    scene = Scene(
        None,
        [
            *(gpu(n, **counters) for n in range(6)),
            gpu(6, throttle=("heat",), **counters),
            gpu(7, fault="lost"),
        ],
    )
    scene.wait(20)
    return scene


def loading():
    scene = Scene(None, [])
    scene.emit(ev.LoadStarted, "acme/small-model")
    scene.emit(ev.Progress, "Downloading model.safetensors", 3e8, 7e8, True)
    return scene


def dashboard(scene):
    return GputopApp(Dashboard(scene, None))


async def screen_text(pilot):
    pilot.app.show_latest()
    await pilot.pause()
    await pilot.pause()
    return "\n".join(strip.text for strip in pilot.app.screen._compositor.render_strips())


@pytest.mark.parametrize(
    ("scene", "size", "keys"),
    [
        (streaming, (80, 24), []),
        (streaming, (160, 50), []),
        (monitoring, (80, 24), []),
        (loading, (80, 24), []),
        (probed, (80, 24), ["f6"]),
        (streaming, (80, 24), ["f5"]),
        (loading, (80, 24), ["ctrl+o"]),
    ],
    ids=["small", "large", "monitor", "loading", "probe", "explain", "picker"],
)
def test_looks(snap_compare, scene, size, keys):
    async def settle(pilot):
        await pilot.press(*keys)
        await screen_text(pilot)

    assert snap_compare(dashboard(scene()), terminal_size=size, run_before=settle)


@pytest.mark.parametrize("size", [(80, 24), (100, 30), (120, 40), (160, 50), (300, 80)])
async def test_the_essentials_are_on_screen_at_every_usual_size(size):
    async with dashboard(streaming()).run_test(size=size) as pilot:
        text = await screen_text(pilot)
    for wanted in (
        "MEMORY-BOUND",
        "COMPUTE-BOUND",
        "128 tok/s",
        "TTFT 120 ms",
        "ctx 1,525/8,192",
        "0*RTX 4090",
        "300/450 W",
        "61 C",
        "▌",
        "type a prompt",
        "f1 help",
    ):
        assert wanted in text


def failed():
    scene = streaming()
    scene.emit(ev.Failed, "Something went wrong, for a reason that takes many words to give. " * 3)
    return scene


def failed_to_load():
    scene = monitoring()
    scene.emit(ev.Failed, "There is no such model, for a reason that takes many words. " * 3, True, True)
    return scene


@pytest.mark.parametrize("scene", [streaming, monitoring, loading, failed, failed_to_load])
async def test_no_small_size_pushes_the_keys_off_the_screen(scene):
    async with dashboard(scene()).run_test() as pilot:
        for size in ((40, 12), (40, 16), (40, 20), (59, 21), (40, 22), (80, 12), (80, 22)):
            await pilot.resize_terminal(*size)
            await screen_text(pilot)
            assert "f1 help" in (await screen_text(pilot)).splitlines()[-1], size
            assert not pilot.app.screen.max_scroll_y, size


@pytest.mark.slow
async def test_every_screen_survives_resizing_down_to_nothing():
    async with dashboard(probed()).run_test(size=(160, 50)) as pilot:
        for key in ("f1", "f5", "f6", "f7", "f8", "f9", "f10", "ctrl+o"):
            await pilot.press(key)
            for size in ((40, 12), (8, 3)):
                await pilot.resize_terminal(*size)
                await screen_text(pilot)
            await pilot.press("escape")
        await pilot.resize_terminal(40, 12)
        assert "128 tok/s" in await screen_text(pilot)


@pytest.mark.slow
async def test_prompts_history_and_keys():
    scene = Scene(model())
    async with dashboard(scene).run_test() as pilot:
        await pilot.press(
            "enter", *"qr", "enter", *"two", "enter", *"draft", "up", "up", "down", "down", "enter"
        )
        await pilot.press("up", "up", "up", "enter", "ctrl+r", "ctrl+n")
        pilot.app.post_message(events.Paste("line one\rline\ttwo"))
        await pilot.pause()
        await pilot.press("enter")
        scene.start()
        await pilot.press("escape")
        scene.emit(ev.RunEnded, "cancelled")
        await pilot.press("escape", "r", "q")
        assert pilot.app.return_code == 0
    asked = [("ask", text) for text in ("qr", "two", "draft", "qr")]
    assert scene.calls == [
        *asked,
        ("rerun",),
        ("clear",),
        ("ask", "line one\nline\ttwo"),
        ("stop",),
        ("rerun",),
    ]


@pytest.mark.parametrize(
    ("keys", "chosen"),
    [
        ([], "acme/small-model"),
        ([*"large"], "acme/large-model@4.0bpw"),
        (["down", "up", "tab", *":Q4_0"], "acme/small-model:Q4_0"),
        ([*"acme/small"], "acme/small"),
    ],
)
async def test_the_picker(keys, chosen):
    scene = Scene()
    async with dashboard(scene).run_test() as pilot:
        await pilot.press("o", *keys, "enter")
    assert scene.calls == [("load", chosen)]


async def test_help_lists_every_binding():
    async with dashboard(Scene(model())).run_test(size=(120, 50)) as pilot:
        await pilot.press("f1")
        text = await screen_text(pilot)
    assert all(
        binding.tooltip and binding.tooltip in text for binding in Dashboard.BINDINGS + GputopApp.BINDINGS
    )


async def test_text_from_outside_stays_text():
    scene = Scene(model(name=HOSTILE), [gpu(name=HOSTILE)])
    scene.start(HOSTILE)
    scene.emit(ev.Token, f"answer {HOSTILE}")
    scene.emit(ev.Failed, f"failure {HOSTILE}")
    async with dashboard(scene).run_test(size=(160, 50)) as pilot:
        pages = [await screen_text(pilot)]
        for key in ("f7", "f8", "ctrl+o"):
            await pilot.press(key)
            pages.append(await screen_text(pilot))
            await pilot.press("escape")
        scene.emit(ev.LoadStarted, HOSTILE)
        pages.append(await screen_text(pilot))
    assert f"answer {printable(HOSTILE)}" in pages[0] and f"failure {printable(HOSTILE)}" in pages[0]
    assert all("[/bold] [/INST]" in page and not set(page) & set("\x1b\x07\x9b") for page in pages)


async def test_the_output_follows_the_tail_until_scrolled():
    scene = streaming()
    async with dashboard(scene).run_test() as pilot:
        await screen_text(pilot)
        await pilot.press("tab", "home")
        scene.decode(50, 128)
        assert "> Explain the roofline model" in await screen_text(pilot)
        await pilot.press("end")
        await screen_text(pilot)
        scene.decode(50, 128)
        assert "▌" in await screen_text(pilot)


@example([" aa"], 2)
@given(st.lists(st.text("ab 界\n", max_size=12)), st.integers(2, 20))
def test_wrapping_in_pieces_loses_nothing_and_fits(pieces, width):
    wrapper = Wrapper(width)
    for piece in pieces:
        wrapper.feed(piece)
    assert "".join(wrapper.lines) == "".join(pieces).replace("\n", "")
    assert all(cell_len(line.rstrip()) <= width for line in wrapper.lines)


def test_a_missing_reading_is_a_gap_in_the_line():
    (row,) = plot(((0.5, 1), (1.5, 1), (3, None), (4.5, 1), (5.5, 1)), 6, 1, (0, 6), (0, 1))
    assert [mark != " " for mark in row] == [True, True, False, False, True, True]


def test_bad_points_never_reach_plotext():
    code = """
import resource; resource.setrlimit(resource.RLIMIT_AS, (2**30, 2**30))
from gputop_llm.tui.panels.plot import plot
bad = [float("nan"), float("inf"), -float("inf"), 1e300, -1e300, None, 1e6]
for limits in [(0, 100), (0, 0), (0, float("inf")), (0, float("nan"))]:
    assert len(plot(tuple([*enumerate(bad), *((x, 1) for x in bad)]), 40, 5, (0, 9), limits)) == 5
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0
