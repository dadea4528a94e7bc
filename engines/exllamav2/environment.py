"""Whether ExLlamaV2 can run here, and importing it.

Its import compiles a CUDA extension and fails with whatever torch raised, so the checks come first.
"""

import importlib
import os
import re
import sys
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec

from gputop_llm.core.errors import Problem
from gputop_llm.engines.exllamav2 import routes
from gputop_llm.engines.exllamav2.build import building
from gputop_llm.engines.plugin import Obstacle
from gputop_llm.engines.setup import toolchain
from gputop_llm.engines.setup.installing import doctor_command, extra_command, install_command
from gputop_llm.engines.setup.machine import installed_torch, read_machine
from gputop_llm.models.storage import Report

VERSION = routes.VERSION
_OPTIONAL_ATTENTION = {"flash_attn": "EXLLAMA_NO_FLASH_ATTN", "xformers.ops": "EXLLAMA_NO_XFORMERS"}


def _major(cuda: str | None) -> int | None:
    return int(cuda.partition(".")[0]) if cuda else None


def _way_out(without_gpu: str) -> str:
    """The install command that suits this driver and these cards, or else what stands in its way."""
    machine = read_machine()
    if not machine.cards.gpus:
        return without_gpu
    if ways := routes.routes(machine):
        return f"Run `{install_command(*ways[0].packages)}`."
    cause, remedy = routes.why_no_route(machine)
    return f"It cannot be installed as things are: {cause}. {remedy}"


def package_obstacle() -> Obstacle | None:
    """What is wrong with the installed packages. It imports none of them."""

    def missing(cause: str) -> Obstacle:
        return Obstacle(cause, _way_out(f"Run `{extra_command('exllama')}`."))

    try:
        installed, tokenizers = version("exllamav2").partition("+")[0], version("tokenizers")
    except PackageNotFoundError as error:
        return missing(f"{error.name} is not installed")
    if installed != VERSION:
        return missing(f"exllamav2 is {installed}, and the adapter is written for {VERSION}")
    for module in ("torch", "tokenizers", "setuptools", "PIL"):
        if not find_spec(module):
            return missing(f"{module} is not installed")
    if not tokenizers.startswith("0."):
        return Obstacle(
            f"it does not work with tokenizers {tokenizers}",
            f"Run `{install_command('tokenizers<1')}`.",
        )
    return None


def _unseen_gpu(torch_version: str, cuda: str | None) -> Obstacle:
    machine = read_machine()
    if machine.cards.driver_cuda and cuda and machine.cards.driver_cuda[0] < int(cuda.partition(".")[0]):
        return Obstacle(
            f"the driver is too old for torch {torch_version}, built for CUDA {cuda}", _way_out("")
        )
    return Obstacle(
        "torch sees no GPU", f"Check CUDA_VISIBLE_DEVICES, and that the driver is new enough for CUDA {cuda}."
    )


def _card_obstacle() -> Obstacle | None:
    """torch lists a card that it has no kernels for, and fails only at the first call."""
    import torch

    installed = installed_torch()
    if not installed or not installed.cuda:
        return None
    built_for = [int(re.sub(r"\D", "", name)) for name in torch.cuda.get_arch_list()]
    oldest = max(routes.OLDEST_CARD, divmod(min(built_for, default=0), 10))
    for index in range(torch.cuda.device_count()):
        if torch.cuda.get_device_capability(index) < oldest:
            return Obstacle(
                f"the {torch.cuda.get_device_name(index)} is too old for it with torch {torch.__version__}",
                f"{_way_out('')} Or leave that card out of CUDA_VISIBLE_DEVICES.".strip(),
            )
    return None


def _compiler_obstacle(cuda: str) -> Obstacle | None:
    must = "its extension must be compiled, and"
    nvcc = toolchain.find_nvcc(_major(cuda))
    if nvcc is None or nvcc.version[0] != _major(cuda):
        mismatch = nvcc and f"nvcc is CUDA {nvcc.version[0]} and torch was built for CUDA {cuda}"
        remedy = _way_out(f"Install the CUDA {cuda} toolkit and set CUDA_HOME.")
        return Obstacle(mismatch or f"{must} there is no nvcc", remedy)
    without_root = f"Without root, `{doctor_command('--install')}` looks for a prebuilt wheel."
    if not toolchain.has_cxx():
        return Obstacle(f"{must} there is no C++ compiler", f"Install g++. {without_root}")
    if not toolchain.has_python_headers():
        return Obstacle(f"{must} Python's headers are missing", f"Install python3-dev. {without_root}")
    if not toolchain.put_ninja_on_path():
        return Obstacle(f"{must} there is no ninja", f"Run `{install_command('ninja')}`.")
    return None


def obstacle() -> Obstacle | None:
    """Imports torch, so it belongs in a worker."""
    if missing := package_obstacle():
        return missing
    try:
        import torch
    except Exception as error:
        return Obstacle(f"torch does not import ({error})", "Reinstall torch.")
    cuda = torch.version.cuda
    if not (cuda or torch.version.hip):
        cause = f"torch {torch.__version__} is a CPU-only build"
        return Obstacle(cause, _way_out("Install a CUDA build of torch."))
    if not torch.cuda.is_available():
        return _unseen_gpu(torch.__version__, cuda)
    if too_old := _card_obstacle():
        return too_old
    if find_spec("exllamav2_ext") or torch.version.hip:
        return None
    return _compiler_obstacle(cuda)


def import_library(report: Report, notify: Callable[[str], None]) -> None:
    report("Starting ExLlamaV2")
    import torch

    for module, switch in _OPTIONAL_ATTENTION.items():
        if switch not in os.environ and find_spec(module.partition(".")[0]):
            try:
                importlib.import_module(module)
            except Exception as error:
                os.environ[switch] = "1"
                notify(
                    f"{module} is installed but broken, so it is not used. Reinstall it for this torch. "
                    f"({error})"
                )

    if find_spec("exllamav2_ext"):
        try:
            importlib.import_module("exllamav2_ext")
        except ImportError as error:
            raise Problem(
                f"ExLlamaV2's prebuilt extension does not load with torch {torch.__version__} ({error}). "
                + _way_out("Install the wheel made for this torch, CUDA and Python.")
            ) from error
        importlib.import_module("exllamav2")
        return
    toolchain.prepare(torch.__version__, _major(torch.version.cuda))
    with building(f"torch{torch.__version__}-py{sys.version_info[0]}{sys.version_info[1]}", report):
        importlib.import_module("exllamav2")
