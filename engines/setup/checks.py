"""The checks behind `doctor`. Engines are tried in processes of their own, as a worker would."""

import json
import os
import platform
import shutil
import subprocess
from collections import Counter
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from msgspec import Struct

from gputop_llm.core.units import counted, decimal
from gputop_llm.engines.choice import has_llama
from gputop_llm.engines.process.client import python_command
from gputop_llm.engines.process.failures import explain_exit
from gputop_llm.engines.setup.installing import doctor_command, extra_command
from gputop_llm.models.storage import cache_dir
from gputop_llm.sensors.nvidia.nvml import Nvml

_LOW_DISK_BYTES = 2 * 10**9
_TIMEOUT_S = 180
_TRY_EXLLAMA = "from gputop_llm.engines.exllamav2.environment import obstacle; answer = obstacle()"
_TRY_LLAMA = (
    "import llama_cpp as l; l.llama_backend_init(); answer = [l.__version__, l.llama_supports_gpu_offload()]"
)


class Check(Struct, frozen=True):
    name: str
    ok: bool
    detail: str
    fix: str | None = None


def _answer(code: str) -> tuple[list[str] | None, str | None]:
    """The value that `code` leaves in `answer`, or why it failed."""
    command = python_command(f"{code}; import json; print(); print(json.dumps(answer))")
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S, check=False
        )
    except subprocess.TimeoutExpired:
        return None, f"no answer in {_TIMEOUT_S} s; the driver may be hanging"
    if done.returncode == 0:
        return json.loads(done.stdout.splitlines()[-1]), None
    last_line = done.stderr.strip().rpartition("\n")[2]
    return None, last_line if done.returncode > 0 else explain_exit(done.returncode, done.stderr)


def check_exllama() -> Check:
    obstacle, failure = _answer(_TRY_EXLLAMA)
    if failure:
        return Check("ExLlamaV2", False, failure, "Reinstall torch.")
    if obstacle:
        return Check("ExLlamaV2", False, *obstacle)
    kernels = "prebuilt kernels" if find_spec("exllamav2_ext") else "kernels compile on first use"
    attention = (
        "flash-attn is installed" if find_spec("flash_attn") else "no flash-attn, so attention is unpaged"
    )
    return Check(
        "ExLlamaV2", True, f"{version('exllamav2')} with torch {version('torch')}; {kernels}; {attention}"
    )


def _llama() -> Check:
    if not has_llama():
        return Check("llama.cpp", False, "not installed", f"Run `{extra_command('llama')}`.")
    answer, failure = _answer(_TRY_LLAMA)
    rebuild = extra_command("llama", rebuild=True)
    if answer is None:
        return Check("llama.cpp", False, failure or "", f"Run `{rebuild}`.")
    if answer[1]:
        return Check("llama.cpp", True, f"llama-cpp-python {answer[0]}, on the GPU")
    with Nvml() as nvml:
        has_gpu = bool(nvml.read())
    for_cuda = doctor_command("--install", "--engine", "llamacpp")
    fix = f"For the GPU, with a CUDA toolkit of version 12 or newer, run `{for_cuda}`." if has_gpu else None
    return Check("llama.cpp", True, f"llama-cpp-python {answer[0]}, on the CPU", fix)


def check_engines() -> list[Check]:
    return [check_exllama(), _llama()]


def _driver() -> Check:
    with Nvml() as nvml:
        gpus, driver = [gpu for gpu in nvml.read() if gpu.mig_slice is None], nvml.driver_version()
    if nvml.no_gpu_reason:
        return Check("GPUs", False, f"{nvml.no_gpu_reason}; models run on the CPU")
    if faulty := next((gpu for gpu in gpus if gpu.fault), None):
        return Check("GPUs", False, f"of {counted(len(gpus), 'GPU')}, number {faulty.index}: {faulty.fault}")
    names = ", ".join(f"{count} x {name}" for name, count in Counter(gpu.short_name for gpu in gpus).items())
    return Check("GPUs", True, f"{names}; driver {driver}")


def _folder(name: str, path: Path, variable: str) -> Check:
    existing = next(folder for folder in (path, *path.parents) if folder.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        return Check(name, False, f"{path} is not writable", f"Set {variable} to a folder that is.")
    free = shutil.disk_usage(existing).free
    fix = f"Free some space, or set {variable} to a larger disk." if free < _LOW_DISK_BYTES else None
    return Check(name, fix is None, f"{path}, {decimal(free, 'B')} free", fix)


def check_machine() -> list[Check]:
    from huggingface_hub import constants

    return [
        Check("gputop-llm", True, f"{version('gputop-llm')} on Python {platform.python_version()}"),
        _driver(),
        _folder("downloads", Path(constants.HF_HUB_CACHE), "HF_HOME"),
        _folder("cache", cache_dir(), "XDG_CACHE_HOME"),
    ]
