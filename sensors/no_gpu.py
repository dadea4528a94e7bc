"""The switch that keeps this program, and every process that it starts, away from the GPU drivers."""

import os

NO_GPU_VARIABLE = "GPUTOP_LLM_NO_GPU"
NO_GPU_REASON = f"GPUs are switched off by --no-gpu or {NO_GPU_VARIABLE}"
# What CUDA, ROCm and llama.cpp's Vulkan backend each read as "there is no device".
_HIDING = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1", "GGML_VK_VISIBLE_DEVICES": ""}


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


def gpus_are_off() -> bool:
    return is_switched_on(NO_GPU_VARIABLE)


def switch_gpus_off() -> None:
    """For the rest of this process's life, and for its children."""
    os.environ.update(_HIDING | {NO_GPU_VARIABLE: "1"})
