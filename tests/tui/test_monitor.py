"""The monitor: every GPU by itself, and its processes."""

import re
import signal
import subprocess
import sys

import pytest
from msgspec.structs import replace
from rich.cells import cell_len

from benchmarks.terminal import Terminal
from gputop_llm.calls.dashboard import DashboardSession
from gputop_llm.core import events as ev
from gputop_llm.core.errors import Problem
from gputop_llm.core.readings import GpuProcess
from gputop_llm.requests.run import DashboardRequest
from gputop_llm.tui.app import GputopApp
from gputop_llm.tui.look import BAD, GOOD, MUTED, WARM, load_colour, spans
from gputop_llm.tui.monitor import view as views
from gputop_llm.tui.monitor.draw_card import card_charts, header
from gputop_llm.tui.monitor.draw_gpus import gpu_table
from gputop_llm.tui.monitor.draw_processes import age_text, process_table
from gputop_llm.tui.monitor.layout import heights
from gputop_llm.tui.monitor.view import View, picture
from gputop_llm.tui.monitor.widget import Monitor
from gputop_llm.tui.panels import draw_charts
from gputop_llm.tui.panels.columns import filled_blocks, without_braille
from gputop_llm.tui.screens.dashboard import Dashboard
from tests.scenes import Scene, gpu, model
from tests.support import PROGRAM
from tests.tui.machines import VLLM, machine, process
from tests.tui.test_dashboard import HOSTILE, screen_text

BRAILLE = re.compile("[\u2800-\u28ff]")


def app(scene, **view):
    return GputopApp(Dashboard(scene, None, view=View(**view)))


def plain_lines(drawing):
    return ["".join(text for text, _ in spans(line)) for line in drawing.lines]


def drawn(draw, scene, size=(78, 12), **view):
    drawing = draw(picture(scene.snapshot(), View(**view)), *size)
    return "\n".join([str(drawing.title), *plain_lines(drawing)])


def pids(scene, **view):
    return [row.process.pid for row in picture(scene.snapshot(), View(**view)).rows]


@pytest.mark.parametrize(
    ("count", "counters", "size"),
    [(4, False, (80, 24)), (16, False, (80, 24)), (8, True, (160, 50))],
    ids=["four", "sixteen", "large"],
)
def test_looks(snap_compare, count, counters, size):
    assert snap_compare(app(machine(count, counters)), terminal_size=size, run_before=screen_text)


@pytest.mark.parametrize("counters", [False, True])
@pytest.mark.parametrize("count", range(1, 17))
def test_at_80x24_every_gpu_is_listed_above_charts_and_processes(count, counters):
    shown = picture(machine(count, counters, samples=12).snapshot(), View())
    gpus, charts = heights(shown, 78, 22, frame=1)
    lines = plain_lines(gpu_table(shown, 78, gpus - 1))
    assert charts >= 5 and 22 - gpus - charts >= 5 and len(lines) == gpus - 1
    listed = re.findall(r"(?:^|  )[ >]{1,2}(\d+)  .*?\d%", "\n".join(lines), re.MULTILINE)
    assert sorted(map(int, listed)) == list(range(count))
    assert sum("No SM" in line for line in lines) == (not counters)


@pytest.mark.parametrize("width", [38, 58, 78, 98, 116, 130, 156, 296])
def test_no_line_is_wider_than_its_panel_and_no_column_slips(width):
    huge = gpu(1, name="界" * 30, memory_used_bytes=280 * 2**30, memory_total_bytes=288 * 2**30, busy_pct=100)
    huge = replace(huge, power_w=1350.0, power_limit_w=1400.0, temperature_c=101, sm_pct=100.0)
    huge = replace(huge, processes=(process(4194304, "界" * 9, 280, "界" * 200, 12800.0, 9e6),))
    shown = picture(Scene(None, [gpu(), huge, gpu(2, fault="lost")]).snapshot(), View())
    for draw in (gpu_table, process_table, card_charts, header):
        for line in plain_lines(draw(shown, width, 8)):
            assert cell_len(line.rstrip()) <= width, line
    assert len({cell_len(line) for line in plain_lines(gpu_table(shown, width, 8))[1:]}) == 1


