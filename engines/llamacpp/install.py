"""Building llama-cpp-python, for CUDA where this machine allows it."""

import os
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

from gputop_llm.engines.plugin import Notify
from gputop_llm.engines.setup import pip_runner, toolchain
from gputop_llm.engines.setup.installing import doctor_command, extra_packages
from gputop_llm.engines.setup.machine import Machine, installed_version, read_machine
from gputop_llm.engines.setup.pip_runner import InstallFailed, pip_install
from gputop_llm.models.storage import Report

_LLAMA = "llama-cpp-python"
# llama-cpp-python forces llama.cpp's "common" library on, though its bindings never load it.
# A plain variable hides that cache entry and takes the library out of the build.
_LEAN_CMAKE = "set(LLAMA_BUILD_COMMON OFF)\n"
_MOST_JOBS = 32
_NO_COMPILER = (
    "llama.cpp is compiled on installation, and there is no C++ compiler. Install g++ (build-essential on "
    "Debian and Ubuntu)."
)


def llama_cuda_obstacle(machine: Machine) -> str | None:
    """Why llama.cpp cannot be built for these cards. It needs a system toolkit, with cuBLAS."""
    nvcc = machine.system_nvcc
    if not machine.cards.gpus:
        return "no NVIDIA GPU is visible"
    if nvcc is None:
        return "there is no CUDA toolkit"
    if nvcc.version[0] < 12:
        return f"nvcc is CUDA {nvcc.version[0]}, and it needs 12 or newer"
    if not machine.cards.run_cuda(nvcc.version[0]):
        return f"the driver or a card is too old for this CUDA {nvcc.version[0]} toolkit"
    return None


def _llama_backends() -> set[str]:
    """Such as `cpu` and `cuda`, read off the installed libraries. Empty if it is not installed."""
    package = find_spec("llama_cpp")
    if not package or not package.origin:
        return set()
    libraries = Path(package.origin).parent.glob("lib/libggml-*")
    names = {re.split(r"[.-]", library.name.removeprefix("libggml-"))[0] for library in libraries}
    return names - {"base"}


def _llama_is_installed() -> bool:
    for requirement in extra_packages("llama"):
        installed = installed_version(re.split(r"[<>=]", requirement)[0])
        pinned = requirement.partition("==")[2]
        if installed is None or (pinned and installed != pinned):
            return False
    return True


def llama_build_settings(nvcc: toolchain.Nvcc | None) -> dict[str, str]:
    """The environment that builds llama.cpp: for CUDA with that compiler, or else for the CPU."""
    lean = pip_runner.work_folder() / "llama-lean.cmake"
    lean.parent.mkdir(parents=True, exist_ok=True)
    lean.write_text(_LEAN_CMAKE)
    flags = ["-DLLAVA_BUILD=OFF", f"-DCMAKE_PROJECT_llama_cpp_INCLUDE={lean}"]
    settings = {}
    if nvcc:
        flags.append("-DGGML_CUDA=on")
        # CMake looks for nvcc on PATH alone.
        settings["CUDACXX"] = os.environ.get("CUDACXX") or str(nvcc.home / "bin/nvcc")
    jobs = min(toolchain.parallel_jobs() if nvcc else os.cpu_count() or 1, _MOST_JOBS)
    settings["CMAKE_BUILD_PARALLEL_LEVEL"] = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", str(jobs))
    settings["CMAKE_ARGS"] = f"{shlex.join(flags)} {os.environ.get('CMAKE_ARGS', '')}".strip()
    return settings


def _build_llama_for_cuda(nvcc: toolchain.Nvcc, report: Report, retry: bool) -> str | None:
    """Returns why it failed. That is remembered, so that no start repeats a long build in vain."""
    failure_file = pip_runner.work_folder() / "llama-cuda-failure.v1.txt"
    source = [package for package in extra_packages("llama") if package.startswith(_LLAMA)]
    settings = llama_build_settings(nvcc)
    attempt = f"{source} {nvcc} {settings['CUDACXX']} {settings['CMAKE_ARGS']}\n"
    known = failure_file.read_text() if failure_file.exists() else ""
    if known.startswith(attempt) and not retry:
        return known.removeprefix(attempt)
    # pip's cache would hand back the CPU build: it knows nothing of CMAKE_ARGS.
    afresh = ["--force-reinstall", "--no-cache-dir", "--no-deps", *source]
    try:
        pip_install("Building llama.cpp for CUDA", afresh, report, settings)
    except InstallFailed as failure:
        failure_file.write_text(f"{attempt}{failure}")
        return str(failure)
    failure_file.unlink(missing_ok=True)
    return None


def install_llama(report: Report, notify: Notify, cuda: bool = True, retry: bool = False) -> str | None:
    """For CUDA where it can be, and else for the CPU. Returns why it cannot be built, if so."""
    with pip_runner.exclusive(report):
        machine = read_machine()
        installed = _llama_is_installed()
        has_gpu_build = installed and bool(_llama_backends() - {"cpu", "blas"})
        wants_cuda = cuda and bool(machine.cards.gpus) and not has_gpu_build
        if not installed and not machine.has_cxx:
            return _NO_COMPILER
        warning = None
        if wants_cuda and (obstacle := llama_cuda_obstacle(machine)):
            warning = f"llama.cpp runs on the CPU, since {obstacle}. Set CUDA_HOME to a toolkit that suits."
        elif wants_cuda and machine.system_nvcc:
            failure = _build_llama_for_cuda(machine.system_nvcc, report, retry)
            again = doctor_command("--install", "--engine", "llamacpp")
            warning = failure and f"llama.cpp runs on the CPU. {failure} `{again}` tries again."
        if not _llama_is_installed():
            # After a CUDA build, this only adds the packages that go with it.
            pip_install("Building llama.cpp", extra_packages("llama"), report, llama_build_settings(None))
    if warning:
        notify(warning)
    return None


def upgrade_llama(report: Report, notify: Notify) -> None:
    """Rebuilds an installed llama.cpp for CUDA where it can, and adds what an interrupted build left out."""
    if installed_version(_LLAMA):
        install_llama(report, notify)
