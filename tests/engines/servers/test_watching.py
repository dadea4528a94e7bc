"""Watching a server's counters, finding servers, and fleets."""

import subprocess
import sys
import time

import pytest
from msgspec.structs import replace

from benchmarks.gpu_check.bench import wait_until
from benchmarks.terminal import Terminal
from gputop_llm.core import events as ev
from gputop_llm.core.address import parse_address
from gputop_llm.core.fleet import FleetState, ordered
from gputop_llm.core.model import Server as ServerInfo
from gputop_llm.engines.servers.dialect import Served
from gputop_llm.engines.servers.kinds import read_counters
from gputop_llm.engines.servers.meter import Meter
from gputop_llm.sensors import server_processes
from gputop_llm.sensors.fleets.dcgm import FIELDS, fleet_gpus
from gputop_llm.sensors.http import Http
from gputop_llm.sensors.metrics_text import read_series
from gputop_llm.tui.app import GputopApp
from gputop_llm.tui.screens.dashboard import Dashboard
from tests.scenes import Scene, model
from tests.standins.servers import Server, exporter_text
from tests.support import PROGRAM, cli, cli_json
from tests.tui.test_dashboard import HOSTILE, screen_text


def vllm_metrics(tokens, requests=0):
    text = f"""\
vllm:generation_tokens_created{{engine="E"}} 1.7e9
vllm:generation_tokens_total{{engine="E",model_name="tiny"}} {tokens / 2}
vllm:prompt_tokens_total{{engine="E"}} {tokens}
vllm:prompt_tokens_cached_total{{engine="E"}} {tokens * 3 / 4}
vllm:num_requests_running{{engine="E"}} 4.0
vllm:num_requests_waiting{{engine="E"}} NaN
vllm:kv_cache_usage_perc{{engine="E"}} 0.25
vllm:gpu_cache_usage_perc{{engine="E"}} 0.25
vllm:cache_config_info{{engine="E",block_size="16",num_gpu_blocks="1000"}} 1.0
vllm:time_to_first_token_seconds_sum{{engine="E"}} {requests * 0.2}
vllm:time_to_first_token_seconds_count{{engine="E"}} {requests}
vllm:num_requests_running{{broken
"""
    return text.replace('"E"', '"0"') + text.replace('"E"', '"1"')


async def traffic(kind, *looks):
    """Each look is the pages that the server shows, two seconds after the last."""
    meter, client, seen = Meter(), Http(None, None, ""), []
    with Server(kind) as server:
        for position, pages in enumerate(looks):
            server.pages |= pages
            counters = await read_counters(client, parse_address(server.address), Served(kind, "tiny"))
            seen.append(meter.read(2 * position, counters))
    await client.close()
    return seen


