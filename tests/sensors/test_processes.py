"""Who runs on a GPU: real processes of the test's own, which a driver is made to list."""

import functools
import signal
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gputop_llm.core.errors import Problem
from gputop_llm.core.readings import Gpu, GpuProcess
from gputop_llm.reports.words.devices import processes_text
from gputop_llm.sensors import processes
from gputop_llm.sensors.command_line import masked_words, shown_command
from gputop_llm.sensors.processes import ProcessTable
from gputop_llm.sensors.signals import send_signal
from tests.support import cli

SECRET = "s3cr3tVALUE"


@pytest.fixture
def start():
    """start("a", "b") is a waiting process whose command line ends in these words."""
    started = []

    def waiting(*words, command=("sh", "-c", "echo; read line", "sh"), **options):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen([*command, *words], **pipes, **options))
        started[-1].said = started[-1].stdout.readline()
        return started[-1]

    yield waiting
    for process in started:
        process.communicate()


def listing(*pids):
    return [Gpu(0, processes=tuple(GpuProcess(pid, None, None, 1) for pid in pids))]


def described(pid):
    return ProcessTable().describe(listing(pid))[0].processes[0]


def test_forty_processes_on_eight_gpus_have_their_details(gpus, start):
    pids = [start(f"job{n}", "--api-key", SECRET).pid for n in range(40)]
    cards = gpus(",".join(["rtx4090"] * 8), PIDS=",".join(map(str, pids)))
    assert [[each["pid"] for each in card["processes"]] for card in cards] == [pids[n::8] for n in range(8)]
    last = cards[7]["processes"][-1]
    assert last["command"] == "sh -c echo; read line sh job39 --api-key ***"
    assert (last["user"], last["gpu_pct"], last["server"]) == (psutil.Process().username(), 10, None)
    assert 0 <= last["age_s"] < 600 and "start_mark" not in last


def test_no_processes_differs_from_a_driver_that_will_not_say(gpus):
    empty, hidden = gpus("rtx4090,rtx4090", USED_MIB="10,9000")
    assert (empty["processes"], empty["processes_note"]) == ([], None)
    assert "container" in hidden["processes_note"]
    assert gpus("rtx4090", NO_PROCESS_LIST=1)[0]["processes"] is None
    assert processes_text([Gpu(0, processes=())]) == "No processes."
    assert processes_text([Gpu(0, processes=()), Gpu(1)]).endswith("won't say which processes run on GPU 1.")
    assert processes_text([Gpu(0, processes=(), processes_note="some are hidden")]) == "Some are hidden."
    assert processes_text(listing(1)) is None


def test_fixed_facts_are_read_once_and_cpu_time_every_two_seconds(start, monkeypatch):
    pid, clock, asked = start().pid, SimpleNamespace(now=0), []
    monkeypatch.setattr(processes, "time", SimpleNamespace(monotonic=lambda: clock.now, time=lambda: 0))

    @functools.wraps(psutil.Process.cpu_times)
    def half_a_core(_):
        asked.append("cpu")
        return clock.now / 2, 0

    monkeypatch.setattr(psutil.Process, "cpu_times", half_a_core)
    table = ProcessTable()
    assert table.describe(listing(pid))[0].processes[0].cpu_pct is None
    for fact in ("cmdline", "name", "username"):
        monkeypatch.setattr(psutil.Process, fact, lambda _, fact=fact: asked.append(fact))
    for tick in range(1, 21):
        clock.now = tick / 2
        (process,) = table.describe(listing(pid))[0].processes
    assert asked == ["cpu"] * 6
    assert (process.name, process.cpu_pct, process.age_s) == ("sh", 50, 10)


@pytest.mark.parametrize(
    ("command", "flags", "kind", "model"),
    [
        ("llama-server", "-m /models/a.gguf --port 8123", "llama-server", "/models/a.gguf"),
        ("vllm serve", f"Qwen/Qwen3-8B --port=8123 --api-key {SECRET}", "vllm", "Qwen/Qwen3-8B"),
        ("python -m sglang.launch_server", "--model-path b/c --port 8123", "sglang", "b/c"),
    ],
)
def test_a_server_is_recognised_from_its_worker(start, monkeypatch, command, flags, kind, model):
    server = start(command=("sh", "-c", "exec 3<&0; cat <&3 & echo $!; wait"))
    real = psutil.Process.cmdline
    words = f"{command} {flags}".split()
    monkeypatch.setattr(
        psutil.Process, "cmdline", lambda each: words if each.pid == server.pid else real(each)
    )
    found = described(int(server.said)).server
    assert (found.kind, found.pid, found.address, found.model) == (kind, server.pid, "localhost:8123", model)


