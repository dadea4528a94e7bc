"""Builds .venv for `make`: picks the engine that this machine can run, and installs only what is missing.

Usage: install.py run | llama | dev. It needs nothing but the standard library.
"""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = str(VENV / "bin/python")
PACKAGES = ("cli", "core", "engines", "models", "sensors", "tui")
# Any recent torch passes the tests, which need no GPU. This is the one they are checked with.
TEST_TORCH = "torch==2.13.0"


def say(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    except OSError:
        return ""
    return done.stdout if done.returncode == 0 else ""


def nvcc_major() -> int | None:
    home = os.environ.get("CUDA_HOME")
    nvcc = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    release = re.search(r"release (\d+)", output(nvcc, "--version"))
    return int(release[1]) if release else None


def pip_install(title: str, *arguments: str, env: dict[str, str] | None = None) -> None:
    """Runs pip behind one line of progress, and shows its output only if it fails."""
    say(title)
    command = [PYTHON, "-m", "pip", "install", "--verbose", "--disable-pip-version-check", *arguments]
    started, lines = time.monotonic(), []
    with subprocess.Popen(
        command, cwd=ROOT, env=os.environ | (env or {}), stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
        text=True, errors="replace",
    ) as pip:  # fmt: skip
        for line in pip.stdout or ():
            lines.append(line)
            step = re.match(
                r"\s*(\[\d+/\d+\]|\[ *\d+%\]|Collecting \S+|Downloading \S+|Installing collected)", line
            )
            if step and sys.stderr.isatty():
                doing = f"compiling {step[1]}" if step[1].startswith("[") else step[1]
                say(f"\r  {time.monotonic() - started:4.0f} s  {doing[:65]}\x1b[K", end="")
    if sys.stderr.isatty():
        say("\r\x1b[K", end="")
    if pip.returncode:
        sys.exit(
            "".join(line[:300] for line in lines[-30:])
            + "\nThe installation failed; pip's last lines are above."
        )


class Stamp:
    """Remembers the inputs that a step last succeeded with."""

    def __init__(self, step: str, *inputs: object) -> None:
        self._file = VENV / f"{step}.stamp"
        text = repr((inputs, str(ROOT), (ROOT / "pyproject.toml").read_text()))
        self._digest = hashlib.sha256(text.encode()).hexdigest()

    @property
    def fresh(self) -> bool:
        return self._file.exists() and self._file.read_text() == self._digest

    def renew(self) -> None:
        self._file.write_text(self._digest)


def install_project(title: str, extras: str, *also: str, env: dict[str, str] | None = None) -> None:
    # A strict editable install is a tree of links, which mypy can follow. It lists every file by name.
    sources = (path for name in PACKAGES for path in (ROOT / name).rglob("*"))
    files = sorted(str(path) for path in sources if path.suffix in (".py", ".tcss", ".csv", ".txt"))
    stamp = Stamp(extras, *also) if extras else Stamp("base", files)
    if not stamp.fresh or not any(ROOT.glob("build/__editable__*")):
        target = f".[{extras}]" if extras else "."
        pip_install(title, "--editable", target, "--config-settings", "editable_mode=strict", *also, env=env)
        # An editable install compiles nothing, and under PYTHONDONTWRITEBYTECODE every start would.
        output(PYTHON, "-m", "compileall", "-q", str(ROOT / "build"))
        stamp.renew()


def install_llama(cuda: bool) -> None:
    if not any(map(shutil.which, (os.environ.get("CXX", "c++"), "g++", "clang++"))):
        sys.exit(
            "llama.cpp is compiled on installation, and there is no C++ compiler. Install build-essential."
        )
    flags = ["-DLLAVA_BUILD=OFF", f'-DCMAKE_PROJECT_llama_cpp_INCLUDE="{ROOT}/scripts/llama-lean.cmake"']
    flags += ["-DGGML_CUDA=on"] if cuda else []
    env = {
        "CMAKE_ARGS": " ".join([*flags, os.environ.get("CMAKE_ARGS", "")]),
        "CMAKE_BUILD_PARALLEL_LEVEL": os.environ.get(
            "CMAKE_BUILD_PARALLEL_LEVEL", str(min(os.cpu_count() or 1, 32))
        ),
    }
    install_project("Installing llama.cpp; the first time, it compiles for a few minutes", "llama", env=env)


def exllama_obstacle(has_gpu: bool, nvcc: int | None) -> str | None:
    """Installs ExLlamaV2 if it stands a chance here, then asks the program itself."""
    if not has_gpu:
        return "no NVIDIA GPU answers"
    if nvcc is None or nvcc < 12:
        return "ExLlamaV2 compiles its kernels, and there is no nvcc of CUDA 12 or newer"
    # torch on PyPI is built for CUDA 13 from 2.11 on, and must match nvcc.
    install_project(
        "Installing ExLlamaV2 and torch (several GB)",
        "exllama",
        "torch<2.11" if nvcc == 12 else "torch>=2.11",
    )
    verified = Stamp("verified", nvcc)
    if verified.fresh:
        return None
    report = subprocess.run(
        [PYTHON, "-m", "gputop_llm.cli", "doctor", "--json"], capture_output=True, check=False
    )
    check = next(check for check in json.loads(report.stdout)["checks"] if check["name"] == "ExLlamaV2")
    if not check["ok"]:
        return f"ExLlamaV2 cannot run: {check['detail']}"
    verified.renew()
    return None


def main(purpose: str) -> None:
    if (
        not (VENV / "bin/pip").exists()
        and subprocess.run([sys.executable, "-m", "venv", VENV], check=False).returncode
    ):
        sys.exit("Could not make a virtual environment. On Debian and Ubuntu, install python3-venv.")
    if not (stamp := Stamp("pip")).fresh:
        pip_install("Updating pip", "pip>=24")
        stamp.renew()
    install_project("Installing gputop-llm", "")
    has_gpu, nvcc = "GPU " in output("nvidia-smi", "-L"), nvcc_major()
    if purpose == "dev":
        if not any(VENV.glob("lib/*/site-packages/torch")):
            pip_install("Installing torch for the tests", TEST_TORCH)
        install_project("Installing the test tools and ExLlamaV2", "dev,exllama")
        install_llama(cuda=False)
    elif purpose == "llama":
        install_llama(cuda=has_gpu and nvcc is not None)
    elif obstacle := exllama_obstacle(has_gpu, nvcc):
        say(f"Engine: llama.cpp, because {obstacle}.")
        install_llama(cuda=has_gpu and nvcc is not None)
    else:
        say("Engine: ExLlamaV2, because this machine has an NVIDIA GPU and the CUDA toolkit.")


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except KeyboardInterrupt:
        sys.exit(130)
