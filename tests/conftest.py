import multiprocessing
import os
import subprocess
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from huggingface_hub import constants
from hypothesis import settings

from tests import engine_process
from tests.support import SMOL, STANDINS

settings.register_profile("seeded", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_folders(tmp_path_factory):
    """Downloads stay in the user's hub cache; everything else that we write is thrown away."""
    home = tmp_path_factory.mktemp("xdg")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", constants.HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(home / "cache"))
        patch.setenv("XDG_CONFIG_HOME", str(home / "config"))
        patch.setenv("XDG_STATE_HOME", str(home / "state"))
        for name in ("NO_COLOR", "COLUMNS", "LINES"):
            patch.delenv(name, raising=False)
        yield


@pytest.fixture(scope="session")
def drivers(tmp_path_factory):
    folders = {}
    for name, flags in {"new": [], "old": ["-DOLD_DRIVER"]}.items():
        folders[name] = tmp_path_factory.mktemp(f"nvml-{name}")
        source, library = STANDINS / "nvml/libnvidia-ml.c", folders[name] / "libnvidia-ml.so.1"
        subprocess.run(["cc", "-shared", "-fPIC", *flags, "-o", library, source], check=True)
    return folders


@pytest.fixture(scope="session", autouse=True)
def no_real_gpu(drivers):
    """On a machine with a GPU too, every process that a test starts sees only the stand-in driver."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_LIBRARY_PATH", str(drivers["new"]), prepend=os.pathsep)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("GPUTOP_LLM_SYSFS", str(drivers["new"]))
        patch.setenv("GPUTOP_LLM_DCGMI", "")
        patch.delenv("GPUTOP_LLM_CUPTI", raising=False)
        patch.delenv("GPUTOP_LLM_NO_GPU", raising=False)
        yield


@pytest.fixture
def cuda(monkeypatch, tmp_path):
    """Processes started from here on see an H100, and CPU torch poses as CUDA."""
    monkeypatch.setenv("PYTHONPATH", str(STANDINS / "exllama"))
    monkeypatch.setenv("STANDIN_GPUS", "h100")
    monkeypatch.setenv("STANDIN_WORKER_FILE", str(tmp_path / "worker.pid"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return monkeypatch


@pytest.fixture
def flash(cuda):
    cuda.setenv("PYTHONPATH", str(STANDINS / "flash"), prepend=os.pathsep)


@pytest.fixture(scope="session")
def on_standins(no_real_gpu, private_folders):
    """on_standins(function, *arguments, NAME="value") calls it in one lasting process that has a pretended
    GPU, under those environment variables. That saves importing torch for each test."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), engine_process.start) as pool:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(STANDINS / "exllama"))
            pool.submit(int).result()

        def call(function, *arguments, **variables):
            return pool.submit(engine_process.call, function, arguments, variables).result(600)

        yield call


@pytest.fixture(scope="session")
def smol() -> Path:
    from gputop_llm.models.hub import fetch
    from gputop_llm.models.spec import parse_spec

    return fetch(parse_spec(SMOL), lambda *args, **kwargs: None, lambda folder: None)


@pytest.fixture(scope="session")
def toy(tmp_path_factory, smol):
    """toy("exl2", 8) is the folder of a two-layer random model."""
    from benchmarks.random_model import TOY, write_model

    root = tmp_path_factory.mktemp("toys")

    def folder(kind="f16", bits=4, dequantized=False):
        path = root / f"toy-{kind}-{bits}{'-plain' if dequantized else ''}"
        return path if path.exists() else write_model(path, TOY, smol, kind, bits, dequantized)

    return folder
