"""Installing the engines. Only `make` and `--install` lead here."""

import os
import re
import shlex
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from gputop_llm.core.commands import Load
from gputop_llm.core.errors import Problem
from gputop_llm.core.model import EngineName
from gputop_llm.engines.exllamav2 import routes, toolchain
from gputop_llm.engines.exllamav2.environment import package_obstacle
from gputop_llm.engines.setup import pip_runner
from gputop_llm.engines.setup.checks import check_exllama
from gputop_llm.engines.setup.installing import doctor_command, extra_packages
from gputop_llm.engines.setup.machine import Machine, installed_version, read_cards, read_machine
from gputop_llm.engines.setup.pip_runner import InstallFailed, pip_install
from gputop_llm.models.default_model import default_model
from gputop_llm.models.formats.ggml_types import QUANTS
from gputop_llm.models.spec import LocalSpec, parse_spec
from gputop_llm.models.storage import Report

Notify = Callable[[str], None]
_LLAMA = "llama-cpp-python"
# llama-cpp-python forces llama.cpp's "common" library on, though its bindings never load it.
# A plain variable hides that cache entry and takes the library out of the build.
_LEAN_CMAKE = "set(LLAMA_BUILD_COMMON OFF)\n"
_MOST_JOBS = 32


def is_for_llama(load: Load) -> bool:
    """Whether the flags or the model's name already say that ExLlamaV2 would be of no use."""
    if load.engine:
        return load.engine == "llamacpp"
    spec = parse_spec(load.model)
    if spec.quant in QUANTS:
        return True
    if not isinstance(spec, LocalSpec):
        return "gguf" in spec.repo.lower()
    return any(spec.path.glob("*.gguf")) if spec.path.is_dir() else spec.path.suffix.lower() == ".gguf"


def suggested_model() -> str:
    """The default model for this machine, supposing that ExLlamaV2 gets installed where it can be."""
    machine = read_machine()
    within_reach = routes.routes(machine) or routes.kernels_are_provided(machine)
    return default_model(machine.cards.gpus if within_reach else ())


def install_exllama(report: Report) -> bool:
    """False if this machine has no way to get it. Raises InstallFailed once every route has failed."""
    if not read_cards().gpus:
        return False
    with pip_runner.exclusive(report):
        machine = read_machine()
        whole = routes.kernels_are_provided(machine) and not package_obstacle()
        if whole and not pip_runner.was_interrupted():
            return True
        failures = []
        for route in routes.routes(machine):
            try:
                pip_install("Installing ExLlamaV2", route.packages, report)
            except InstallFailed as failure:
                failures.append(InstallFailed(f"Installing ExLlamaV2 {route.how}", failure.cause))
            else:
                return True
    if failures:
        raise failures[0]
    return whole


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
    return {library.name.removeprefix("libggml-").split(".")[0].split("-")[0] for library in libraries} - {
        "base"
    }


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


def install_llama(report: Report, notify: Notify, cuda: bool = True, retry: bool = False) -> None:
    """For CUDA where it can be, and else for the CPU. `retry` repeats a CUDA build that failed before."""
    with pip_runner.exclusive(report):
        machine = read_machine()
        installed = _llama_is_installed()
        has_gpu_build = installed and bool(_llama_backends() - {"cpu", "blas"})
        wants_cuda = cuda and bool(machine.cards.gpus) and not has_gpu_build
        if not installed and not machine.has_cxx:
            raise Problem(
                "llama.cpp is compiled on installation, and there is no C++ compiler. Install g++ "
                "(build-essential on Debian and Ubuntu)."
            )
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


def upgrade_llama(report: Report, notify: Notify) -> None:
    """Rebuilds an installed llama.cpp for CUDA where it can, and adds what an interrupted build left out."""
    if installed_version(_LLAMA):
        install_llama(report, notify)


def install_engine(
    engine: EngineName | None, report: Report, notify: Notify, cuda: bool = True, retry: bool = False
) -> EngineName:
    """That engine; or, given None, ExLlamaV2 where it can run and llama.cpp elsewhere. Returns which."""
    if engine != "llamacpp":
        why_not = _exllama_failure(report)
        if why_not is None:
            return "exllamav2"
        if engine == "exllamav2":
            raise Problem(why_not)
        notify(f"The engine is llama.cpp. {why_not}")
    install_llama(report, notify, cuda, retry)
    return "llamacpp"


def _exllama_failure(report: Report) -> str | None:
    """Installs ExLlamaV2 and tries it in a process of its own. Returns why it cannot run, if so."""
    try:
        installed = install_exllama(report)
    except InstallFailed as failure:
        return str(failure)
    if not installed and not Path("/dev/kfd").exists():
        return "ExLlamaV2 cannot run: {}. {}".format(*routes.why_no_route(read_machine()))
    report("Trying ExLlamaV2")
    check = check_exllama()
    return None if check.ok else f"ExLlamaV2 cannot run: {check.detail}. {check.fix}"
