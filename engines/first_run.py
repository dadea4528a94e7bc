"""Loading a model on a machine that may lack its engine, or may not get the default model."""

import time

from msgspec.structs import replace

from gputop_llm.core.commands import Load
from gputop_llm.core.errors import Problem
from gputop_llm.core.events import LoadStarted
from gputop_llm.engines import provision
from gputop_llm.engines.engine import Engine
from gputop_llm.engines.exllamav2 import environment
from gputop_llm.engines.installing import LlamaNotInstalled
from gputop_llm.engines.loading import load_model
from gputop_llm.engines.pip_runner import InstallFailed
from gputop_llm.engines.protocol import Outlet
from gputop_llm.models.hub import fetch
from gputop_llm.models.spec import HubSpec, parse_spec


def _install_for(load: Load, outlet: Outlet) -> InstallFailed | None:
    """Gets ExLlamaV2 where it is of use; a failure to get it is returned, since llama.cpp may still do."""
    outlet.report("Checking the engine")
    failure = None
    try:
        if not provision.is_for_llama(load) and provision.install_exllama(outlet.report):
            return None
    except InstallFailed as error:
        failure = error
        outlet.notify(str(failure))
    if load.engine != "exllamav2":
        provision.upgrade_llama(outlet.report, outlet.notify)
    return failure


def _why_unavailable(model: str, outlet: Outlet) -> str | None:
    """For a default model, which is EXL2. Downloads it if it can run."""
    outlet.report("Starting ExLlamaV2")
    if obstacle := environment.obstacle():
        return f"ExLlamaV2 cannot run: {obstacle.cause}. {obstacle.remedy}"
    spec = parse_spec(model)
    try:
        if isinstance(spec, HubSpec):
            fetch(spec, outlet.report, lambda folder: None)
    except Problem as problem:
        return str(problem)
    return None


def _load_installing_llama(load: Load, outlet: Outlet) -> Engine:
    """llama.cpp takes minutes to build, so that waits until the model is known to exist and to need it."""
    try:
        return load_model(load, outlet.report, outlet.notify)
    except LlamaNotInstalled:
        if not load.install:
            raise
    provision.install_llama(outlet.report, outlet.notify)
    return load_model(load, outlet.report, outlet.notify)


def load_first_time(load: Load, outlet: Outlet) -> Engine:
    """`load_model`, honouring the load's `install` and `fallback`."""
    failure = _install_for(load, outlet) if load.install else None
    if load.fallback and (why := failure or _why_unavailable(load.model, outlet)):
        outlet.emit(LoadStarted(time.monotonic(), load.fallback))
        outlet.notify(f"Using a small model in place of {load.model}. {why}")
        load, failure = replace(load, model=load.fallback), None
    try:
        return _load_installing_llama(load, outlet)
    except Problem as problem:
        if failure and type(problem) is Problem:
            # That ExLlamaV2 is missing is only half of the story.
            raise Problem(f"{failure} {problem}") from None
        raise