def test_each_card_has_its_own_history_and_only_ours_has_phases():
    scene = Scene(model(), [gpu(), gpu(1, busy_pct=12, power_w=40.0, memory_busy_pct=3)])
    scene.run(1500, 128.0, tokens=8000, seconds=1.2)
    ours, other = scene.snapshot().cards.values()
    assert {(p.use_pct, p.power_w, p.memory_busy_pct, p.phase, p.bound) for p in other} == {
        (12, 40.0, 3, None, None)
    }
    assert [(p.phase, p.bound) for p in (ours[0], ours[1], ours[-1])] == [
        (None, None), ("prefill", "compute"), ("decode", "memory"),
    ]  # fmt: skip
    assert re.search("prefill├┤├decode M─*┤", drawn(card_charts, scene, (156, 10)))
    assert "decode" not in drawn(card_charts, scene, (156, 10), gpu="1")
    assert "power 40/450 W" in drawn(card_charts, scene, gpu="1")


def test_a_rows_trace_follows_that_card():
    scene = Scene(None, [gpu(busy_pct=0), gpu(1, busy_pct=100)])
    scene.wait(9.5)
    scene.gpus = (gpu(busy_pct=100), gpu(1, busy_pct=50))
    scene.wait(5)
    assert re.findall("[▁-█]+", drawn(gpu_table, scene)) == ["▁▁▇", "▇▇▄"]


def test_the_header_the_freest_card_the_throttle_and_the_hint():
    scene = machine(4, samples=20)
    assert re.search("node7 +driver 580.65 +CUDA 13.0 .* RAM 20.0/128 GiB", drawn(header, scene))
    title, _, *rows = drawn(gpu_table, scene).splitlines()
    assert "most free: GPU 2" in title and "!power cap" in rows[3]
    assert re.search(r"18.6 +5.4 +97% .* 87% .*~memory", rows[0])
    assert "(a hint)" in drawn(card_charts, scene)
    counted = machine(4, counters=True, samples=30)
    assert " memory" in drawn(gpu_table, counted) and "~" not in drawn(gpu_table, counted)
    assert [load_colour(load) for load in (None, 0, 0.3, 0.6, 0.95)] == [MUTED, MUTED, GOOD, WARM, BAD]


def test_a_figure_of_several_gpus_says_so():
    info = model()
    places = (info.placements[0], replace(info.placements[0], device="GPU-1"))
    snapshot = Scene(replace(info, placements=places), [gpu(), gpu(1, power_w=100.0)])
    snapshot.wait(1)
    both = snapshot.snapshot()
    for width in (18, 60):
        assert re.match("total.* 400 W", draw_charts.power(both, width, 5).title.plain)
        assert draw_charts.memory(both, width, 5).title.plain.startswith("total")
        assert draw_charts.use(both, width, 5).title.plain.startswith("mean")
    second = draw_charts.on_card(both, both.sample.gpus[1])
    assert draw_charts.power(second, 60, 5).title.plain == "power 100 W  GPU 1"


def test_only_leaves_out_the_other_cards_and_their_processes():
    scene = machine(4, samples=2)
    assert pids(scene, only=(0, 2)) == [41822]
    assert re.findall(r"^[ >](\d)", drawn(gpu_table, scene, only=(0, 2)), re.MULTILINE) == ["0", "2"]
    assert "there is no GPU 7" in drawn(gpu_table, scene, only=(0, 7))
    assert "There are: 0, 1, 2, 3" in drawn(gpu_table, scene, only=(7,))


def test_sorting_and_filtering():
    unknown = GpuProcess(7, None, None, None)
    first = (process(30, "bo", 1, "python a", 5.0), unknown, process(10, "al", 2, "Zeta", 50.0))
    scene = Scene(
        None, [gpu(processes=first), gpu(1, processes=(process(20, "cy", 9, "x", 1.0, server=VLLM),))]
    )
    assert pids(scene) == [10, 30, 7, 20]
    assert pids(scene, sort="VRAM") == [20, 10, 30, 7]
    assert pids(scene, sort="CPU", reverse=True) == [20, 30, 10, 7]
    assert all(len(pids(scene, sort=name)) == 4 for name in views.SORTS)
    for words, found in {
        "zeta": [10],
        "gpu:1": [20],
        "qwen3": [20],
        "bo python": [30],
        "bo zeta": [],
    }.items():
        assert pids(scene, filter=words) == found
    assert "No process matches" in drawn(process_table, scene, filter="nothing")


