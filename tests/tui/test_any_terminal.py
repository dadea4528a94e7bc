"""The screens on real pseudo-terminals of every kind, and under faults."""

import os
import re
import shutil
import signal
import subprocess
import time

import pytest

from benchmarks.terminal import Terminal
from gputop_llm.reports.ascii import to_ascii
from tests.standins.servers import Server, delta, event, script
from tests.store.test_recording import V1
from tests.support import PROGRAM, cli, cli_json, run, token_times

WIDE = "漢字 e\u0301 🦙"


@pytest.fixture(autouse=True)
def terminal_defaults(monkeypatch):
    for name in ("LC_ALL", "LC_CTYPE", "STY", "TMUX"):
        monkeypatch.delenv(name, raising=False)
    for name, value in {
        "LANG": "C.UTF-8",
        "COLORTERM": "truecolor",
        "STANDIN_GPUS": "h100,rtx4090,a100",
        "STANDIN_VARY": "1",
    }.items():
        monkeypatch.setenv(name, value)


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 1, 16])
def test_any_size_and_number_of_gpus_resized_in_mid_run(count, monkeypatch):
    monkeypatch.setenv("STANDIN_GPUS", ",".join(["h100"] * count))
    with (
        Server("vllm") as server,
        Terminal([*PROGRAM, server.address, "-p", "Hi", "--max-tokens", "9000"], 40, 12) as terminal,
    ):
        for size in ((40, 12), (300, 80), (61, 23), (120, 40), (40, 12)):
            terminal.resize(*size)
            terminal.drain(0.4)
            terminal.wait_for(lambda text: all(words in text for words in ("tok/s", " mat", "type a prompt")))
        terminal.type(b"\x03")
        terminal.drain(5)
        assert terminal.process.wait(5) == 0


@pytest.mark.slow
def test_wide_and_combining_characters_keep_the_frame():
    with Server("vllm") as server:
        server.reply = lambda body: [
            *[0.01, event(delta(content=f"{WIDE} "))] * 60,
            event(delta(content="END")),
            event(delta("stop")),
        ]
        with Terminal([*PROGRAM, server.address, "-p", WIDE], 120, 40) as terminal:
            terminal.wait_for("END")
            rows = [row for row in terminal.cells if any(cell[0] == "漢" for cell in row)]
            assert len(rows) > 8 and {row[-1][0] for row in rows} == {"│"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "env"), [(["--ascii"], {}), ([], {"LANG": "C"}), ([], {"LC_ALL": "en_US.ISO-8859-1"})], ids=str
)
def test_every_byte_is_ascii(flags, env):
    with (
        Server("vllm") as server,
        Terminal([*PROGRAM, server.address, "-p", WIDE, *flags], 160, 50, os.environ | env) as terminal,
    ):
        terminal.wait_for("Zwolf ??")
        for key, words in ((b"\x1bOP", "Help"), (b"\x1bOS", "PREDICTED"), (b"\x0f", "Load a model")):
            terminal.type(key)
            terminal.wait_for(words)
            terminal.type(b"\x1b")
            terminal.wait_for(lambda text, words=words: words not in text)
        assert terminal.output.isascii()
    assert to_ascii(WIDE) == "???? e ??"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "flags", "present", "absent"),
    [
        ({"TERM": "xterm", "COLORTERM": ""}, [], rb"\[[39]\d", rb"[34]8;[25];"),
        ({"TERM": "screen-256color"}, [], rb"38;5;", rb"38;2;"),
        ({"NO_COLOR": ""}, [], rb"38;2;", rb"48;2;2\d\d;2\d\d"),
        ({}, ["--no-color"], rb"H100", rb"[34]8;[25];"),
        ({}, ["--light"], rb"48;2;2\d\d;2\d\d", rb"48;2;13;16;23"),
    ],
    ids=["16 colours", "screen", "an empty NO_COLOR", "no colour", "light"],
)
def test_colours(env, flags, present, absent):
    with Terminal(
        [*PROGRAM, *flags], env=os.environ | {"TERM": "xterm-256color"} | env, term=None
    ) as terminal:
        terminal.wait_for("SM 5")
        terminal.drain(1)
        assert re.search(present, terminal.output) and not re.search(absent, terminal.output)


@pytest.mark.parametrize("multiplexer", ["tmux", "screen"])
def test_inside_a_multiplexer(multiplexer, tmp_path):
    if not shutil.which(multiplexer):
        pytest.skip(f"{multiplexer} is not installed")
    tmp_path.chmod(0o700)
    opening = (
        ["tmux", "-u", "-S", f"{tmp_path}/s", "-f", os.devnull, "new"]
        if multiplexer == "tmux"
        else ["screen", "-U"]
    )
    with Terminal([*opening, *PROGRAM], env=os.environ | {"SCREENDIR": str(tmp_path)}) as terminal:
        try:
            terminal.wait_for(lambda text: "RTX 4090" in text and "/80 GiB" in text)
        finally:
            terminal.type(b"q")
            terminal.drain(5)
        assert terminal.process.wait(5) == 0


