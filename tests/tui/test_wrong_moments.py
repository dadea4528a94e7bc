"""Keys pressed at the wrong moment, and figures that are longer than usual."""

import asyncio
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.address import parse_address
from gputop_llm.core.errors import NoRoom
from gputop_llm.core.folds.unloading import freed_by_unloading
from gputop_llm.core.model import Server
from gputop_llm.core.readings import InferenceServer
from gputop_llm.engines.servers.kinds import check_access
from gputop_llm.reports.words.reruns import Row
from gputop_llm.sensors import server_processes
from gputop_llm.sensors.http import Http, Refused
from gputop_llm.tui.internals.painter import Painter
from gputop_llm.tui.monitor.draw_processes import process_table
from gputop_llm.tui.panels import draw_charts, draw_pair, draw_verdict
from gputop_llm.tui.screens.job_dialog import JobDialog
from tests.runtime.test_workbench import own_history, session  # noqa: F401
from tests.scenes import GIB, PID, Scene, gpu, model
from tests.standins.servers import Server as StandIn
from tests.tui.machines import VLLM, process
from tests.tui.test_dashboard import dashboard, screen_text
from tests.tui.test_monitor import drawn, plain_lines
from tests.tui.test_workbench import until


@pytest.mark.parametrize(
    "drop",
    [
        lambda chat: chat.stop(),
        lambda chat: chat.unload(),
        lambda chat: chat.publish(ev.Failed(1, "no such model", fatal=True)),
    ],
    ids=["stop", "unload", "failure"],
)
def test_a_prompt_that_waited_in_vain_is_given_back_as_typed(drop):
    chat = session()
    chat.publish(ev.LoadStarted(0, "slow"))
    chat.send("mail @@me")
    chat.probe()
    assert chat.take_unsent() == []
    drop(chat)
    assert chat.take_unsent() == ["mail @@me"] and chat.take_unsent() == []


async def test_an_unsent_prompt_returns_to_the_box_before_what_was_typed_since():
    scene, unsent = Scene(model()), []
    scene.take_unsent = lambda: [unsent.pop()] if unsent else []
    async with dashboard(scene).run_test() as pilot:
        await pilot.press("b")
        unsent.append("a")
        await screen_text(pilot)
        await pilot.press("enter")
    assert scene.calls == [("ask", "a\nb")]


@pytest.mark.parametrize(("is_ours", "checked"), [(True, []), (False, ["localhost:8000"])])
async def test_enter_on_a_server_never_just_unloads_the_model(is_ours, checked):
    server = InferenceServer("llama-server", PID, "localhost:1") if is_ours else VLLM
    scene = Scene(model(), [gpu(processes=(process(server.pid, "svc", 1, "serve", server=server),))])
    checks = []
    scene.check_model = checks.append
    async with dashboard(scene).run_test() as pilot:
        await pilot.press("ctrl+g")
        await until(pilot, "Enter: watch")
        await pilot.press("enter")
        while len(scene.calls) < len(checked):
            await pilot.pause(0.02)
        assert ("Processes" in await screen_text(pilot)) != is_ours
    assert checks == checked and scene.calls == [("load", name) for name in checked]


def test_the_picker_leaves_out_our_own_llama_server(monkeypatch):
    found = [
        server_processes.ServerProcess("llama-server", pid, "me", f"localhost:{pid}", True) for pid in (7, 8)
    ]
    monkeypatch.setattr(server_processes, "find_servers", lambda: found)
    chat = session()
    chat.publish(ev.LoadStarted(0, "ours"))
    chat.publish(ev.Loaded(0, model(), 7))
    assert list(chat.local_servers()) == ["localhost:8"]


async def test_a_model_that_would_not_fit_needs_a_second_enter():
    def refuse(name):
        raise NoRoom("It will probably not fit.", None)

    scene = Scene(model())
    scene.check_model = refuse
    async with dashboard(scene).run_test() as pilot:
        await pilot.press("ctrl+o", "x", "enter")
        await until(pilot, "The loaded model stays")
        assert scene.calls == []
        await pilot.press("enter")
    assert scene.calls == [("load", "x")]


def test_unloading_frees_our_share_or_at_most_all_that_is_used():
    def freed(info, processes):
        scene = Scene(info, [gpu(memory_used_bytes=9 * GIB, processes=processes)])
        return freed_by_unloading(scene.snapshot())[1]

    both = (process(PID, "me", 5, "worker"), process(1, "you", 4, "train"))
    assert freed(model(), both) == 5 * GIB and freed(model(), None) == 9 * GIB
    assert freed(model(server=Server("http://localhost:1")), both) == 0


@pytest.mark.parametrize("key", ["f6", "f10"])
async def test_a_server_says_at_once_that_it_hides_its_steps(key):
    scene = Scene(model(server=Server("http://localhost:1")))
    async with dashboard(scene).run_test() as pilot:
        await pilot.press(key)
        assert "server hides" in await screen_text(pilot)
    assert scene.calls == []