@pytest.mark.parametrize(
    ("lists", "words"),
    [
        (((), ()), "No processes."),
        ((None, None), "won't say which processes run here"),
        (((), None), "on GPU 1"),
    ],
)
def test_no_processes_is_not_the_same_as_no_list(lists, words):
    text = drawn(process_table, Scene(None, [gpu(n, processes=each) for n, each in enumerate(lists)]))
    assert words in text and ("No processes" in text) == (None not in lists)


def test_ages():
    seconds = (None, 59, 720, 3600, 266_400, 1e8)
    assert list(map(age_text, seconds)) == ["-", "<1m", "12m", "1h00m", "3d02h", "1157d"]


def test_blocks_need_no_braille():
    assert filled_blocks([None, None, 0, 0, 40, 60, 100, None], 2, 100) == ["  ▁█", " ▁██"]
    assert without_braille("a⠉⣀⡇─") == "a▀▄█─"
    scene = machine(1, samples=30)
    assert BRAILLE.search(drawn(card_charts, scene))
    assert not BRAILLE.search(drawn(card_charts, scene, blocks=True))


async def test_selecting_pausing_filtering_and_watching():
    scene = machine(4, samples=20)
    async with app(scene).run_test() as pilot:
        await pilot.press("down", "space")
        held = await screen_text(pilot)
        assert "GPU 1  RTX 4090" in held and "PAUSED" in held
        scene.gpus = tuple(replace(card, power_w=123.0) for card in scene.gpus)
        scene.wait(3)
        assert await screen_text(pilot) == held
        await pilot.press("space", "slash", *"qwen")  # Its letters would otherwise quit, explain and clear.
        text = await screen_text(pilot)
        assert "123/450 W" in text and "41822" in text and "50101" not in text
        await pilot.press("enter", "tab", "enter", "escape")
        assert "50101" in await screen_text(pilot)
    assert scene.calls == [("load", "localhost:8000")]


async def test_a_signal_asks_first_and_goes_to_the_process_that_was_named():
    scene = machine(2, samples=2)
    named = scene.gpus[1].processes[0]
    async with app(scene).run_test() as pilot:
        await pilot.press("k", "right", "tab", "k")
        question = await screen_text(pilot)
        assert "process 50101?" in question and "python train.py --config base.yaml --rank 1" in question
        await pilot.press("enter", "k", "escape")
        assert scene.calls == []
        await pilot.press("k")
        scene.gpus = (scene.gpus[0], replace(scene.gpus[1], processes=scene.gpus[1].processes[1:]))
        scene.wait(1)
        await pilot.press("down", "enter")
        await screen_text(pilot)
        await pilot.press("k")  # The process has gone, and its neighbour does not inherit the cursor.
        assert "Send a signal" not in await screen_text(pilot)
    assert scene.calls == [("signal_process", named, signal.SIGTERM)]


@pytest.mark.parametrize("view", [{"read_only": True}, {"live": False}], ids=str)
async def test_read_only_and_a_replay_offer_no_signal(view):
    async with app(machine(1, samples=2), **view).run_test(size=(120, 50)) as pilot:
        await pilot.press("tab", "k")
        assert "signal" not in await screen_text(pilot)
        await pilot.press("f1")
        text = await screen_text(pilot)
    assert "signal" not in text and Monitor.BINDINGS[1].tooltip in text


def test_a_read_only_session_refuses_too():
    request = DashboardRequest(read_only=True)
    with request.recorder("dashboard") as recorder, pytest.raises(Problem, match="--read-only"):
        DashboardSession(request, recorder).signal_process(GpuProcess(1, None, None, None), 0)


