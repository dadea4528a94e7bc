"""llama.cpp's entry points: checking, installing and starting it."""

import os
import re
from importlib.util import find_spec
from pathlib import Path

from gputop_llm.core.commands import Load
from gputop_llm.core.readings import Gpu
from gputop_llm.engines.engine import Engine
from gputop_llm.engines.llamacpp.files import check_convertible, is_convertible
from gputop_llm.engines.llamacpp.install import install_llama, upgrade_llama
from gputop_llm.engines.plugin import NOT_INSTALLED, Check, EnginePlugin, Notify, Obstacle
from gputop_llm.engines.setup.checks import answer_of
from gputop_llm.engines.setup.installing import doctor_command, extra_command
from gputop_llm.engines.setup.machine import read_cards
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.locate import Located
from gputop_llm.models.storage import Report

_TRY = (
    "import llama_cpp as l; l.llama_backend_init(); answer = [l.__version__, l.llama_supports_gpu_offload()]"
)
_OWN_LOG = re.compile(r"^(llama_model_load|ggml_)", re.MULTILINE)


def has_llama() -> bool:
    return all(find_spec(module) for module in ("llama_cpp", "gguf", "ml_dtypes", "threadpoolctl"))


def built_for_cuda() -> bool:
    """From its files: llama.cpp itself gives the same answer for no CUDA backend and for no device."""
    package = find_spec("llama_cpp")
    if package is None or package.origin is None:
        return False
    folder = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(package.origin).with_name("lib"))
    return any(folder.glob("libggml-cuda*"))


class LlamaPlugin(EnginePlugin):
    def check(self) -> Check:
        title = self.spec.title
        if obstacle := self.obstacle():
            return Check(title, False, "not installed", obstacle.remedy)
        answer, failure = answer_of(_TRY)
        if answer is None:
            return Check(title, False, failure or "", f"Run `{extra_command('llama', rebuild=True)}`.")
        version, uses_gpu = answer
        fix = None
        if not uses_gpu and read_cards().gpus:
            fix = f"For the GPU, with a CUDA toolkit of version 12 or newer, run `{self._rebuild_command}`."
        return Check(title, True, f"llama-cpp-python {version}, on the {'GPU' if uses_gpu else 'CPU'}", fix)

    @property
    def _rebuild_command(self) -> str:
        return doctor_command("--install", "--engine", self.spec.name)

    def create(self, model: Located, load: Load, report: Report, notify: Notify) -> Engine:
        from gputop_llm.engines.llamacpp.adapter import LlamaEngine

        return LlamaEngine(model, load, report, notify)

    def obstacle(self) -> Obstacle | None:
        return None if has_llama() else Obstacle(NOT_INSTALLED, f"Run `{extra_command('llama')}`.")

    def may_take_over(self, folder: ModelFolder) -> bool:
        return is_convertible(folder)

    def vet(self, folder: ModelFolder, quant: str | None) -> None:
        check_convertible(folder, quant)

    def runs_on_cpu(self, load: Load) -> bool:
        import llama_cpp

        return load.gpu_layers == 0 or not llama_cpp.llama_supports_gpu_offload()

    def log_shows_gpu(self, log: str) -> bool | None:
        return "using device" in log if _OWN_LOG.search(log) else None

    def why_on_cpu(self, gpu: Gpu) -> str:
        opening = f"This model runs on the CPU, not on the {gpu.name or 'GPU'}"
        if gpu.vendor != "NVIDIA":
            return f"{opening}. Put a build of llama.cpp for it on PATH, and use --engine llama-server."
        if built_for_cuda():
            return (
                f"{opening}: CUDA gave llama.cpp no device. Check CUDA_VISIBLE_DEVICES, and that the driver "
                "is new enough for the CUDA that llama.cpp was built with."
            )
        return f"{opening}: llama.cpp was built without CUDA. To rebuild it, run `{self._rebuild_command}`."

    def install(self, report: Report, notify: Notify, cuda: bool = True, retry: bool = False) -> str | None:
        return install_llama(report, notify, cuda, retry)

    def upgrade(self, report: Report, notify: Notify) -> None:
        upgrade_llama(report, notify)
