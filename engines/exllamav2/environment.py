"""Whether ExLlamaV2 can run here, and importing it.

Its import compiles a CUDA extension and fails with whatever torch raised, so the checks come first.
"""

import importlib
import os
import sys
from collections.abc import Callable
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import NamedTuple

from gputop_llm.core.errors import Problem
from gputop_llm.engines.exllamav2 import toolchain
from gputop_llm.engines.exllamav2.build import building
from gputop_llm.engines.installing import extra_command, install_command
from gputop_llm.models.storage import Report

VERSION = "0.3.2"
_OPTIONAL_ATTENTION = {"flash_attn": "EXLLAMA_NO_FLASH_ATTN", "xformers.ops": "EXLLAMA_NO_XFORMERS"}


class Obstacle(NamedTuple):
    cause: str
    remedy: str


def _package_obstacle() -> Obstacle | None:
    install = f"Run `{extra_command('exllama')}`."
    try:
        installed = version("exllamav2").partition("+")[0]
    except PackageNotFoundError:
        return Obstacle("exllamav2 is not installed", install)
    if installed != VERSION:
        return Obstacle(f"exllamav2 is {installed}, and the adapter is written for {VERSION}", install)
    for module in ("torch", "tokenizers", "setuptools", "PIL"):
        if not find_spec(module):
            return Obstacle(f"{module} is not installed", install)
    if not version("tokenizers").startswith("0."):
        return Obstacle(
            f"it does not work with tokenizers {version('tokenizers')}",
            f"Run `{install_command('tokenizers<1')}`.",
        )
    return None


def obstacle() -> Obstacle | None:
    """Imports torch, so it belongs in a worker."""
    if missing := _package_obstacle():
        return missing
    try:
        import torch
    except Exception as error:
        return Obstacle(f"torch does not import ({error})", "Reinstall torch.")
    if not (torch.version.cuda or torch.version.hip):
        return Obstacle(f"torch {torch.__version__} is a CPU-only build", "Install a CUDA build of torch.")
    if not torch.cuda.is_available():
        return Obstacle(
            "torch sees no GPU",
            f"Check CUDA_VISIBLE_DEVICES, and that the driver is new enough for CUDA {torch.version.cuda}.",
        )
    if find_spec("exllamav2_ext") or torch.version.hip:
        return None
    nvcc = toolchain.find_nvcc()
    if nvcc is None:
        return Obstacle(
            "its extension must be compiled, and there is no nvcc",
            f"Install the CUDA {torch.version.cuda} toolkit and set CUDA_HOME, or install a prebuilt wheel.",
        )
    if nvcc.version[0] != int(torch.version.cuda.partition(".")[0]):
        return Obstacle(
            f"nvcc is CUDA {nvcc.version[0]} and torch was built for CUDA {torch.version.cuda}",
            "Point CUDA_HOME at a matching toolkit, or install a torch built for this one.",
        )
    if not toolchain.put_ninja_on_path():
        return Obstacle(
            "its extension must be compiled, and there is no ninja", f"Run `{install_command('ninja')}`."
        )
    return None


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
                "Install "
                f"the wheel made for this torch, CUDA and Python, or plain exllamav2=={VERSION}, which "
                "compiles itself."
            ) from error
        importlib.import_module("exllamav2")
        return
    toolchain.prepare(torch.__version__)
    with building(f"torch{torch.__version__}-py{sys.version_info[0]}{sys.version_info[1]}", report):
        importlib.import_module("exllamav2")
