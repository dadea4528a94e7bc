"""Finding nvcc and ninja, and setting what torch needs to compile with them."""

import os
import re
import shutil
import subprocess
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil

# The largest unit needs about this much RAM to compile.
_BYTES_PER_JOB = 3 * 2**30


class Nvcc(NamedTuple):
    home: Path
    version: tuple[int, int]


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=False)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout + done.stderr


def find_nvcc() -> Nvcc | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    program = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    release = re.search(r"release (\d+)\.(\d+)", _output(program, "--version"))
    if not release:
        return None
    root = Path(home) if home else Path(program).resolve().parents[1]
    if not home and not (root / "include/cuda_runtime.h").exists():
        # The nvcc on PATH is a wrapper script; the real one knows where it lives.
        top = re.search(r"^#\$ TOP=(.+)$", _output(program, "--dryrun", "-E", "none.cu"), re.MULTILINE)
        root = Path(top[1]).resolve() if top else root
    return Nvcc(root, (int(release[1]), int(release[2])))


def _extend(variable: str, folders: list[str]) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [os.environ.get(variable), *folders]))


def put_ninja_on_path() -> bool:
    """pip installs it beside Python, which is not on PATH unless the environment was activated."""
    if not shutil.which("ninja"):
        _extend("PATH", [sysconfig.get_path("scripts")])
    return shutil.which("ninja") is not None


def prepare(torch_version: str) -> None:
    """Must run before torch.utils.cpp_extension is imported, which reads CUDA_HOME once."""
    put_ninja_on_path()
    jobs = min(os.cpu_count() or 1, psutil.virtual_memory().available // _BYTES_PER_JOB)
    os.environ.setdefault("MAX_JOBS", str(max(1, jobs)))
    nvcc = find_nvcc()
    if nvcc is None:
        return
    os.environ["CUDA_HOME"] = str(nvcc.home)
    wheels = find_spec("nvidia")
    if wheels and not (nvcc.home / "include/cusparse.h").exists():
        # A slim toolkit lacks the math libraries' headers, but torch's own CUDA wheels carry them.
        roots = map(Path, wheels.submodule_search_locations or ())
        _extend(
            "CPLUS_INCLUDE_PATH", [str(folder) for root in roots for folder in sorted(root.glob("*/include"))]
        )
    if nvcc.version >= (13, 3) and torch_version.startswith("2.11"):
        # Reported in exllamav3 PR 360: this nvcc rejects these headers as C++17.
        os.environ.setdefault("NVCC_APPEND_FLAGS", "-std=c++20")