async def test_a_command_line_stays_text():
    server = replace(VLLM, model=HOSTILE, address=HOSTILE)
    listed = (process(5, HOSTILE, 2, HOSTILE), process(6, "u", 1, HOSTILE, server=server))
    async with app(Scene(None, [gpu(processes=listed)])).run_test(size=(160, 30)) as pilot:
        for keys, title in (
            ((), "Processes  2"),
            (("tab", "enter"), "─ Process ─"),
            (("escape", "k"), "Send a signal"),
            (("escape", "slash", *"[/b"), "filter: [/b"),
        ):
            await pilot.press(*keys)
            page = await screen_text(pilot)
            assert title in page
            assert "[/bold] [/INST]" in page and not set(page) & set("\x1b\x07\x9b")


@pytest.mark.slow
async def test_beside_a_model_the_monitor_is_a_key_away_and_the_charts_take_any_gpu():
    scene = Scene(model(), [gpu(), gpu(1, power_w=40.0)])
    scene.start()
    scene.decode(200, 128)
    async with app(scene).run_test() as pilot:
        assert "power 300 W" in await screen_text(pilot)
        await pilot.press("ctrl+down", "ctrl+down")
        assert re.search("GPU 1 busy.*power 40 W", await screen_text(pilot))
        await pilot.press("ctrl+g", "space")
        assert "Processes" in await screen_text(pilot)
        await pilot.press("escape", *"hi", "enter")
        assert "MEMORY-BOUND" in await screen_text(pilot)
        await pilot.press("ctrl+g")
        assert "PAUSED" not in await screen_text(pilot)
        scene.emit(ev.LoadStarted, "another")
        assert "Loading another" in await screen_text(pilot)
    assert scene.calls == [("ask", "hi")]


@pytest.mark.slow
def test_on_a_terminal_it_paints_truly_and_ends_a_real_process(monkeypatch):
    with subprocess.Popen(["sleep", "300"]) as sleeper:
        try:
            for name, value in {
                "STANDIN_GPUS": "rtx4090,a100,h100", "STANDIN_PIDS": str(sleeper.pid), "STANDIN_VARY": "1",
                "LC_ALL": "C.UTF-8",
            }.items():  # fmt: skip
                monkeypatch.setenv(name, value)
            with Terminal([*PROGRAM, "--only", "0,2", "--blocks", "--interval", "0.2"], 120, 40) as terminal:
                terminal.wait_for(lambda text: "sleep 300" in text and "H100" in text)
                terminal.drain(2.5)
                terminal.type(b"\t ")
                terminal.wait_for("PAUSED")
                terminal.drain(0.5)
                painted, sent = terminal.cells, len(terminal.output)
                terminal.type(b"\x0c")
                terminal.wait_for(lambda _: b"quit" in terminal.output[sent:], 20)
                terminal.drain(0.3)
                assert terminal.cells == painted and "A100" not in terminal.text
                assert not BRAILLE.search(terminal.output.decode())
                terminal.type(b"k")
                terminal.wait_for(f"Send a signal to process {sleeper.pid}?")
                assert sleeper.poll() is None
                terminal.type(b"\x1b[B\r")
                terminal.wait_for("Sent SIGTERM")
                assert sleeper.wait(10) == -signal.SIGTERM
        finally:
            sleeper.kill()


@pytest.mark.slow
def test_enter_watches_a_real_process_that_serves_and_its_key_stays_masked(tmp_path, monkeypatch):
    (tmp_path / "vllm").write_text(
        "import time\nfrom tests.standins.servers import Server\n"
        "print(Server('vllm').server_port, flush=True)\ntime.sleep(99)"
    )
    monkeypatch.setenv("PYTHONPATH", ".")
    command = [sys.executable, tmp_path / "vllm", "serve", "acme/tiny", "--api-key", "sk-secret"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            port = int(server.stdout.readline())
            monkeypatch.setenv("STANDIN_GPUS", "rtx4090")
            monkeypatch.setenv("STANDIN_PIDS", str(server.pid))
            with Terminal([*PROGRAM, "--read-only"], 240, 30) as terminal:
                terminal.wait_for(f"watch vLLM at localhost:{port}")
                assert "vLLM acme/tiny" in terminal.text and "--api-key" in terminal.text
                terminal.type(b"\r")
                terminal.wait_for("Server traffic")
                assert b"sk-secret" not in terminal.output
        finally:
            server.kill()
