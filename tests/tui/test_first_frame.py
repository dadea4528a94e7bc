"""The frame that is drawn before Textual is imported."""

import os
import sys
import termios

import pytest

from benchmarks.terminal import Terminal

# One sample only, so that both frames show the same one. The import of Textual waits for a file to go.
LAUNCH = """
import os, sys, time
from gputop_llm.cli.main import main
from gputop_llm.tui import first_frame

class Gate:
    def find_spec(self, name, path, target=None):
        if name in os.environ.get("GATED", "asyncio textual").split():
            open(os.environ["GATE"] + ".modules", "w").write(" ".join(sys.modules))
            while os.path.exists(os.environ["GATE"]):
                time.sleep(0.02)

sys.meta_path.insert(0, Gate())
first_frame._FIRST_SAMPLE_S = 60
sys.exit(main(["--interval", "60", *sys.argv[1:]]))
"""
HEAVY = {"importlib.metadata", "statistics", "numpy", "huggingface_hub"}


@pytest.fixture
def held(tmp_path):
    """held(...) is a monitor that has drawn its first frame, and goes on once `held.gate` is removed."""

    def start(gpus, size, *flags, **variables):
        variables |= {"GATE": str(start.gate), "STANDIN_GPUS": gpus, "LANG": "C.UTF-8", "LC_ALL": ""}
        variables["STANDIN_OTHER_PID"] = str(os.getpid())
        terminal = Terminal([sys.executable, "-c", LAUNCH, *flags], *size, os.environ | variables)
        terminal.wait_for(lambda text: "RAM" in text and start.modules.exists())
        terminal.drain(0.1)
        return terminal

    start.gate, start.modules = tmp_path / "gate", tmp_path / "gate.modules"
    start.gate.touch()
    return start


@pytest.mark.parametrize(
    ("gpus", "size", "flags", "colours"),
    [
        pytest.param("h100,a100,rtx4090", (160, 50), [], "truecolor", marks=pytest.mark.slow),
        (",".join(["h100"] * 8), (80, 24), [], ""),
        pytest.param("", (120, 40), ["--ascii"], "", marks=pytest.mark.slow),
        pytest.param("a100,h100", (109, 38), ["--only", "1", "--blocks"], "", marks=pytest.mark.slow),
    ],
)
def test_it_is_textuals_own_frame_but_for_the_key_bar(held, gpus, size, flags, colours):
    with held(gpus, size, *flags, COLORTERM=colours) as terminal:
        text, cells = terminal.text, terminal.cells
        assert not HEAVY & set(held.modules.read_text().split())
        held.gate.unlink()
        terminal.wait_for("quit")
        terminal.wait_for(lambda _: terminal.cells[:-1] == cells[:-1], 20)
        assert terminal.text.splitlines()[:-1] == text.splitlines()[:-1]
        assert terminal.output.count(b"\x1b[?1049h") == 1


def test_a_key_typed_meanwhile_is_not_echoed_and_not_lost(held):
    with held("h100", (80, 24)) as terminal:
        before = len(terminal.output)
        terminal.type(b" ")
        terminal.drain(0.1)
        assert len(terminal.output) == before
        held.gate.unlink()
        terminal.wait_for("PAUSED", 20)


def test_enter_is_still_enter_while_the_app_is_made_and_the_terminal_comes_back_as_it_was(held):
    with held("h100", (80, 24), GATED="gputop_llm.tui.internals.open_screen") as terminal:
        terminal.type(b"\r")
        terminal.drain(0.1)
        held.gate.unlink()
        terminal.wait_for("esc back", 20)
        terminal.type(b"\x03")
        while terminal.process.poll() is None:
            terminal.drain(0.05)
        input_modes, _, _, local_modes, *_ = termios.tcgetattr(terminal._master)
        assert input_modes & termios.ICRNL and local_modes & termios.ECHO


def test_an_interruption_meanwhile_gives_the_terminal_back(held):
    with held("h100", (80, 24)) as terminal:
        terminal.type(b"\x03")
        assert terminal.process.wait(30) == 130
        terminal.drain(0.1)
        assert b"\x1b[?1049l\x1b[?25h" in terminal.output
        assert termios.tcgetattr(terminal._master)[3] & termios.ECHO
