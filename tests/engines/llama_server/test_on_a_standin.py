"""The llama-server engine over a stand-in for the program."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import gguf
import numpy as np
import psutil
import pytest

import gputop_llm
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load, Measure, Score, Settings
from gputop_llm.core.engines import ENGINES
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.sweep import Cell
from gputop_llm.engines.choice import NotInstalled, choose_engine
from gputop_llm.engines.llama_server import plugin
from gputop_llm.engines.llama_server.batch import step_ends
from gputop_llm.engines.llamacpp import plugin as in_process
from gputop_llm.engines.local.host import LocalHost
from gputop_llm.engines.plugin import plugin_of
from gputop_llm.engines.process.client import python_command
from gputop_llm.engines.process.protocol import Outlet
from tests import tiny_ggufs
from tests.support import STANDINS, ends_soon

FOLDER = STANDINS / "llama_server"
LAYER_BYTES = 64 * 64 * 2


@pytest.fixture
def model(monkeypatch, tmp_path):
    for folder in (Path(sys.executable).parent, FOLDER):
        monkeypatch.setenv("PATH", str(folder), prepend=os.pathsep)
    monkeypatch.setenv("STANDIN_RECORD", str(tmp_path / "record"))
    writer = gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    writer.add_block_count(2)
    writer.add_embedding_length(64)
    writer.add_head_count(4)
    for name in ("blk.0.attn_output", "blk.1.attn_output", "output"):
        writer.add_tensor(f"{name}.weight", np.zeros((64, 64), np.float16))
    tiny_ggufs.save(writer)
    return tmp_path / "model.gguf"


def started(model):
    """The flags, the settings and the PID of the latest server."""
    return json.loads(model.with_name("record").read_text())


class Events(Outlet):
    def __init__(self):
        super().__init__(None)
        self.seen = []

    def emit(self, event):
        self.seen.append(event)

    def of(self, kind):
        return [event for event in self.seen if isinstance(event, kind)]


@pytest.fixture
def host(model):
    hosts = []

    def open_host(**options):
        events = Events()
        hosts.append(
            LocalHost(Load(str(model), "llama-server", measure="never", **options), events, threading.Event())
        )
        return hosts[-1], events

    yield open_host
    for each in hosts:
        each._engine.close()


def test_a_run_is_counted_from_the_header_and_leaves_no_server(model):
    result = gputop_llm.run(
        model, "Hello", engine="llama-server", measure_roofs="never", bandwidth=10, tflops=1
    )
    assert result.text == "aé!" and result.model.engine == "llama-server"
    assert result.model.weight_bytes_per_token == 3 * LAYER_BYTES
    assert result.prefill.tok_s == pytest.approx(5 / 0.25) and result.prefill.bound == "overhead"
    assert not psutil.pid_exists(started(model)["pid"])


def test_tokens_that_share_a_chunk_are_all_counted(host):
    engine = host()[0]._engine
    steps = list(engine.generate([1, 2], Settings(9), False, threading.Event()))
    assert [(step.text, step.count) for step in steps[1:-1]] == [("a", 1), ("é", 2), ("!", 1)]
    assert (steps[0].tokens, steps[0].seconds, steps[-1].reason) == (2, 0.25, "stop")


def test_the_loading_flags_reach_the_server_and_other_settings_do_not(host, model, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CPU_MOE", "1")
    monkeypatch.setenv("LLAMA_ARG_DEVICE", "Vulkan1")
    _, events = host(context=300, threads=3, kv="q8", gpu_layers=7, gpu_split=(2.0, 1.5))
    expected = {
        "--host": "127.0.0.1", "--ctx-size": "300", "--threads": "3", "--cache-type-v": "q8_0",
        "--n-gpu-layers": "7", "--tensor-split": "2.0,1.5", "LLAMA_ARG_DEVICE": "Vulkan1",
    }  # fmt: skip
    assert started(model).items() >= expected.items() and "LLAMA_ARG_CPU_MOE" not in started(model)
    assert "without LLAMA_ARG_CPU_MOE:" in events.of(ev.Notice)[0].text
    with pytest.raises(BadInput, match="--tensor-parallel needs"):
        host(tensor_parallel=True)


def test_a_radeon_gets_its_name_and_roofs(host, monkeypatch, tmp_path):
    card = tmp_path / "sys/class/drm/card0/device"
    card.mkdir(parents=True)
    (card / "uevent").write_text("DRIVER=amdgpu\nPCI_ID=1002:744C\nPCI_SLOT_NAME=0000:03:00.0\n")
    (card / "revision").write_text("0xc8\n")
    monkeypatch.setenv("GPUTOP_LLM_SYSFS", str(tmp_path / "sys"))
    assert "a build for ROCm or Vulkan" in host()[1].of(ev.Loaded)[0].model.unused_gpu
    monkeypatch.setenv("STANDIN_DEVICE", "Vulkan0 (AMD Radeon Graphics (RADV NAVI31)) (0000:03:00.0)")
    (place,) = host()[1].of(ev.Loaded)[0].model.placements
    assert (place.device, place.layers) == ("PCI-0000:03:00.0", (0, 1)) and "7900 XTX" in place.name
    assert place.roofs.pick("bandwidth") == (960e9, "nominal")


def test_a_batch_gets_a_server_of_its_size_and_the_sensors_follow_it(host, model):
    worker, events = host()
    first_pid = events.of(ev.Loaded)[0].worker_pid
    assert first_pid == started(model)["pid"]
    worker.handle(Measure(Cell(prompt_tokens=8, gen_tokens=5, batch=3), 1))
    assert started(model)["--parallel"] == "3" and not psutil.pid_exists(first_pid)
    assert [event.worker_pid for event in events.of(ev.Described)] == [started(model)["pid"]]
    assert [stream.generated for stream in events.of(ev.Measured)[0].streams] == [5, 5, 5]
    # The server's times, in which the held-back second step lies halfway between its neighbours.
    first, second, third, *_ = events.of(ev.Measured)[0].streams[0].arrivals
    assert second - first == pytest.approx(third - second, abs=1e-8)
    with pytest.raises(BadInput, match="did not keep"):  # The stand-in has no cache.
        worker.handle(Measure(Cell(prompt_tokens=8, gen_tokens=5, depth=4), 1))


@pytest.mark.parametrize(
    "sent", [[{1, 2, 3, 4}], [{1, 2, 3, 4}, {2, 4}], [{1, 3}, {2, 4}], [{1, 4}], [{3, 4}], [{1, 2}], [set()]]
)
def test_steps_keep_their_times_when_half_a_character_is_held_back(sent):
    """Step n ends at 10 + n seconds. Each stream sends a chunk only at the steps in its set."""
    chunks = [({"tokens_predicted": n, "stop": False}, 10 + n) for n in range(5) for one in sent if n in one]
    last = {"tokens_predicted": 4, "stop": True, "timings": {"predicted_ms": 3000}}
    assert step_ends(chunks + [(last, 14)] * len(sent), 4) == [11, 12, 13, 14]


def test_a_race_is_told_why_there_is_no_quality(host):
    worker, events = host()
    worker.handle(Score("text", os.devnull, True))
    assert "llama-server gives no logits" in events.of(ev.Scored)[0].missing


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("architecture", "status 1: error loading model: unknown model architecture: 'new'. Try a newer"),
        ("vram", "Out of GPU memory"),
        ("crash", "llama-server exited with status 134: .*GGML_ASSERT"),
    ],
)
def test_a_server_that_ends_is_explained(host, monkeypatch, fault, message):
    monkeypatch.setenv("STANDIN_FAULT", fault)
    with pytest.raises(Problem, match=message):
        list(host()[0]._engine.generate([1], Settings(4), False, threading.Event()))


@pytest.mark.parametrize("suspended", [False, True])
def test_the_server_ends_when_its_owner_is_killed(model, suspended):
    code = (
        "from gputop_llm.engines.llama_server.process import ServerProcess; "
        "server = ServerProcess('llama-server', []); print(server.pid, flush=True); input()"
    )
    pipe = subprocess.PIPE
    with subprocess.Popen(python_command(code), stdin=pipe, stdout=pipe, start_new_session=True) as owner:
        server = psutil.Process(int(owner.stdout.readline()))
        (guard,) = server.children()
        if suspended:  # As a worker leaves them if it is killed while it ends its descendants.
            os.killpg(server.pid, signal.SIGSTOP)
            while {server.status(), guard.status()} != {psutil.STATUS_STOPPED}:
                os.sched_yield()
        owner.kill()
    assert ends_soon(server) and ends_soon(guard)


def test_it_is_chosen_only_without_an_in_process_engine(model, monkeypatch):
    monkeypatch.setattr(in_process, "has_llama", lambda: True)
    assert choose_engine("GGUF", None, Load(""), False).engine == "llamacpp"
    monkeypatch.setattr(in_process, "has_llama", lambda: False)
    choice = choose_engine("GGUF", None, Load(""), False)
    assert choice.engine == "llama-server" and "no in-process engine" in choice.reason
    monkeypatch.setenv("PATH", "")
    with pytest.raises(Problem, match="llama-server cannot run: it is not on PATH"):
        choose_engine("GGUF", None, Load("", "llama-server"), False)


def test_a_folder_asks_for_the_converter_and_no_compiler(monkeypatch):
    monkeypatch.setattr(plugin, "_has_converter", lambda: False)
    with pytest.raises(NotInstalled, match=r"install .*'gguf>=0\.17' ml-dtypes`") as missing:
        plugin_of(ENGINES["llama-server"]).vet(None, None)
    assert missing.value.engine.name == "llama-server"


def test_doctor_names_the_build_and_its_devices(model, monkeypatch):
    spec = ENGINES["llama-server"]
    assert plugin_of(spec).check().detail == f"{FOLDER}/llama-server, version 1 (standin), on the CPU"
    assert plugin_of(spec).runs_on_cpu(Load(""))
    monkeypatch.setenv("STANDIN_DEVICE", "any")
    assert plugin_of(spec).check().detail.endswith("on Some GPU (rev 2) (Vulkan0)")
    assert plugin_of(spec).free_vram(()) == [8000 * 2**20]
    monkeypatch.setenv("PATH", "")
    assert not plugin_of(spec).check().ok
