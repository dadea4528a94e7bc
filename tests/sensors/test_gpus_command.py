"""`gpus` for people and for scripts."""

import os
import pty
import subprocess
import sys
import threading

import pytest

import gputop_llm
from benchmarks.gpu_check.bench import wait_until
from gputop_llm.calls import gpus as gpus_call
from gputop_llm.core.events import Sample
from gputop_llm.core.readings import Gpu, Host
from gputop_llm.sensors import driver_wait, machine_gpus, source
from tests.support import PROGRAM, SMOL, cli, cli_json

GIB = 2**30
UUID = "GPU-00000000-aaaa-bbbb-cccc-00000000000"


@pytest.fixture
def four(monkeypatch):
    monkeypatch.setenv("STANDIN_GPUS", "rtx4090,rtx4090,lost,rtx4090")
    monkeypatch.setenv("STANDIN_USED_MIB", "20000,1000,0,0")
    return monkeypatch


@pytest.fixture
def machine(monkeypatch):
    def with_gpus(*gpus):
        sample = Sample(0, gpus, Host("CPU", 1, 0.0, GIB, 2 * GIB), None if gpus else "none here")
        monkeypatch.setattr(gpus_call, "sample_once", lambda *_, **__: sample)

    return with_gpus


def card(index, free_gib, **fields):
    return Gpu(index, **{"uuid": f"GPU-{index}", "memory_free_bytes": int(free_gib * GIB)} | fields)


def on_a_terminal(*arguments):
    reader, writer = pty.openpty()
    subprocess.run([*PROGRAM, *arguments], stdout=writer, env=os.environ | {"COLUMNS": "80"}, check=True)
    with os.fdopen(reader, "rb", 0) as terminal, os.fdopen(writer, "wb", 0) as end:
        end.write(b"\0")
        printed = b""
        while not printed.endswith(b"\0"):
            printed += terminal.read(4096)
    return printed[:-1].decode().splitlines()


def test_a_terminal_gets_a_line_a_card_and_a_pipe_the_full_text(four):
    host, header, first, _, lost, _, *notes = on_a_terminal("gpus")
    assert "driver 580.0  CUDA 13.0" in host and header.startswith("GPU  name")
    assert " ".join(first.split()) == "0 RTX 4090 19.5/24 4.0 97% - 55% 318/450 61 C - ~memory"
    assert "lost: see dmesg" in lost and sum("No SM" in note for note in notes) == 1
    assert max(map(len, [header, first, lost, *notes])) <= 80
    assert on_a_terminal("gpus", "--full")[0] == cli("gpus").stdout.splitlines()[0] == "GPU 0  RTX 4090"


def test_json_has_free_memory_without_the_drivers_reserve(four):
    (gpu,) = cli_json("gpus", "--only", "1")["gpus"]
    assert (gpu["index"], gpu["memory_free_bytes"], gpu["memory_busy_pct"]) == (1, 23064 * 2**20, 55)


def test_pick_prints_uuids_or_nothing(four):
    assert cli("gpus", "--pick", 2, "--min-free", "20GiB").stdout == f"{UUID}3,{UUID}1\n"
    refused = cli("gpus", "--pick", 3, "--min-free", "20GiB")
    assert (refused.returncode, refused.stdout) == (1, "") and "found 2" in refused.stderr


def test_pick_ranks_by_free_memory_then_by_load_and_takes_slices(machine):
    machine(
        card(0, 20.1, busy_pct=90),
        card(1, 20, busy_pct=0),
        card(2, 80, mig_enabled=True),
        card(2, 10, uuid="MIG-a", mig_slice=0),
        card(3, 99, vendor="AMD"),
        Gpu(4, "GPU-silent"),
    )
    assert gputop_llm.gpus(pick=3).picked == ["GPU-1", "GPU-0", "MIG-a"]
    assert gputop_llm.gpus(pick=1, only=[0, 2], min_free=GIB).picked == ["GPU-0"]
    assert gputop_llm.gpus(pick=2, min_free="21GB").picked == ["GPU-1", "GPU-0"]
    for keywords in ({"pick": 4}, {"pick": 1, "min_free": "21G"}):
        with pytest.raises(gputop_llm.Problem, match="Asked for"):
            gputop_llm.gpus(**keywords)
    machine()
    with pytest.raises(gputop_llm.Problem, match="none here"):
        gputop_llm.gpus(pick=1)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"only": "0,7"}, "no GPU 7. Choose from 0"),
        ({"only": "0;1"}, "such as 0,2"),
        ({"pick": 0}, "pick"),
        ({"pick": 1, "min_free": "20"}, "with a unit"),
        ({"min_free": "20GiB"}, "Add --pick"),
    ],
)
def test_bad_choices_are_explained(machine, keywords, words):
    machine(card(0, 1))
    with pytest.raises(gputop_llm.BadInput, match=words):
        gputop_llm.gpus(**keywords)


def test_no_gpu_never_opens_the_driver(four, tmp_path):
    opened = tmp_path / "opened"
    four.setenv("STANDIN_INIT_FILE", str(opened))
    assert "--no-gpu" in cli_json("gpus", "--no-gpu")["no_gpu_reason"]
    code = """if True:
        import gputop_llm, os
        from gputop_llm.sensors.nvidia.nvml import Nvml
        assert gputop_llm.gpus(no_gpu=True).gpus == []
        os.environ["GPUTOP_LLM_NO_GPU"] = "1"
        assert Nvml().read() == ()
    """
    subprocess.run([sys.executable, "-c", code], check=True)
    assert not opened.exists()
    assert cli_json("gpus")["gpus"] and opened.exists()


def test_a_hanging_driver_is_waited_for_once_and_may_still_answer(monkeypatch):
    release, variable = threading.Event(), "GPUTOP_LLM_GAVE_UP_ON_SLOW"

    class Slow(source.GpuSource):
        vendor = "Slow"

        def find_devices(self):
            release.wait()
            return "it answered"

    assert driver_wait.START_TIMEOUT_S < 10
    monkeypatch.setattr(driver_wait, "START_TIMEOUT_S", 0.01)
    monkeypatch.setattr(machine_gpus, "SOURCES", [Slow])
    try:
        first = Slow(3600)
        assert variable in os.environ and "Slow" in driver_wait.hanging_drivers()
        assert "has not answered" in machine_gpus.MachineGpus(start_timeout_s=3600).no_gpu_reason
    finally:
        release.set()
    assert wait_until(lambda: variable not in os.environ and first.no_gpu_reason == "it answered", 60)
    assert "Slow" not in driver_wait.hanging_drivers()


@pytest.mark.slow
def test_run_gives_up_on_a_hanging_driver_says_so_and_goes_on(monkeypatch):
    monkeypatch.setenv("STANDIN_INIT_DELAY_S", "3600")
    done = cli(
        "run", f"{SMOL}:Q4_0", "-p", "Hi", "--max-tokens", 2, "--threads", 1, "--measure-roofs", "never"
    )
    assert done.returncode == 0 and done.stdout and "the NVIDIA driver has not answered" in done.stderr
