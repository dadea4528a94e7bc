"""The checks behind `doctor`. Engines are tried in processes of their own, as a worker would."""

import json
import os
import platform
import shutil
import subprocess
from collections import Counter
from importlib.metadata import version
from pathlib import Path

from gputop_llm.core.engines import ENGINES
from gputop_llm.core.units import counted, decimal
from gputop_llm.engines.plugin import Check, plugin_of
from gputop_llm.engines.process.client import python_command
from gputop_llm.engines.process.failures import explain_exit
from gputop_llm.models.storage import cache_dir
from gputop_llm.sensors.machine_gpus import MachineGpus
from gputop_llm.sensors.sm_routes import sm_routes

_LOW_DISK_BYTES = 2 * 10**9
_TIMEOUT_S = 180


def answer_of(code: str) -> tuple[list[str] | None, str | None]:
    """Run `code` in a new process. Returns the value that it leaves in `answer`, or why it failed."""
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


def check_engines() -> list[Check]:
    return [plugin_of(engine).check() for engine in ENGINES.values()]


def _driver() -> Check:
    with MachineGpus() as machine:
        gpus, driver = [gpu for gpu in machine.read() if gpu.mig_slice is None], machine.driver_version()
    if machine.no_gpu_reason:
        return Check("GPUs", False, f"{machine.no_gpu_reason}; models run on the CPU")
    if faulty := next((gpu for gpu in gpus if gpu.fault), None):
        return Check("GPUs", False, f"of {counted(len(gpus), 'GPU')}, number {faulty.index}: {faulty.fault}")
    names = ", ".join(f"{count} x {name}" for name, count in Counter(gpu.short_name for gpu in gpus).items())
    return Check("GPUs", True, f"{names}; driver {driver}" if driver else names)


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
        *(Check("SM activity", True, route.detail, route.fix) for route in sm_routes()),
        _folder("downloads", Path(constants.HF_HUB_CACHE), "HF_HOME"),
        _folder("cache", cache_dir(), "XDG_CACHE_HOME"),
    ]
