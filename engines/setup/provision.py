"""Choosing what to install, and the model to start with. Only `make` and `--install` install anything."""

from gputop_llm.core.commands import SUGGESTED
from gputop_llm.core.engines import asked_or_all
from gputop_llm.core.errors import Problem
from gputop_llm.engines.plugin import Notify, plugin_of
from gputop_llm.models.storage import Report


def suggested_model(engine: str | None = None) -> str:
    """The default model for this machine, on that engine or else on the preferred one."""
    return plugin_of(asked_or_all(engine)[0]).default_model() or SUGGESTED


def install_engine(
    engine: str | None, report: Report, notify: Notify, cuda: bool = True, retry: bool = False
) -> str:
    """Install that engine, or else the first that can run here. Returns its name."""
    failures: list[str] = []
    for spec in asked_or_all(engine):
        failure = plugin_of(spec).install(report, notify, cuda, retry)
        if failure is None:
            if failures:
                notify(f"The engine is {spec.title}. {failures[-1]}")
            return spec.name
        failures.append(failure)
    raise Problem(" ".join(failures))
