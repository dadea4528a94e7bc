"""Building, writing models and loading them, with torch. This runs in a process of its own."""

import os
import platform
import sys
import threading
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import random_model
from gputop_llm.core.commands import Load
from gputop_llm.core.model import Rates
from gputop_llm.engines.exllamav2 import environment
from gputop_llm.engines.setup import toolchain
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.locate import Located


def quiet(*_: object, **__: object) -> None:
    pass


def import_library() -> None:
    if obstacle := environment.obstacle():
        raise RuntimeError(f"{obstacle.cause}. {obstacle.remedy}")
    environment.import_library(quiet, print)


def build() -> dict[str, object]:
    started = time.monotonic()
    import_library()
    return {
        "import, with any compilation": f"{time.monotonic() - started:.0f} s on {os.cpu_count()} cores",
        "versions": f"Python {platform.python_version()}, torch {torch.__version__}, {toolchain.find_nvcc()}",
        "flash-attn": sys.modules["exllamav2.attn"].has_flash_attn,
    }


def roofs() -> tuple[str, Rates]:
    from gputop_llm.engines.exllamav2.gpu_roofs import measure_ordinal

    return first_uuid(), measure_ordinal(0)


def first_uuid() -> str:
    return str(torch.cuda.get_device_properties(0).uuid)


_loads: list[tuple[threading.Thread, threading.Event]] = []


def keep_busy(load: str | None, toy: bool) -> None:
    """Until the next call, keep the first GPU at "copy", at "matmul", or with None at nothing."""
    while _loads:
        thread, stopping = _loads.pop()
        stopping.set()
        thread.join()
    if load is None:
        return
    side = 64 if toy else 8192
    source, target = (torch.randn(side, side, device="cuda:0").half() for _ in range(2))
    stopping = threading.Event()

    def work() -> None:
        while not stopping.wait(0.05 if toy else 0):
            for _ in range(1 if toy else 50):
                if load == "copy":
                    target.copy_(source)
                else:
                    torch.matmul(source, source, out=target)
            torch.cuda.synchronize()

    _loads.append((threading.Thread(target=work, daemon=True), stopping))
    _loads[0][0].start()


def write(models: dict[Path, tuple[str, int]], size: str, tokenizer: Path) -> None:
    for folder, (kind, bits) in models.items():
        random_model.write_model(folder, getattr(random_model, size), tokenizer, kind, bits)


def load_engine(folder: Path, context: int) -> Any:
    """The product's own engine, warmed up."""
    import_library()
    from gputop_llm.engines.exllamav2.adapter import ExLlamaEngine

    model = Located(folder.name, folder, ModelFolder(folder), None)
    return ExLlamaEngine(model, Load("", context=context), quiet, print)
