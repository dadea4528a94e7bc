"""llama-server's entry points: finding, checking and starting it."""

import subprocess
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path

from msgspec.structs import replace

from gputop_llm.core.commands import Load
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.readings import Gpu
from gputop_llm.core.text import one_line
from gputop_llm.engines.choice import NotInstalled
from gputop_llm.engines.engine import BasicEngine
from gputop_llm.engines.llama_server import program
from gputop_llm.engines.llamacpp.files import check_convertible, gguf_file, is_convertible
from gputop_llm.engines.llamacpp.settings import idle_cpu_moe
from gputop_llm.engines.plugin import Check, EnginePlugin, Notify, Obstacle
from gputop_llm.engines.setup import pip_runner
from gputop_llm.engines.setup.installing import install_command
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.locate import Located
from gputop_llm.models.storage import Report

_NOT_ON_PATH = Obstacle(
    "it is not on PATH",
    "Add the folder of a llama.cpp build to PATH: github.com/ggml-org/llama.cpp has them.",
)
_CONVERTER_PACKAGES = ("gguf>=0.17", "ml-dtypes")
_BACKENDS = {"NVIDIA": "CUDA or Vulkan", "AMD": "ROCm or Vulkan", "Intel": "SYCL or Vulkan", "Apple": "Metal"}


def _has_converter() -> bool:
    return all(find_spec(module) for module in ("gguf", "ml_dtypes"))


def _quantize(server: Path, source: Path, quant: str, report: Report, target: Path) -> None:
    quantizer = program.find_quantizer(server)
    if quantizer is None:
        raise BadInput(f"Making {quant} takes llama-quantize. Put it on PATH, or use a {quant} file.")
    report(f"Quantizing to {quant}, once")
    command = [str(quantizer), str(source.absolute()), str(target), quant]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        cause = one_line(" ".join(done.stderr.splitlines()[-2:]))[:300] or f"status {done.returncode}"
        raise Problem(f"llama-quantize could not make {quant}: {cause}. Check the space in {target.parent}.")


class LlamaServerPlugin(EnginePlugin):
    @cached_property
    def _program(self) -> Path:
        found = program.find_program()
        if found is None:
            raise Problem(f"{self.spec.title} cannot run: {_NOT_ON_PATH.cause}. {_NOT_ON_PATH.remedy}")
        return found

    @cached_property
    def _gpus(self) -> list[program.ListedGpu] | None:
        """None if the program does not say. Starting it will then show what is wrong."""
        try:
            return program.list_gpus(self._program)
        except Problem:
            return None

    def obstacle(self) -> Obstacle | None:
        return None if program.find_program() else _NOT_ON_PATH

    def check(self) -> Check:
        title = self.spec.title
        if self.obstacle():
            return Check(title, False, "not on PATH; optional, for your own build of llama.cpp")
        try:
            version, gpus = program.read_version(self._program), program.list_gpus(self._program)
        except Problem as problem:
            return Check(
                title, False, str(problem), "Put a working, recent build of llama.cpp first on PATH."
            )
        devices = ", ".join(f"{gpu.name} ({gpu.backend})" for gpu in gpus) or "the CPU"
        return Check(title, True, f"{self._program}, version {version}, on {devices}")

    def create(self, model: Located, load: Load, report: Report, notify: Notify) -> BasicEngine:
        from gputop_llm.engines.llama_server.adapter import LlamaServerEngine

        if load.tensor_parallel:
            raise BadInput("--tensor-parallel needs ExLlamaV2. Drop it: llama.cpp splits a model by layers.")
        if ignored := program.ignored_variables():
            notify(f"llama-server starts without {', '.join(ignored)}: the counts allow only for our flags.")
        for file in program.settings_files():
            notify(f"llama-server may take flags from {file}, which the verdict does not allow for.")
        path = gguf_file(model, report, partial(_quantize, self._program))
        if model.draft:
            draft_file = gguf_file(model.draft, report, partial(_quantize, self._program))
            load = replace(load, draft=str(draft_file.absolute()))
        engine = LlamaServerEngine(self._program, path, model, load, report)
        if idle := idle_cpu_moe(engine.info, load):
            notify(idle)
        if engine.info.elsewhere:
            notify("llama-server's log does not say where the model runs. Give --bandwidth and --tflops.")
        elif (load.gpu_split or load.gpu_layers) and not engine.info.gpus:
            notify("This build of llama.cpp has no GPU to use, so the whole model runs on the CPU.")
        return engine

    def may_take_over(self, folder: ModelFolder) -> bool:
        return is_convertible(folder)

    def vet(self, folder: ModelFolder, quant: str | None) -> None:
        if not _has_converter():
            command = install_command(*_CONVERTER_PACKAGES)
            message = (
                f"llama-server runs GGUF. Use a GGUF version of the model, or to convert it run `{command}`."
            )
            raise NotInstalled(message, self.spec)
        check_convertible(folder, quant)

    def runs_on_cpu(self, load: Load) -> bool:
        return load.gpu_layers == 0 or self._gpus == []

    def free_vram(self, gpus: tuple[Gpu, ...]) -> list[int]:
        return [gpu.free_bytes for gpu in self._gpus or ()]

    def log_shows_gpu(self, log: str) -> bool | None:
        return "using device" in log if "srv " in log else None

    def why_on_cpu(self, gpu: Gpu) -> str:
        return (
            f"This model runs on the CPU, not on the {gpu.name or 'GPU'}: {self._program} did not use it. "
            f"Put a build for {_BACKENDS.get(gpu.vendor, 'it')} first on PATH; `llama-server --list-devices` "
            "shows what a build finds."
        )

    def install(self, report: Report, notify: Notify, cuda: bool = True, retry: bool = False) -> str | None:
        """The program is the user's to provide. This adds what converts safetensors for it."""
        failure = super().install(report, notify)
        if failure or _has_converter():
            return failure
        try:
            with pip_runner.exclusive(report):
                pip_runner.pip_install("Installing the GGUF converter", _CONVERTER_PACKAGES, report)
        except pip_runner.InstallFailed as error:
            return str(error)
        return None