def test_stray_bytes_and_mouse_reports_on_stdin():
    with Terminal(PROGRAM) as terminal:
        terminal.wait_for("H100")
        terminal.type(b"\xff\xc3\x1b[M \xff\xfe\x00\x1b[<0;1;1M\x1b[999;999R\x9b\xe2\x82")
        terminal.drain(0.5)
        terminal.type(b"\x1bOP")
        terminal.wait_for("Help")


def test_with_stderr_redirected_there_is_a_report_and_no_frames(tmp_path):
    with Terminal(["sh", "-c", f'exec "$@" 2>{tmp_path}/log', "sh", *PROGRAM]) as terminal:
        terminal.wait_for("A100")
    assert (tmp_path / "log").read_text() == ""


@pytest.mark.slow
def test_a_stalled_terminal_changes_no_measurement(tmp_path):
    file = tmp_path / "r"
    with Server("vllm") as server:
        server.reply = lambda body: script("vllm", body, gap=0.005)
        command = [
            *PROGRAM,
            server.address,
            "-p",
            "Hi",
            "--max-tokens",
            "1600",
            "--interval",
            "0.2",
            "--record",
            str(file),
        ]
        with Terminal(command, 300, 80) as terminal:
            terminal.wait_for("Output")
            terminal.type(b"\x0c" * 3)
            # Nothing reads the terminal now, so its buffer fills and the event loop blocks.
            deadline = time.monotonic() + 60
            while "RunEnded" not in file.read_text() and time.monotonic() < deadline:
                time.sleep(0.2)
            terminal.process.send_signal(signal.SIGKILL)
    (result,) = cli_json("replay", file)["runs"]
    sent = server.word_times
    assert all(0 <= stamp - left < 1 for left, stamp in zip(sent, token_times(file), strict=True))
    assert result["decode"]["tok_s"] == pytest.approx(1599 / (sent[-1] - sent[0]), rel=0.03)
    assert file.read_text().count('"Sample"') > 30


@pytest.mark.slow
def test_the_first_frame_does_not_wait_for_a_slow_driver(monkeypatch):
    monkeypatch.setenv("STANDIN_INIT_DELAY_S", "5")
    with Terminal(PROGRAM) as terminal:
        terminal.wait_for(lambda text: "has not answered yet" in text and "RAM" in text)
        terminal.wait_for("H100")


@pytest.mark.slow
def test_a_hanging_gpu_and_a_sensor_that_stops(monkeypatch, tmp_path):
    hang, mute = tmp_path / "hang", tmp_path / "mute"
    monkeypatch.setenv("STANDIN_HANG_FILE", str(hang))
    monkeypatch.setenv("STANDIN_MUTE_FILE", str(mute))
    with Terminal([*PROGRAM, "--interval", "0.2"], 120, 30) as terminal:
        terminal.wait_for("63 C")
        hang.touch()
        terminal.wait_for("hanging")
        mute.touch()
        terminal.wait_for("stopped reporting GPU 0's temperature, GPU 2's temperature.")
        gpus = cli_json("gpus")["gpus"]
        assert ["hanging" in (gpu["fault"] or "") for gpu in gpus] == [False, True, False] and gpus[2][
            "power_w"
        ]
        hang.unlink(), mute.unlink()
        terminal.wait_for(lambda text: "62 C" in text and "stopped" not in text)


@pytest.mark.slow
def test_a_read_only_home(smol, monkeypatch):
    from benchmarks.contenders import model_file

    gguf = model_file(str(smol), "F16")
    for name in ("HOME", "XDG_CACHE_HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, "/proc/nobody")  # Unwritable for root too.
    # Either needs roofs; the probe runs only where the counts cannot decide.
    assert run(gguf, "--measure-roofs", "auto")["decode"]["evidence"] in ("counted", "probe")
    assert cli_json("bench", gguf, "--prompt-tokens", 4, "--gen-tokens", 2, "--measure-roofs", "never")[
        "rows"
    ][0]["decode"]["tok_s"]
    assert cli("fit", "llama-3-8b").returncode == cli("replay", V1 / "run.jsonl").returncode == 0
    assert "XDG_CACHE_HOME" in run(smol, status=1)["error"]


@pytest.mark.slow
def test_two_copies_share_one_cache(smol, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    command = [
        *PROGRAM,
        "run",
        f"{smol}:Q4_0",
        "-p",
        "Hi",
        "--max-tokens",
        "4",
        "--greedy",
        "--measure-roofs",
        "never",
    ]
    copies = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) for _ in range(2)]
    first, second = (copy.communicate()[0] for copy in copies)
    assert first == second != b"" and [copy.returncode for copy in copies] == [0, 0]
    assert len(cli_json("cache")["files"]) == 2
