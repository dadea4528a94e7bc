"""Saying why llama.cpp runs a model on the CPU of a machine that has a GPU."""

import os
from importlib.util import find_spec
from pathlib import Path

from gputop_llm.engines.setup.installing import doctor_command


def _built_for_cuda() -> bool:
    """From its files: llama.cpp itself gives the same answer for no CUDA backend and for no device."""
    package = find_spec("llama_cpp")
    if package is None or package.origin is None:
        return False
    folder = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(package.origin).with_name("lib"))
    return any(folder.glob("libggml-cuda*"))


def why_on_cpu(gpu_name: str) -> str:
    """The cause and the fix."""
    opening = f"This model runs on the CPU, not on the {gpu_name}"
    if _built_for_cuda():
        return (
            f"{opening}: CUDA gave llama.cpp no device. Check CUDA_VISIBLE_DEVICES, and that the driver is "
            "new enough for the CUDA that llama.cpp was built with."
        )
    return (
        f"{opening}: llama.cpp was built without CUDA. To rebuild it, run "
        f"`{doctor_command('--install', '--engine', 'llamacpp')}`."
    )
