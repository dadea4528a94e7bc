"""ExLlamaV2's entry points: checking, installing and starting it."""

from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from gputop_llm.core.commands import Load
from gputop_llm.engines.engine import Engine
from gputop_llm.engines.exllamav2 import architecture, environment, routes
from gputop_llm.engines.plugin import Check, EnginePlugin, Notify, Obstacle
from gputop_llm.engines.setup import pip_runner
from gputop_llm.engines.setup.checks import answer_of
from gputop_llm.engines.setup.machine import read_cards, read_machine
from gputop_llm.engines.setup.pip_runner import InstallFailed, pip_install
from gputop_llm.models.default_model import default_model
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.locate import Located
from gputop_llm.models.storage import Report

_TRY = "from gputop_llm.engines.exllamav2.environment import obstacle; answer = obstacle()"
_UNPAGED = "no flash-attn, so attention is unpaged"


class ExLlamaPlugin(EnginePlugin):
    def check(self) -> Check:
        obstacle, failure = answer_of(_TRY)
        if failure:
            return Check(self.spec.title, False, failure, "Reinstall torch.")
        if obstacle:
            return Check(self.spec.title, False, *obstacle)
        facts = (
            f"{version('exllamav2')} with torch {version('torch')}",
            "prebuilt kernels" if find_spec("exllamav2_ext") else "kernels compile on first use",
            "flash-attn is installed" if find_spec("flash_attn") else _UNPAGED,
        )
        return Check(self.spec.title, True, "; ".join(facts))

    def create(self, model: Located, load: Load, report: Report, notify: Notify) -> Engine:
        environment.import_library(report, notify)
        from gputop_llm.engines.exllamav2.adapter import ExLlamaEngine

        return ExLlamaEngine(model, load, report, notify)

    def obstacle(self) -> Obstacle | None:
        return environment.obstacle()

    def objection(self, folder: ModelFolder) -> str | None:
        return architecture.objection(folder)

    def default_model(self) -> str:
        """Supposing that the engine gets installed where it can be."""
        machine = read_machine()
        within_reach = routes.routes(machine) or routes.kernels_are_provided(machine)
        return default_model(machine.cards.gpus if within_reach else ())

    def install(self, report: Report, notify: Notify, cuda: bool = True, retry: bool = False) -> str | None:
        try:
            installed = install_exllama(report)
        except InstallFailed as failure:
            return str(failure)
        if not installed and not Path("/dev/kfd").exists():
            cause, remedy = routes.why_no_route(read_machine())
            return f"ExLlamaV2 cannot run: {cause}. {remedy}"
        report("Trying ExLlamaV2")
        return super().install(report, notify)

    def install_ahead(self, report: Report) -> bool:
        return install_exllama(report)


def install_exllama(report: Report) -> bool:
    """False if this machine has no way to get it. Raises InstallFailed once every route has failed."""
    if not read_cards().gpus:
        return False
    with pip_runner.exclusive(report):
        machine = read_machine()
        whole = routes.kernels_are_provided(machine) and not environment.package_obstacle()
        if whole and not pip_runner.was_interrupted():
            return True
        failures = []
        for route in routes.routes(machine):
            try:
                pip_install("Installing ExLlamaV2", route.packages, report)
            except InstallFailed as failure:
                failures.append(InstallFailed(f"Installing ExLlamaV2 {route.how}", failure.cause))
            else:
                return True
    if failures:
        raise failures[0]
    return whole
