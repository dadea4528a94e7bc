"""Watching over the compilation of ExLlamaV2's extension."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from gputop_llm.core.errors import Problem
from gputop_llm.engines.setup.installing import doctor_command, install_command
from gputop_llm.models.storage import Report, cache_dir, locked

UNITS = 47
_POLL_S = 0.5
_REMEDIES = {
    r"(cusparse|cublas\w*|cusolver\w*)\.h: No such file": "Install CUDA's math libraries with their headers.",
    r"Python\.h: No such file": "Install Python's headers (python3-dev).",
    r"cannot find -lcudart": "This toolkit lacks libcudart.so: unset CUDA_HOME to use pip's, or complete it.",
    r"(c\+\+|g\+\+|gcc): (not found|No such file)|'cc1plus'": "Install g++.",
    r"Unsupported gpu architecture": "This nvcc cannot target this GPU: use a toolkit that can.",
    r"unsupported GNU version": "This gcc is too new for this nvcc: point CC and CXX at an older one.",
    r"No space left on device": "Free some disk space, or set TORCH_EXTENSIONS_DIR to another disk.",
    r"Killed": "The compiler ran out of RAM: set MAX_JOBS=1.",
    r"Ninja is required": f"Run `{install_command('ninja')}`.",
    r"CUDA_HOME": f"Run `{doctor_command('--install')}`, or install the CUDA toolkit and set CUDA_HOME.",
    r"list index out of range": "Make a GPU visible, or set TORCH_CUDA_ARCH_LIST.",
    r"undefined symbol": "It was built for another torch: delete that folder.",
}


def _ninja_runs_in(folder: Path) -> bool:
    processes = psutil.process_iter(["name", "cwd"])
    return any(p.info["name"] == "ninja" and p.info["cwd"] == str(folder.resolve()) for p in processes)


def _explain(error: Exception, folder: Path) -> Problem:
    text = str(error)
    remedy = next((fix for sign, fix in _REMEDIES.items() if re.search(sign, text)), "See the log.")
    first_error = next((line for line in text.splitlines() if "error:" in line), text.partition("\n")[0])
    return Problem(f"ExLlamaV2's extension did not build in {folder}: {first_error.strip()[-200:]}. {remedy}")


@contextmanager
def building(flavour: str, report: Report) -> Iterator[None]:
    """`flavour` names the torch and Python: torch's own folder name leaves the torch version out."""
    root = os.environ.setdefault("TORCH_EXTENSIONS_DIR", str(cache_dir() / "extensions" / flavour))
    folder = Path(root) / "exllamav2_ext"
    finished = threading.Event()

    def watch() -> None:
        while not finished.wait(_POLL_S):
            compiled = sum(1 for _ in folder.glob("*.o"))
            if compiled < UNITS:
                report("Compiling ExLlamaV2's kernels, once; this takes minutes", compiled, UNITS)
            else:
                report("Loading ExLlamaV2's kernels")

    with locked(folder, report):
        # Some versions of torch wait forever on the lock of a build that was killed.
        if (folder / "lock").exists() and not _ninja_runs_in(folder):
            (folder / "lock").unlink(missing_ok=True)
        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        except Exception as error:
            raise _explain(error, folder) from error
        finally:
            finished.set()
            watcher.join()
