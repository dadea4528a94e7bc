"""Loading a model on a machine that may lack its engine, or may not get the default model."""

import time

from msgspec.structs import replace

from gputop_llm.core.commands import Load
from gputop_llm.core.errors import Problem
from gputop_llm.core.events import LoadStarted
from gputop_llm.engines.engine import Engine
from gputop_llm.engines.exllamav2 import environment
from gputop_llm.engines.local.loading import load_model
from gputop_llm.engines.process.protocol import Outlet
from gputop_llm.engines.setup import provision
from gputop_llm.engines.setup.installing import LlamaNotInstalled
from gputop_llm.engines.setup.pip_runner import InstallFailed
from gputop_llm.models.hub import fetch
from gputop_llm.models.spec import HubSpec, parse_spec


class FirstLoad:
    """`load_model`, honouring the load's `install` and `fallback`."""

    def __init__(self, load: Load, outlet: Outlet) -> None:
        self._load, self._outlet, self._report = load, outlet, outlet.report
        self._notices: list[str] = []
        self._may_use_llama = True

    def run(self) -> Engine:
        failure = self._install() if self._load.install else None
        if self._load.fallback and (why := failure or self._why_default_is_unavailable()):
            self._fall_back(self._load.fallback, str(why))
        elif failure:
            self._notify(str(failure))
        if self._load.install and self._load.engine != "exllamav2" and self._may_use_llama:
            provision.upgrade_llama(self._report, self._notify)
        try:
            engine = self._load_installing_llama()
        except Problem as problem:
            if failure and not self._load.fallback and type(problem) is Problem:
                # That ExLlamaV2 is missing is only half of the story.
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
        """Gets ExLlamaV2 where it is of use. A failure is returned, since llama.cpp may still do."""
        self._report("Checking the engine")
        try:
            if not provision.is_for_llama(self._load) and provision.install_exllama(self._report):
                self._may_use_llama = False
        except InstallFailed as failure:
            return failure
        return None

    def _why_default_is_unavailable(self) -> str | None:
        """A default model is EXL2. It is downloaded here if it can run."""
        self._report("Starting ExLlamaV2")
        if obstacle := environment.obstacle():
            self._may_use_llama = True
            return f"ExLlamaV2 cannot run: {obstacle.cause}. {obstacle.remedy}"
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

    def _load_installing_llama(self) -> Engine:
        """llama.cpp takes minutes to build, so it waits until a model that exists turns out to need it."""
        try:
            return load_model(self._load, self._report, self._notify)
        except LlamaNotInstalled:
            if not self._load.install:
                raise
        provision.install_llama(self._report, self._notify)
        return load_model(self._load, self._report, self._notify)
