"""The commands that messages give for a missing package."""

import shlex
import subprocess
import sys
from importlib.metadata import PackageNotFoundError

import llama_cpp
import pytest

from benchmarks.terminal import Terminal
from gputop_llm.engines.setup import installing
from tests.support import PROGRAM

PYTHON = "/home/a b/tool/bin/python"


@pytest.mark.parametrize(
    ("has_pip", "opening"),
    [(True, [PYTHON, "-m", "pip", "install"]), (False, ["uv", "pip", "install", "--python", PYTHON])],
)
def test_a_hint_names_this_environment_and_needs_no_checkout(monkeypatch, has_pip, opening):
    monkeypatch.setattr(sys, "executable", PYTHON)
    monkeypatch.setattr(installing, "distributions", lambda name: [name] * has_pip)
    words = shlex.split(installing.extra_command("llama"))
    packages = ["gguf>=0.17", "llama-cpp-python==0.3.38", "ml-dtypes"]
    assert words == [*opening, *packages]
    assert "'gguf>=0.17'" in installing.extra_command("llama", rebuild=True).partition("--no-cache-dir")[2]


def test_a_bare_checkout_installs_from_itself(monkeypatch):
    def absent(name):
        raise PackageNotFoundError(name)

    monkeypatch.setattr(installing, "requires", absent)
    assert installing.extra_command("exllama").endswith(" '.[exllama]'")


def test_making_a_hint_leaves_setuptools_importable():
    code = "import gputop_llm.engines.setup.installing as i; i.install_command(); import setuptools"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.slow
def test_doctor_leaves_a_command_on_one_line(monkeypatch):
    if llama_cpp.llama_supports_gpu_offload():
        pytest.skip("llama.cpp is built for the GPU, so there is nothing to fix")
    monkeypatch.setenv("STANDIN_GPUS", "h100")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with Terminal([*PROGRAM, "doctor"], 60, 40) as terminal:
        terminal.drain(200)
    assert installing.doctor_command("--install", "--engine", "llamacpp").encode() in terminal.output
