"""The dashboard's prompt box, dialogs and bands, and how much a page redraws."""

import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

from benchmarks import made_up_recording
from benchmarks.terminal import Terminal
from gputop_llm.core import events as ev
from gputop_llm.core.errors import BadInput
from gputop_llm.core.prompt_count import PromptCount
from gputop_llm.reports.ascii import to_ascii
from gputop_llm.requests.adjusting import GENERATION, LOADING, as_texts
from gputop_llm.requests.run import DashboardRequest
from gputop_llm.tui.panels.bands import bands
from gputop_llm.tui.widgets.panel import Panel
from gputop_llm.tui.widgets.prompt_rows import PromptView, prompt_rows
from gputop_llm.tui.widgets.text_buffer import TextBuffer
from tests.scenes import Scene, gpu, model
from tests.standins.servers import Server
from tests.support import PROGRAM
from tests.tui.test_dashboard import HOSTILE, dashboard, screen_text

IDLE, PREFILL, DECODE = (None, None), ("prefill", "compute"), ("decode", "memory")


def plain(spans):
    return "".join(text for text, _ in spans)


async def until(pilot, wanted):
    for _ in range(600):
        if wanted in (text := await screen_text(pilot)):
            return text
        await pilot.pause(0.05)
    raise AssertionError(text)


@pytest.mark.parametrize(
    ("marks", "drawn"),
    [
        ([PREFILL] * 11 + [DECODE] * 20, "├prefill C┤├ decode: memory ──┤"),
        ([IDLE] * 9 + [PREFILL] + [DECODE] * 8 + [IDLE], "  prefill│├decode┤ "),
        ([PREFILL, ("decode", "unknown"), *[DECODE] * 4], "p├dec┤"),
        ([PREFILL] * 3 + [DECODE] * 3 + [IDLE] * 8, "pre├─┤decode  "),
        ([IDLE] * 4 + [PREFILL] + [DECODE] * 2 + [IDLE] * 4, " pre│├┤dec "),
        ([PREFILL] + [DECODE] * 3, "p├d┤"),
        ([(None, "overhead")] * 12, "├ overhead ┤"),
    ],
)
def test_bands_read_without_colour(marks, drawn):
    assert plain(bands(marks)) == drawn and "?" not in to_ascii(drawn)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from([IDLE, PREFILL, DECODE, (None, "unknown")]), st.integers(1, 25))))
def test_bands_keep_to_their_cells(runs):
    marks = [mark for mark, width in runs for _ in range(width)]
    assert len(plain(bands(marks))) == len(marks)


@settings(max_examples=60)
@given(st.text("ab 界\n\t", max_size=90), st.text("ab 界\n", max_size=90), st.integers(36, 70))
def test_the_cursor_is_always_in_sight_and_on_its_character(before, after, width):
    view = PromptView(TextBuffer(f"{before}X{after}", len(before)), PromptCount(12), True)
    rows = prompt_rows(view, "", width, 3)
    assert [text for row in rows for text, style in row if style == "reverse"] == ["X"]
    assert len(rows) <= 3 and all(cell_len(plain(row)) <= width for row in rows)
    assert plain(rows[-1]).endswith("~12 tok" + "ens" * (width >= 58))


@pytest.mark.parametrize("keys", [["ctrl+d"], ["a", "ctrl+j", "b", "ctrl+t"]], ids=["pair", "settings"])
def test_looks(snap_compare, keys):
    scene, request = Scene(model()), DashboardRequest()
    scene.run(300, 100)
    scene.run(300, 120)
    scene.settings = lambda: as_texts(request, request.load())

    async def settle(pilot):
        await screen_text(pilot)
        await pilot.press(*keys[:-1])
        await screen_text(pilot)
        await pilot.press(keys[-1])
        await screen_text(pilot)

    assert snap_compare(dashboard(scene), run_before=settle)


async def test_several_lines_their_count_and_stored_history():
    scene = Scene(model())
    scene.history = lambda: ["old\nprompt"]
    async with dashboard(scene).run_test() as pilot:
        await pilot.press("a", "ctrl+j", "b", "up", "c")
        rows = (await screen_text(pilot)).splitlines()
        assert rows[-3].split() == [">", "ac"] and rows[-2].split() == ["b", "4/8,192", "tokens"]
        await pilot.press("enter", "up", "up", "enter")
    assert scene.calls == [("ask", "ac\nb"), ("ask", "old\nprompt")]


async def test_a_refused_prompt_and_a_refused_setting_are_not_lost():
    def refuse(*_, **changes):
        scene.calls.append(changes)
        raise BadInput(f"refused {HOSTILE}")

    scene = Scene(model())
    scene.send = scene.adjust = refuse
    scene.settings = lambda: dict.fromkeys(GENERATION + LOADING, "")
    async with dashboard(scene).run_test() as pilot:
        await pilot.press("z", "enter", "ctrl+t", "down", "9", "enter")
        assert "refused [/bold]" in await screen_text(pilot) and scene.calls[-1] == {"top_k": "9"}
        await pilot.press("escape")
        assert "> z " in await screen_text(pilot)


@pytest.mark.slow
async def test_each_dialog_works_at_40x12_and_survives_less():
    scene, request = Scene(model(name=HOSTILE)), DashboardRequest(system=HOSTILE)
    scene.run(20, prompt="one")
    scene.run(20, prompt=HOSTILE)
    scene.settings = lambda: as_texts(request, request.load())
    async with dashboard(scene).run_test(size=(40, 12)) as pilot:
        await pilot.press("a", "ctrl+j", "b")
        assert "f1 help" in (await screen_text(pilot)).splitlines()[-1]
        for key, wanted in (
            ("ctrl+t", "Enter applies"),
            ("ctrl+y", "Save the figures"),
            ("ctrl+d", "[/bold]"),
        ):
            await pilot.press(key)
            await until(pilot, wanted)
            for size in ((8, 3), (40, 12)):
                await pilot.resize_terminal(*size)
                await screen_text(pilot)
            await pilot.press("escape")


