"""Loading a model on a machine that may lack its engine, or may not get the default model."""

import time

from msgspec.structs import replace

from gputop_llm.core.commands import Load
from gputop_llm.core.engines import ENGINES, EngineSpec, asked_or_all, engines_that_run
from gputop_llm.core.errors import Problem
from gputop_llm.core.events import LoadStarted
from gputop_llm.engines.choice import NotInstalled
from gputop_llm.engines.engine import BasicEngine
from gputop_llm.engines.local.loading import load_model
from gputop_llm.engines.plugin import plugin_of
from gputop_llm.engines.process.protocol import Outlet
from gputop_llm.engines.setup.pip_runner import InstallFailed
from gputop_llm.models.formats.ggml_types import QUANTS
from gputop_llm.models.hub import fetch
from gputop_llm.models.spec import HubSpec, LocalSpec, parse_spec


def likely_engines(load: Load) -> list[EngineSpec]:
    """The engines that may be of use, going by the flags and the model's name alone."""
    if load.engine:
        return [ENGINES[load.engine]]
    spec = parse_spec(load.model)
    if not isinstance(spec, LocalSpec):
        is_gguf = bool(spec.file) or "gguf" in spec.repo.lower()
    elif spec.ollama_name:
        is_gguf = True
    else:
        is_gguf = any(spec.path.glob("*.gguf")) if spec.path.is_dir() else spec.path.suffix.lower() == ".gguf"
    return engines_that_run("GGUF") if is_gguf or spec.quant in QUANTS else list(ENGINES.values())


class FirstLoad:
    """`load_model`, honouring the load's `install` and `fallback`."""

    def __init__(self, load: Load, outlet: Outlet) -> None:
        self._load, self._outlet, self._report = load, outlet, outlet.report
        self._notices: list[str] = []
        self._has_preferred_engine = False

    def run(self) -> BasicEngine:
        failure = self._install() if self._load.install else None
        if self._load.fallback and (why := failure or self._why_default_is_unavailable()):
            self._fall_back(self._load.fallback, str(why))
        elif failure:
            self._notify(str(failure))
        if self._load.install and not self._has_preferred_engine:
            for spec in asked_or_all(self._load.engine):
                plugin_of(spec).upgrade(self._report, self._notify)
        try:
            engine = self._load_installing_on_demand()
        except Problem as problem:
            if failure and not self._load.fallback and type(problem) is Problem:
                # That the engine is missing is only half of the story.
                raise Problem(f"{failure} {problem}") from None
            raise
        if len(self._notices) > 1:
            # The screen shows only the latest notice, and has a place of its own for an unused GPU.
            self._outlet.notify(" ".join(note for note in self._notices if note != engine.info.unused_gpu))
        return engine

    def _notify(self, text: str) -> None:
        self._notices.append(text)
        self._outlet.notify(text)

    def _install(self) -> InstallFailed | None:
        """Get the preferred engine where it is of use. A failure is returned, since another may still do."""
        self._report("Checking the engine")
        try:
            plugins = map(plugin_of, likely_engines(self._load))
            self._has_preferred_engine = any(plugin.install_ahead(self._report) for plugin in plugins)
        except InstallFailed as failure:
            return failure
        return None

    def _why_default_is_unavailable(self) -> str | None:
        """A default model is EXL2. It is downloaded here if it can run."""
        engine = engines_that_run("EXL2")[0]
        self._report(f"Starting {engine.title}")
        if obstacle := plugin_of(engine).obstacle():
            self._has_preferred_engine = False
            return f"{engine.title} cannot run: {obstacle.cause}. {obstacle.remedy}"
        spec = parse_spec(self._load.model)
        try:
            if isinstance(spec, HubSpec):
                fetch(spec, self._report, lambda folder: None)
        except Problem as problem:
            return str(problem)
        return None

    def _fall_back(self, model: str, why: str) -> None:
        self._outlet.emit(LoadStarted(time.monotonic(), model))
        self._notify(f"Using a small model in place of {self._load.model}. {why}")
        self._load = replace(self._load, model=model)

    def _load_installing_on_demand(self) -> BasicEngine:
        """A build takes minutes, so it waits until a model that exists turns out to need it."""
        try:
            return load_model(self._load, self._report, self._notify)
        except NotInstalled as missing:
            if not self._load.install:
                raise
            engine = missing.engine
        if failure := plugin_of(engine).install(self._report, self._notify):
            raise Problem(failure)
        return load_model(self._load, self._report, self._notify)
