import os
import sys

import pytest

from benchmarks.gpu_check.bench import wait_until
from gputop_llm.core.errors import Problem
from gputop_llm.engines.exllamav2 import environment, toolchain
from gputop_llm.engines.exllamav2.build import UNITS, building
from gputop_llm.engines.installing import install_command


@pytest.fixture
def folder(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    (tmp_path / "exllamav2_ext").mkdir()
    return tmp_path / "exllamav2_ext"


def test_a_build_shows_progress_and_clears_a_killed_builds_lock(folder):
    reports = []
    (folder / "lock").touch()
    with building("any", lambda stage, *numbers: reports.append(numbers)):
        assert not (folder / "lock").exists()
        for name in "abc":
            (folder / f"{name}.cuda.o").touch()
        assert wait_until(lambda: (3, UNITS) in reports, 10)


@pytest.mark.parametrize(
    ("error", "remedy"),
    [
        (
            RuntimeError("Error building\nx.h:7: fatal error: cusparse.h: No such file or directory"),
            "math libraries",
        ),
        (RuntimeError("Ninja is required to load C++ extensions"), "pip install ninja"),
        (OSError("CUDA_HOME environment variable is not set"), "set CUDA_HOME"),
        (IndexError("list index out of range"), "TORCH_CUDA_ARCH_LIST"),
    ],
)
def test_each_build_failure_names_its_remedy(folder, error, remedy):
    with pytest.raises(Problem, match=remedy), building("any", print):
        raise error


@pytest.fixture
def nvcc(monkeypatch, tmp_path):
    """A wrapper script on PATH, for a toolkit that lives elsewhere."""
    script = tmp_path / "wrappers/bin/nvcc"
    script.parent.mkdir(parents=True)
    script.write_text(f"#!/bin/sh\necho 'release 12.8, V12.8.61'\necho '#$ TOP={tmp_path}/cuda/bin/..' >&2\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(script.parent), prepend=os.pathsep)
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)


def test_the_toolkit_behind_a_wrapper_is_found(nvcc, tmp_path):
    assert toolchain.find_nvcc() == (tmp_path / "cuda", (12, 8))


def test_tokenizers_1_is_refused_before_it_breaks_the_library(monkeypatch):
    monkeypatch.setattr(environment, "version", {"exllamav2": "0.3.2+cu128", "tokenizers": "1.0.0"}.get)
    assert environment.obstacle().remedy == f"Run `{install_command('tokenizers<1')}`."


def test_a_missing_or_mismatched_toolkit_is_found_before_the_import(nvcc, monkeypatch, tmp_path):
    import torch

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert environment.obstacle().cause == "nvcc is CUDA 12 and torch was built for CUDA 13.0"
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "nowhere"))
    assert "no nvcc" in environment.obstacle().cause
    assert "exllamav2" not in sys.modules
