"""What decides how an engine can be installed here: the cards, the driver, the compilers and torch.

Reading it imports neither torch nor an engine, so they can still be installed or replaced afterwards.
"""

import os
import platform
import re
import sys
from importlib.metadata import PackageNotFoundError, distribution, version
from pathlib import Path
from typing import NamedTuple

from gputop_llm.core.readings import Gpu
from gputop_llm.engines.setup import toolchain
from gputop_llm.sensors.nvidia.calls import Calls
from gputop_llm.sensors.nvidia.nvml import Nvml

Version = tuple[int, int]
# CUDA 13 dropped Maxwell, Pascal and Volta.
OLDEST_CARD_OF_CUDA_13 = (7, 5)


class Cards(NamedTuple):
    gpus: tuple[Gpu, ...] = ()
    """Those that CUDA may use."""
    capabilities: tuple[Version, ...] = ()
    driver_cuda: Version | None = None
    """The newest CUDA that the driver runs: 13.0 from driver 580, and 12.0 from 525."""

    def run_cuda(self, major: int) -> bool:
        """Whether the driver and every card run code of that CUDA version."""
        if self.driver_cuda is None or self.driver_cuda[0] < major:
            return False
        return major < 13 or all(card >= OLDEST_CARD_OF_CUDA_13 for card in self.capabilities)


class Torch(NamedTuple):
    version: str
    """As pip knows it, such as `2.9.0` or `2.9.0+cpu`."""
    cuda: Version | None


class Machine(NamedTuple):
    cards: Cards
    python: Version
    processor: str
    has_cxx: bool
    has_python_headers: bool
    system_nvcc: toolchain.Nvcc | None = None
    pip_nvcc: toolchain.Nvcc | None = None
    torch: Torch | None = None
    exllamav2: str | None = None
    """The installed version. That of a prebuilt wheel has a suffix: `0.3.2+cu128.torch2.9.0`."""


def _visible(gpus: tuple[Gpu, ...]) -> tuple[Gpu, ...]:
    """The working cards and MIG slices that CUDA_VISIBLE_DEVICES leaves."""
    working = [gpu for gpu in gpus if not gpu.fault and (gpu.mig_slice is not None or not gpu.mig_enabled)]
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return tuple(working)
    names = tuple(name.strip() for name in setting.split(",") if name.strip())
    return tuple(gpu for gpu in working if str(gpu.index) in names or (gpu.uuid or "").startswith(names))


def read_cards() -> Cards:
    with Nvml() as nvml:
        gpus = _visible(nvml.read())
        if not gpus:
            return Cards()
        call = Calls()
        handles = [call("DeviceGetHandleByIndex", gpu.index) for gpu in gpus]
        capabilities = [call("DeviceGetCudaComputeCapability", handle) for handle in handles if handle]
        cuda = call("SystemGetCudaDriverVersion")
    driver_cuda = (cuda // 1000, cuda % 1000 // 10) if cuda else None
    return Cards(gpus, tuple(filter(None, capabilities)), driver_cuda)


def installed_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def installed_torch() -> Torch | None:
    try:
        package = distribution("torch")
        about = Path(str(package.locate_file("torch/version.py"))).read_text()
    except (PackageNotFoundError, OSError):
        return None
    cuda = re.search(r"^cuda\b.*= *['\"](\d+)\.(\d+)", about, re.MULTILINE)
    return Torch(package.version, (int(cuda[1]), int(cuda[2])) if cuda else None)


def read_machine() -> Machine:
    return Machine(
        cards=read_cards(),
        python=sys.version_info[:2],
        processor=platform.machine(),
        has_cxx=toolchain.has_cxx(),
        has_python_headers=toolchain.has_python_headers(),
        system_nvcc=toolchain.system_nvcc(),
        pip_nvcc=toolchain.pip_nvcc(),
        torch=installed_torch(),
        exllamav2=installed_version("exllamav2"),
    )