@pytest.mark.parametrize(
    "words",
    [
        ["--api-key", SECRET],
        ["--api-key", "first", SECRET],
        ["--api-key", f"-{SECRET}"],
        [f"--hf_token={SECRET}"],
        ["-hft", SECRET],
        [f"OPENAI_API_KEY={SECRET}"],
        [f"db.password={SECRET} and more"],
        [f"vllm serve m --api-key '{SECRET} x' --port 1"],
        [f"export HF_TOKEN={SECRET}; run"],
        ["--config", f'{{"model": "m", "api_key": "{SECRET}"}}'],
        ["-H", f"Authorization: Bearer {SECRET}"],
        [f"postgres://me:{SECRET}@db/runs"],
        [f"https://store/m.gguf?a=1&sig={SECRET}&b=2"],
        [f"hf_{SECRET}{SECRET}"],
    ],
)
def test_a_secret_is_masked(words):
    shown = shown_command(masked_words(["serve", *words, "--port", "8000"]))
    assert SECRET not in shown and "***" in shown and shown.endswith("--port 8000")


def test_what_only_resembles_a_secret_stays():
    words = [
        "x",
        "--max-tokens",
        "9",
        "--tokenizer",
        "t",
        "--api-key-file",
        "/k",
        "--keep",
        "1",
        "http://host:80/a@b",
    ]
    assert masked_words(words) == words
    assert shown_command(masked_words(["y" * 9000])) == "y" * 997 + "..."


@pytest.mark.slow
@given(st.lists(st.text(), max_size=6))
def test_any_command_line_is_one_inert_line(words):
    shown = shown_command(masked_words([*words, "\x1b]0;x\x07\n\u202e"]))
    assert not set(shown) & set("\x1b\x07\n\r\x9b\u202e")


def test_command_lines_reach_the_screens_fold_but_no_listener(start, monkeypatch):
    code = """if True:
        import msgspec, queue
        from gputop_llm.core.commands import Load, Settings
        from gputop_llm.core.events import Sample
        from gputop_llm.runtime.chat import ChatSession
        events = queue.SimpleQueue()
        with ChatSession(Load(""), Settings(), 0.2, events.put) as session:
            sample = next(each for each in iter(events.get, None) if isinstance(each, Sample) and each.gpus)
            print(msgspec.json.encode(sample).decode(), repr(session.snapshot()), sep="\\n")
    """
    pid = start("private-words").pid
    monkeypatch.setenv("STANDIN_GPUS", "rtx4090")
    monkeypatch.setenv("STANDIN_PIDS", str(pid))
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    stored, shown = done.stdout.splitlines()
    assert str(pid) in stored and "private-words" not in stored and "private-words" in shown
    assert "private-words" not in cli("gpus").stdout


def test_a_signal_reaches_only_the_process_that_was_listed(start):
    child = start()
    listed = described(child.pid)
    with pytest.raises(Problem, match="has ended already"):
        send_signal(replace(listed, start_mark=listed.start_mark - 5), signal.SIGKILL)
    send_signal(listed, signal.SIGTERM)
    assert child.wait(60) == -signal.SIGTERM


def test_in_a_container_a_namesake_is_neither_described_nor_signalled(start, monkeypatch, tmp_path):
    (tmp_path / "module/nvidia").mkdir(parents=True)
    monkeypatch.setenv("GPUTOP_LLM_SYSFS", str(tmp_path))
    monkeypatch.setattr(processes, "_HOST_NAMESPACE", "not ours")
    monkeypatch.setattr(processes, "_GPU_FILES", (str(tmp_path / "nvidia"),))
    with (tmp_path / "nvidia0").open("w") as device:
        assert described(start(pass_fds=[device.fileno()]).pid).name == "sh"
    namesake = described(start().pid)
    assert (namesake.name, namesake.command, namesake.memory_bytes) == (None, None, 1)
    with pytest.raises(Problem, match="not visible from here"):
        send_signal(namesake, signal.SIGTERM)


def test_our_own_profiler_is_no_neighbour(start):
    pids = start(processes.OUR_PROFILER).pid, start().pid
    assert [each.pid for each in ProcessTable().describe(listing(*pids))[0].processes] == [pids[1]]
