"""Finding nvcc, a C++ compiler and ninja, and setting what torch needs to compile with them."""

import contextlib
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil

from gputop_llm.models.storage import cache_dir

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


def _release(program: str | Path) -> tuple[int, int] | None:
    release = re.search(r"release (\d+)\.(\d+)", _output(str(program), "--version"))
    return (int(release[1]), int(release[2])) if release else None


def _named_home() -> str | None:
    return os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")


def system_nvcc() -> Nvcc | None:
    """The toolkit that CUDA_HOME names, or else the one on PATH or in its usual place."""
    home = _named_home()
    program = f"{home}/bin/nvcc" if home else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    release = _release(program)
    if not release:
        return None
    root = Path(home) if home else Path(program).resolve().parents[1]
    if not home and not (root / "include/cuda_runtime.h").exists():
        # The nvcc on PATH is a wrapper script; the real one knows where it lives.
        top = re.search(r"^#\$ TOP=(.+)$", _output(program, "--dryrun", "-E", "none.cu"), re.MULTILINE)
        root = Path(top[1]).resolve() if top else root
    return Nvcc(root, release)


def _nvidia_wheel_folders() -> list[Path]:
    """Where NVIDIA's wheels unpack: `nvidia/cu13` for CUDA 13, and a folder a library before it."""
    wheels = find_spec("nvidia")
    roots = wheels.submodule_search_locations if wheels else None
    return [folder for root in roots or () for folder in sorted(Path(root).glob("*/"))]


def pip_nvcc() -> Nvcc | None:
    """The compiler that `cuda-toolkit[nvcc,cccl]` puts beside torch's own CUDA libraries."""
    for folder in _nvidia_wheel_folders():
        if (folder / "bin/nvcc").exists() and (release := _release(folder / "bin/nvcc")):
            return Nvcc(folder, release)
    return None


def find_nvcc(cuda_major: int | None = None) -> Nvcc | None:
    """The best nvcc of that CUDA version, or failing that any, so that the mismatch can be named.

    pip's has exactly torch's version, so only a toolkit that the user named comes before it.
    """
    in_order = [system_nvcc(), pip_nvcc()] if _named_home() else [pip_nvcc(), system_nvcc()]
    found = [nvcc for nvcc in in_order if nvcc]
    matching = [nvcc for nvcc in found if nvcc.version[0] == cuda_major]
    return next(iter(matching or found), None)


def has_cxx() -> bool:
    words = shlex.split(os.environ.get("CXX") or "c++")
    return any(shutil.which(word) for word in words[:1])


def has_python_headers() -> bool:
    return Path(sysconfig.get_path("include"), "Python.h").exists()


def parallel_jobs() -> int:
    """As many compilers as this process has cores and free RAM for."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(cores, psutil.virtual_memory().available // _BYTES_PER_JOB))


def _extend(variable: str, folders: list[str]) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [os.environ.get(variable), *folders]))


def put_ninja_on_path() -> bool:
    """pip installs it beside Python, which is not on PATH unless the environment was activated."""
    if not shutil.which("ninja"):
        _extend("PATH", [sysconfig.get_path("scripts")])
    return shutil.which("ninja") is not None


def _link_runtime(nvcc: Nvcc) -> Path | None:
    """A folder with the `libcudart.so` that the linker asks for: the wheel has only `libcudart.so.13`."""
    runtime = nvcc.home / f"lib/libcudart.so.{nvcc.version[0]}"
    if not runtime.exists() or runtime.with_name("libcudart.so").exists():
        return None
    # Several environments share the cache, so each toolkit gets a folder of its own.
    folder = cache_dir() / "cuda-links" / hashlib.sha256(bytes(runtime)).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        (folder / "libcudart.so").symlink_to(runtime)
    return folder


def prepare(torch_version: str, cuda_major: int | None = None) -> None:
    """Must run before torch.utils.cpp_extension is imported, which reads CUDA_HOME once."""
    put_ninja_on_path()
    os.environ.setdefault("MAX_JOBS", str(parallel_jobs()))
    nvcc = find_nvcc(cuda_major)
    if nvcc is None:
        return
    os.environ["CUDA_HOME"] = str(nvcc.home)
    if links := _link_runtime(nvcc):
        _extend("LIBRARY_PATH", [str(links)])
    if not (nvcc.home / "include/cusparse.h").exists():
        # A slim toolkit lacks the math libraries' headers, but torch's own CUDA wheels carry them.
        headers = [folder / "include" for folder in _nvidia_wheel_folders()]
        _extend("CPLUS_INCLUDE_PATH", [str(folder) for folder in headers if folder.is_dir()])
    if nvcc.version >= (13, 3) and torch_version.startswith("2.11"):
        # Reported in exllamav3 PR 360: this nvcc rejects these headers as C++17.
        os.environ.setdefault("NVCC_APPEND_FLAGS", "-std=c++20")