async def test_vllm_counters_and_their_reset():
    first, second, reset, after = await traffic(
        "vllm", *({"/metrics": vllm_metrics(n, n // 100)} for n in (1000, 1400, 100, 300))
    )
    assert (first.decode_tok_s, first.running, first.waiting, first.kv_fraction) == (None, 8, None, 0.25)
    # Most of the prompts were cached, so the blocks in use do not give the context.
    assert (second.decode_tok_s, second.prefill_tok_s, second.batch, second.context) == (200, 100, 8, None)
    assert second.ttft_s == pytest.approx(0.2) and not second.estimated
    assert (reset.decode_tok_s, reset.ttft_s, after.decode_tok_s) == (None, None, 100)


@pytest.mark.parametrize("prefix", ["sglang:", "sglang_"])
async def test_sglang_uses_its_live_counter_once(prefix):
    def page(live):
        modes = {"decode": live, "prefill_compute": 2 * live, "prefill_cache": 9 * live}
        lines = [
            f'realtime_tokens_total{{mode="{mode}",tp_rank="{rank}"}} {n}'
            for mode, n in modes.items()
            for rank in (0, 1)
        ]
        return {
            "/metrics": "".join(
                f"{prefix}{text}\n" for text in [*lines, "generation_tokens_total 5", "num_running_reqs 2"]
            )
        }

    seen = (await traffic("sglang", page(10), page(110)))[-1]
    assert (seen.decode_tok_s, seen.prefill_tok_s, seen.estimated) == (50, 100, False)


async def test_llama_slots():
    def slots(*states):
        return {"/slots": [{"id": n, **state} for n, state in enumerate(states)]}

    def busy(task, decoded, processing=True):
        return {"id_task": task, "is_processing": processing, "next_token": [{"n_decoded": decoded}]}

    as_object = busy(3, 0) | {"next_token": {"n_decoded": 4}}
    _, seen = await traffic(
        "llama-server",
        slots(busy(1, 10), busy(2, 500), busy(0, 70, False), {"is_processing": False}),
        slots(busy(1, 50), as_object, busy(0, 70, False), {"is_processing": False}),
    )
    assert (seen.decode_tok_s, seen.running, seen.prefill_tok_s) == (
        22,
        2,
        None,
    ) and "--metrics" in seen.missing


async def test_counters_that_move_when_a_request_ends_are_an_estimate():
    pages = (
        {"/metrics": f"llamacpp:tokens_predicted_total {n}\nllamacpp:requests_processing 1\n"}
        for n in (0, 0, 400)
    )
    seen = (await traffic("llama-server", *pages))[-1]
    assert (seen.decode_tok_s, seen.estimated) == (100, True) and "--slots" in seen.missing


async def test_a_sleeping_model_is_not_woken():
    (seen,) = await traffic("llama-server", {"/props": {"is_sleeping": True}, "/slots": lambda: 1 / 0})
    assert "asleep" in seen.missing


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "words"), [("ollama", "no flag"), ("sglang", "--enable-metrics"), ("tabbyapi", "no /metrics")]
)
def test_what_is_not_exposed_is_missing_and_named(kind, words):
    with Server(kind) as server:
        seen = cli_json(server.address)["server"]
    assert words in seen["missing"] and (seen["decode_tok_s"], seen["running"]) == (None, None)
    assert not server.generations and not any("health" in path for path, *_ in server.asked)


@pytest.mark.slow
def test_the_dashboard_waits_watches_and_reconnects_without_generating(smol):
    def start(port=0):
        server, began = Server("vllm", port=port), time.monotonic()
        server.pages["/metrics"] = lambda: vllm_metrics(800 * (time.monotonic() - began))
        return server

    gone = start()
    gone.stop()
    with Terminal(
        [*PROGRAM, gone.address, "--shape", str(smol), "--bandwidth", "80", "--tflops", "9"]
    ) as terminal:
        terminal.wait_for("refused the connection")
        for words in ("8 streams in flight", "answers again"):
            with start(gone.server_port) as server:
                terminal.wait_for(words)
                terminal.wait_for("MEMORY-BOUND")
                assert "not the server's" in terminal.text
            terminal.wait_for("lost; reconnecting")
            assert {body for _, body, _ in server.asked} == {None}


def watching():
    scene = Scene(
        model(
            engine="vllm",
            name="meta-llama/Meta-Llama-3-8B",
            server=ServerInfo("http://localhost:8000", (4242,)),
        )
    )
    for second in range(20):
        scene.wait(1)
        scene.emit(ev.Traffic, 1500 + 10 * second, 900, 16, 3, 0.42, 0.18, 0.0095, 16, 1200)
    return scene


def reasoning():
    scene = watching()
    scene.emit(ev.Asked, "Is 91 prime?")
    scene.emit(ev.RunStarted, None)
    for position, word in enumerate(
        ["Seven", " times", " thirteen", " is", " 91.", "No", ":", " 7 x 13."] * 1
    ):
        scene.wait(0.2)
        scene.emit(ev.Token, word, 1, position < 5)
    return scene


def fleet(hosts=64):
    scene = Scene()
    text = exporter_text(hosts).replace('Hostname="node1"} 0\n', 'Hostname="node1"} 79\n', 1)
    scene.emit(ev.FleetRead, "a", fleet_gpus(read_series(text, FIELDS), "a", scene.t))
    scene.wait(4)
    return scene


@pytest.mark.parametrize("scene", [watching, reasoning, fleet], ids=lambda scene: scene.__name__)
def test_looks(snap_compare, scene):
    app = GputopApp(Dashboard(scene(), None, on_fleet=scene is fleet))
    assert snap_compare(app, terminal_size=(80, 24), run_before=screen_text)


@pytest.mark.parametrize("rows", [22, 23, 24, 25])
async def test_the_charts_give_way_to_the_output(rows):
    async with GputopApp(Dashboard(reasoning(), None)).run_test(size=(80, rows)) as pilot:
        text = await screen_text(pilot)
    assert "--kv-cache-dtype" in text and "Seven times thirteen" in text and "No: 7 x 13." in text
    assert ("power 300 W" in text) == (rows == 25)


def test_the_verdict_on_the_batch_in_flight():
    scene = watching()
    scene.emit(ev.Traffic, 1600, 0, 16, batch=16, context=1000)
    step_bytes = 4_617_396_224 + 16 * 1000 * 131_072
    assert scene.snapshot().in_flight.verdict.memory_fraction == pytest.approx(100 * step_bytes / 1008e9)
    scene.emit(ev.Traffic, 12, 0, 0)
    assert scene.snapshot().in_flight is None


def test_the_picker_finds_servers_and_connects_only_when_one_is_picked(tmp_path, monkeypatch):
    (tmp_path / "vllm").write_text(
        "import time\nfrom tests.standins.servers import Server\nserver = "
        "Server('vllm')\nprint(server.server_port, flush=True)\n"
        "while not server.asked: time.sleep(0.02)\nprint('asked', flush=True)\ntime.sleep(99)"
    )
    monkeypatch.setenv("PYTHONPATH", ".")
    command = [sys.executable, tmp_path / "vllm", "serve", "--api-key", "sk-secret"]
    with (
        subprocess.Popen(command, stdout=(log := (tmp_path / "log").open("w"))) as process,
        log,
        Terminal(PROGRAM) as terminal,
    ):
        try:
            assert wait_until((tmp_path / "log").read_text, 20)
            port = int((tmp_path / "log").read_text())
            assert server_processes.listener("localhost", port).pid == process.pid
            terminal.wait_for("No model")
            terminal.type(b"\x0f")
            terminal.wait_for(f"localhost:{port}  vLLM of")
            assert "asked" not in (tmp_path / "log").read_text() and "secret" not in terminal.text
            terminal.type(b"localhost:%d\r" % port)
            terminal.wait_for("Server traffic")
        finally:
            process.kill()


def test_exporters_units_gaps_and_one_that_is_down():
    mig = 'DCGM_FI_PROF_SM_ACTIVE{gpu="0",GPU_I_ID="3",UUID="GPU-0-0",Hostname="node0"} 0.5\n'
    blank = 'DCGM_FI_DEV_SM_CLOCK{gpu="1",UUID="GPU-0-1",Hostname="node0",pod="a"} 2147483634\n'
    with Server() as down:
        pass
    with Server() as one, Server() as two:
        one.pages["/metrics"], two.pages["/metrics"] = (
            exporter_text(1) + mig + blank,
            exporter_text(2, first=9),
        )
        sources = ["--dcgm", two.address, "--dcgm", f"http://{one.address}/metrics", "--dcgm", down.address]
        result, plain = cli_json("gpus", *sources, status=1), cli(*sources[:4])
    gpus = result["gpus"]
    assert [gpu["host"] for gpu in gpus] == ["node0"] * 9 + ["node9"] * 8 + ["node10"] * 8
    assert (gpus[1]["mig_slice"], gpus[1]["sm_pct"], gpus[1]["power_w"]) == (3, 50, None)
    wanted = {
        "memory_used_bytes": 2**31,
        "memory_total_bytes": 81559 << 20,
        "power_w": 101.5,
        "tensor_pct": 20,
        "sm_pct": None,
        "sm_clock_mhz": None,
        "bound": "compute",
    }
    assert wanted.items() <= gpus[2].items() and gpus[0]["bound"] == "unknown" and 0 <= gpus[0]["age_s"] < 30
    assert "refused" in result["error"] and "25 GPUs on 3 hosts" in plain.stdout and plain.returncode == 0


def test_a_reading_ages_until_the_exporter_collects_again():
    state = FleetState()
    for t, energy, age in ((0, 1, 0), (20, 1, 20), (35, 2, 0)):
        state.read(t, "a", fleet_gpus(read_series(exporter_text(1, energy), FIELDS), "a", t), None)
        assert state.view().gpus[0].age_s(t) == age
    state.read(200, "a", (), "down")
    assert (state.view().gpus[0].age_s(200), state.view().errors) == (165, ("down",))


def test_sorting_keeps_hosts_together_and_missing_readings_last():
    view = fleet(3).snapshot().fleet
    view = replace(
        view, gpus=(*view.gpus[:-1], replace(view.gpus[-1], gpu=replace(view.gpus[-1].gpu, power_w=None)))
    )
    rows = ordered(view, "power")
    assert [row.host for row in rows[::8]] == ["node2", "node1", "node0"] and rows[0].gpu.index == 6
    assert ordered(view, "power", reverse=True, grouped=False)[-1].gpu.power_w is None


async def test_512_gpus_sort_scroll_and_resize():
    scene = fleet()
    scene.emit(ev.FleetRead, "b", (), HOSTILE)
    async with GputopApp(Dashboard(scene, None, on_fleet=True)).run_test() as pilot:
        assert "512 GPUs on 64 hosts" in await screen_text(pilot)
        await pilot.press("end")
        assert "node63" in await screen_text(pilot)
        await pilot.press(*"ssssss")
        assert "612 W" in await screen_text(pilot)
        for size in ((9, 4), (40, 12), (300, 80)):
            await pilot.resize_terminal(*size)
            assert "\x1b" not in await screen_text(pilot)
