"""What the program asks of an engine before there is a model. Each entry of core.engines names a subclass."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from gputop_llm.core.commands import Load
from gputop_llm.core.engines import EngineSpec
from gputop_llm.core.readings import Gpu, cuda_gpus
from gputop_llm.engines import free_memory
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.locate import Located
from gputop_llm.models.storage import Report

if TYPE_CHECKING:
    from gputop_llm.engines.engine import BasicEngine

Notify = Callable[[str], None]


class Check(Struct, frozen=True):
    """One line of `doctor`."""

    name: str
    ok: bool
    detail: str
    fix: str | None = None


class Obstacle(NamedTuple):
    cause: str
    remedy: str


NOT_INSTALLED = "it is not installed"
"""The cause of an Obstacle that `--install` removes once a model turns out to need the engine."""


class EnginePlugin:
    """Only `check` and `create` are required. A plugin's module must import without its engine's packages."""

    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec

    def check(self) -> Check:
        """Try the engine for `doctor`, without importing it into this process."""
        raise NotImplementedError

    def create(self, model: Located, load: Load, report: Report, notify: Notify) -> "BasicEngine":
        """Load the model and warm it up. This runs in the worker."""
        raise NotImplementedError

    def obstacle(self) -> Obstacle | None:
        """Why the engine cannot run on this machine. This runs in the worker."""
        return None

    def objection(self, folder: ModelFolder) -> str | None:
        """Why another engine should have this model, told from its settings alone."""
        return None

    def may_take_over(self, folder: ModelFolder) -> bool:
        """Whether it could run a model that a preferred engine objected to, supposing it is installed."""
        return True

    def vet(self, folder: ModelFolder, quant: str | None) -> None:
        """Once chosen, raise BadInput for a model that would fail after its download."""

    def runs_on_cpu(self, load: Load) -> bool:
        """Whether this load will take RAM, not VRAM."""
        return not self.spec.needs_gpu and load.gpu_layers == 0

    def free_vram(self, gpus: tuple[Gpu, ...]) -> list[int]:
        """The free bytes of each GPU that it would use, out of the machine's. Empty if that is unknown."""
        return free_memory.free_vram(cuda_gpus(gpus))

    def log_shows_gpu(self, log: str) -> bool | None:
        """Whether a failed load went to a GPU; None if the worker's log is not this engine's."""
        return None

    def why_on_cpu(self, gpu: Gpu) -> str:
        """The cause and the fix, for a model that has left that GPU unused."""
        return (
            f"This model runs on the CPU, not on the {gpu.name or 'GPU'}: {self.spec.title} did not use it."
        )

    def default_model(self) -> str | None:
        """The best first model for this machine, or None for the small one that runs anywhere."""
        return None

    def install(self, report: Report, notify: Notify, cuda: bool = True, retry: bool = False) -> str | None:
        """Install it, or say why it cannot run here. `retry` repeats a build that failed before."""
        check = self.check()
        return None if check.ok else f"{self.spec.title} cannot run: {check.detail}. {check.fix}"

    def install_ahead(self, report: Report) -> bool:
        """With `--install`, before the model is looked at. True if it is ready; may raise InstallFailed."""
        return False

    def upgrade(self, report: Report, notify: Notify) -> None:
        """With `--install`, improve an installation that exists."""


def plugin_of(spec: EngineSpec) -> EnginePlugin:
    module, _, class_name = spec.plugin.partition(":")
    plugin: EnginePlugin = getattr(importlib.import_module(module), class_name)(spec)
    return plugin
