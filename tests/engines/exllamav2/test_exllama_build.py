import os
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_check.bench import wait_until
from gputop_llm.core.errors import Problem
from gputop_llm.engines.exllamav2 import environment
from gputop_llm.engines.exllamav2.build import UNITS, building
from gputop_llm.engines.setup import toolchain
from gputop_llm.engines.setup.installing import install_command
from gputop_llm.engines.setup.machine import Torch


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
    assert toolchain.system_nvcc() == (tmp_path / "cuda", (12, 8))


def test_tokenizers_1_is_refused_before_it_breaks_the_library(monkeypatch):
    monkeypatch.setattr(environment, "version", {"exllamav2": "0.3.2+cu128", "tokenizers": "1.0.0"}.get)
    assert environment.obstacle().remedy == f"Run `{install_command('tokenizers<1')}`."


@pytest.fixture
def cuda_torch(monkeypatch):
    import torch

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(environment, "installed_torch", lambda: None)
    return torch


def test_a_missing_or_mismatched_toolkit_is_found_before_the_import(nvcc, cuda_torch, monkeypatch, tmp_path):
    monkeypatch.setattr(toolchain, "pip_nvcc", lambda: None)
    assert environment.obstacle().cause == "nvcc is CUDA 12 and torch was built for CUDA 13.0"
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "nowhere"))
    assert "no nvcc" in environment.obstacle().cause
    assert "exllamav2" not in sys.modules


@pytest.fixture
def pip_toolkit(monkeypatch, tmp_path):
    """As `cuda-toolkit[nvcc,cccl]` lays it out, with no `libcudart.so`."""
    home = tmp_path / "site/nvidia/cu13"
    for name in ("bin/nvcc", "lib/libcudart.so.13", "include/cusparse.h"):
        (home / name).parent.mkdir(parents=True)
        (home / name).write_text("#!/bin/sh\necho 'release 13.0, V13.0.88'\n")
        (home / name).chmod(0o755)
    monkeypatch.syspath_prepend(tmp_path / "site")
    return home


def test_pips_compiler_is_used_where_it_matches_torch_and_its_runtime_links(nvcc, pip_toolkit, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    assert toolchain.find_nvcc(12).version == (12, 8)
    for _ in range(2):
        toolchain.prepare("2.14.1", 13)
    assert os.environ["CUDA_HOME"] == str(pip_toolkit)
    link = Path(os.environ["LIBRARY_PATH"].split(os.pathsep)[-1], "libcudart.so")
    assert link.resolve() == pip_toolkit / "lib/libcudart.so.13"


@pytest.mark.parametrize(("check", "fix"), [("has_cxx", "g++"), ("has_python_headers", "python3-dev")])
def test_a_missing_host_tool_is_found_before_the_import(pip_toolkit, cuda_torch, monkeypatch, check, fix):
    monkeypatch.setattr(toolchain, check, lambda: False)
    assert f"Install {fix}." in environment.obstacle().remedy


def test_a_card_that_torch_has_no_kernels_for_is_named(cuda_torch, monkeypatch):
    monkeypatch.setattr(environment, "installed_torch", lambda: Torch("2.14.1", (13, 0)))
    answers = {
        "get_arch_list": ["sm_100", "sm_75", "sm_90a", "compute_120"],
        "device_count": 1,
        "get_device_capability": (7, 0),
        "get_device_name": "Tesla V100",
    }
    for name, answer in answers.items():
        monkeypatch.setattr(cuda_torch.cuda, name, lambda *args, answer=answer: answer)
    assert environment.obstacle().cause.startswith("the Tesla V100 is too old")