async def test_f10_takes_a_breakdown():
    scene = Scene(model())
    async with dashboard(scene).run_test() as pilot:
        await pilot.press("f10")
        assert "Run a prompt first" in await screen_text(pilot)
    assert scene.calls == [("break_down",)]


async def test_a_mistyped_model_is_never_loaded():
    scene = Scene(model())
    async with dashboard(scene).run_test() as pilot:
        await pilot.press("ctrl+o", *"typo", "enter")
        await until(pilot, "The loaded model stays")
        assert scene.calls == []
        await pilot.press("ctrl+w", "x", "enter")
        await until(pilot, "type a prompt")
    assert scene.calls == [("load", "x")]


async def test_a_rerun_ends_side_by_side_unless_the_user_is_typing():
    scene = Scene(model())
    scene.run(40, 100)
    async with dashboard(scene).run_test() as pilot:
        await pilot.press("ctrl+r")
        scene.run(40, 101)
        await until(pilot, "+1%, within noise")
        await pilot.press("escape", "ctrl+r", "x")
        scene.run(40, 101)
        await screen_text(pilot)
        assert "Side by side" not in await screen_text(pilot)


async def test_copying_and_the_file_where_it_cannot_work(monkeypatch):
    for name in ("TMUX", "STY", "TERM"):
        monkeypatch.delenv(name, raising=False)
    scene = Scene(model())
    scene.start()
    scene.emit(ev.Token, "one\n\x1b[201~two")
    scene.save_text = lambda *saved: scene.calls.append(saved) or "Saved"
    async with dashboard(scene).run_test() as pilot:
        await pilot.press("ctrl+y", "enter")
        assert pilot.app.clipboard == "one\n\ufffd[201~two"
        monkeypatch.setenv("STY", "1.pts")
        await pilot.press("ctrl+y", "down", "enter")
        assert "pass nothing" in await screen_text(pilot)
        await pilot.press("enter")
    ((kind, text),) = scene.calls
    assert kind == "figures" and "Llama-3-8B" in text


@pytest.mark.parametrize("key", ["f5", "f7", "f8", "f9"])
async def test_a_page_redraws_only_changed_rows_and_not_for_tokens(key, monkeypatch):
    scene = Scene(model(), [gpu(n) for n in range(4)])
    scene.run(20)
    scene.start()
    scene.decode(150, 128)
    async with dashboard(scene).run_test() as pilot:
        await pilot.press(key)
        await screen_text(pilot)
        refreshed = []
        monkeypatch.setattr(Panel, "refresh", lambda panel, *rows, **_: refreshed.append(rows))
        scene.emit(ev.Token, "more")
        pilot.app.show_latest()
        assert refreshed == []
        scene.gpus = (gpu(temperature_c=70), *scene.gpus[1:])
        scene.sample()
        pilot.app.show_latest()
        assert all(refreshed) and (key != "f8" or 1 <= len(refreshed) <= 2)


@pytest.mark.slow
def test_a_scrolled_page_is_painted_by_cells_and_equals_a_full_redraw(tmp_path):
    file = made_up_recording.write(tmp_path / "r", made_up_recording.events(1600, 800, 100, 2, gpus=16))
    with Terminal([*PROGRAM, "replay", str(file), "--speed", "0.5"]) as terminal:
        terminal.wait_for("REPLAY")
        terminal.type(b" 1")
        terminal.wait_for("paused")
        terminal.type(b"\x1b[19~")
        terminal.wait_for("esc back")
        terminal.type(b"\x1b[B" * 3)
        terminal.wait_for(lambda text: "Devices" not in text)
        terminal.drain(0.5)
        first, sent = terminal.text, len(terminal.output)
        terminal.type(b"7")
        terminal.wait_for(lambda text: text != first)
        terminal.drain(1)
        before, painted = terminal.cells, len(terminal.output) - sent
        terminal.type(b"\x0c")
        terminal.wait_for(lambda _: b"back" in terminal.output[sent + painted :], 20)
        terminal.drain(0.5)
        assert painted < (len(terminal.output) - sent - painted) / 5
        assert before == terminal.cells


@pytest.mark.slow
def test_the_editor_and_osc_52_on_a_real_terminal(tmp_path, monkeypatch):
    script = tmp_path / "editor.py"
    script.write_text("import sys; open(sys.argv[1], 'a').write('\\nfrom the editor\\n')")
    monkeypatch.setenv("VISUAL", f"{sys.executable} {script}")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for name in ("TMUX", "STY"):
        monkeypatch.delenv(name, raising=False)
    with Server("vllm") as server, Terminal([*PROGRAM, server.address, "-n", "4"]) as terminal:
        terminal.wait_for("type a prompt")
        terminal.type(b"typed\x18")
        terminal.wait_for("from the editor")
        terminal.wait_for("~6")
        terminal.type(b"\r")
        terminal.wait_for("tok   4 tokens")
        terminal.type(b"\x19")
        terminal.wait_for("Copy the answer")
        terminal.type(b"\x1b[B\r")
        terminal.wait_for(lambda _: b"\x1b]52;c;bW9kZWw" in terminal.output)
    assert "typed\\nfrom the editor" in (tmp_path / "gputop-llm/history.json").read_text()