async def test_the_monitors_help_has_no_way_back_to_a_model_that_is_not_there():
    async with dashboard(Scene()).run_test(size=(100, 50)) as pilot:
        await pilot.press("f1")
        assert "Ctrl+G" not in await until(pilot, "Ctrl+O")


def test_nothing_is_painted_on_a_terminal_that_was_given_back(monkeypatch):
    monkeypatch.setattr(Painter, "_has_private_parts", lambda _: True)
    monkeypatch.setattr(Painter, "_in_sight", SimpleNamespace(width=9))
    screen = SimpleNamespace(_layout_required=False)
    app = SimpleNamespace(is_headless=False, is_running=True, screen=screen, _notifications=(), _driver=1)
    painter = Painter(SimpleNamespace(app=app, screen=screen, region=SimpleNamespace(width=9)))
    assert painter.may_paint
    app.is_running = False
    assert not painter.may_paint


@pytest.mark.parametrize("width", [52, 76, 78])
def test_a_bars_figures_are_whole(width):
    phase = Scene(model()).run(20, 2.0).decode
    demand = replace(phase.demand, compute_s=phase.demand.work.flops / 1.5e12)
    lines = draw_verdict.roof_bars(replace(phase, demand=demand), width)
    assert lines[1].plain.endswith("GFLOP/s of 1.50 TFLOP/s")
    assert all(line.cell_len <= width for line in lines)


def test_side_by_side_shows_where_long_values_differ():
    def table(old, new):
        return " ".join(line.plain for line in draw_pair._table_lines(Row("model", old, new), 75))

    folder = "/srv/models/" * 9
    assert {"Q4_0.gguf", "Q8_0.gguf"} <= {
        word[-9:] for word in table(f"{folder}Q4_0.gguf", f"{folder}Q8_0.gguf").split()
    }
    assert "tie" in table("memory-bound", "compute/overhead tie")


def test_the_process_table_has_names_before_folders():
    server = replace(VLLM, model="/srv/models/of/the/team/qwen3-8b.gguf")
    train = process(2, "ml", 1, "/home/ml/miniconda3/envs/torch/bin/python train.py")
    scene = Scene(None, [gpu(processes=(process(1, "svc", 1, "vllm", server=server), train))])
    text = drawn(process_table, scene)
    assert "vLLM qwen3-8b.gguf" in text and " python train.py" in text


def test_a_long_path_is_loading_by_its_name():
    scene = Scene()
    scene.emit(ev.LoadStarted, "/srv/models" * 9 + "/qwen3.gguf")
    title = draw_verdict.decode(scene.snapshot(), 78, 4).title
    assert title.plain.endswith("/qwen3.gguf") and title.cell_len <= 76


def test_a_chart_has_no_band_from_before_its_series():
    scene = Scene(None, [gpu(dram_pct=80, sm_pct=60, tensor_pct=2)])
    scene.wait(20)
    assert scene.snapshot().points[-1].bound == "memory"
    scene.emit(ev.LoadStarted, "ours")
    scene.emit(ev.Loaded, model(), PID)
    scene.run(100, 100)
    *columns, band = plain_lines(draw_charts.speed(scene.snapshot(), 29, 4))
    assert "├ memory" not in band and columns[-1].strip()


@pytest.mark.slow
def test_a_check_refuses_what_would_not_fit_even_with_the_old_model_gone(smol):
    chat = session(context=16_000_000, engine="llamacpp", gpu_layers=0)
    with pytest.raises(NoRoom, match="will probably not fit"):
        chat.check_model(str(smol))
    chat._check(replace(chat._checked_load(str(smol)), model=str(smol), freed_ram=2**42))


def test_a_check_asks_for_more_than_the_list_of_models_which_needs_no_key():
    class Guarded(Http):
        async def text(self, url, *arguments, **options):
            if url.endswith("/metrics"):
                raise Refused("needs a key", 401)
            return await super().text(url, *arguments, **options)

    async def check(kind, address):
        http = kind(None, None, "")
        try:
            await check_access(http, parse_address(address), None)
        finally:
            await http.close()

    with StandIn("vllm") as server:
        asyncio.run(check(Http, server.address))
        with pytest.raises(Refused, match="needs a key"):
            asyncio.run(check(Guarded, server.address))


async def test_the_output_scrolls_while_the_prompt_keeps_the_keys():
    scene = Scene(model())
    scene.start()
    scene.emit(ev.Token, "".join(f"line {number}.\n" for number in range(60)))
    async with dashboard(scene).run_test() as pilot:
        await until(pilot, "line 59.")
        await pilot.press("a", "pageup", "pageup", "b")
        text = await screen_text(pilot)
        assert "line 59." not in text and "> ab" in text


async def test_the_longest_key_stands_apart_from_its_help():
    async with dashboard(Scene(model())).run_test() as pilot:
        await pilot.press("f1")
        await until(pilot, "Shift+Enter Start")


async def test_a_suggestion_wider_than_its_box_shows_the_cursors_end():
    app = dashboard(Scene(model()))
    async with app.run_test() as pilot:
        await app.push_screen(JobDialog("Race", f"/{'folder/' * 20} --quants F16,Q4_0", "", str))
        await until(pilot, "--quants F16,Q4_0")
