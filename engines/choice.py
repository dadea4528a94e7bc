"""Which engine runs a model, and why."""

from pathlib import Path
from typing import NamedTuple

from gputop_llm.core.commands import Load
from gputop_llm.core.engines import ENGINES, EngineSpec, engines_that_run
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.engines.plugin import NOT_INSTALLED, Obstacle, plugin_of
from gputop_llm.models.conversion.llamas_converter import WHERE_TO_GET
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.ready_made import NotConvertible
from gputop_llm.models.spec import exl2_bits, exl2_name, exl2_width

_USE_GGUF = "Use a GGUF version of the model."


class Choice(NamedTuple):
    engine: str
    reason: str
    remedy: str = ""
    """How to get a preferred engine that would have been chosen but cannot run."""


class NotInstalled(Problem):
    """An engine would run the model, if it were there. A load that may install it does so and tries again."""

    def __init__(self, message: str, engine: EngineSpec) -> None:
        super().__init__(message)
        self.engine = engine


def choose_engine(
    model_format: str, quant: str | None, load: Load, has_nvidia_gpu: bool, folder: ModelFolder | None = None
) -> Choice:
    """The first engine of the registry that runs the format, accepts the model and works here.

    `model_format` is `GGUF`, `F16`, `EXL2` or `GPTQ`; `quant` is a GGUF type or EXL2 bits to be made.
    The model's `folder` needs no weights yet.
    """
    needed = _format_to_run(model_format, quant, load.engine)
    able = engines_that_run(needed)
    candidates = [_asked_engine(load.engine, needed)] if load.engine else able
    if len(candidates) > 1 and not has_nvidia_gpu and not Path("/dev/kfd").exists():
        without_gpu = [engine for engine in candidates if not engine.needs_gpu] or candidates
        if without_gpu[0] != candidates[0]:
            return _first_usable(without_gpu, f"{able[0].title} needs a GPU, and none was found", folder)
    if load.engine and (needed == "F16" or candidates[0] != able[0]):
        reason = "--engine asked for it"
    elif needed == "F16":
        reason = "this machine has a GPU that it can use"
    else:
        reason = f"it runs {needed} models"
    return _first_usable(candidates, reason, folder, needed if len(able) == 1 else None)


def _format_to_run(model_format: str, quant: str | None, asked: str | None) -> str:
    """The model's format once `quant` has been made."""
    if not quant:
        return model_format
    if model_format in ("EXL2", "GPTQ"):
        raise BadInput(
            f"This model is already {model_format}. Drop :{quant}; an EXL2 branch is chosen with @."
        )
    bits = exl2_bits(quant)
    if bits is None:
        # F16 names a GGUF type, and also the folder as it is.
        keeps_folder = quant == "F16" and asked and "GGUF" not in ENGINES[asked].formats
        return model_format if keeps_folder else "GGUF"
    if model_format == "GGUF":
        raise BadInput(
            f"{exl2_name(bits)} is EXL2, which is made from safetensors, and this model is GGUF. "
            "Give the original model, or a GGUF type such as Q4_0."
        )
    exl2_width(bits)
    return "EXL2"


def _asked_engine(name: str, model_format: str) -> EngineSpec:
    engine = ENGINES[name]
    if model_format not in engine.formats:
        raise BadInput(
            f"{engine.title} cannot run {model_format} models. Drop --engine, or use a version in one of "
            f"its formats: {', '.join(engine.formats)}."
        )
    return engine


def _first_usable(
    candidates: list[EngineSpec], reason: str, folder: ModelFolder | None, sole_format: str | None = None
) -> Choice:
    """`reason` is why the first would be chosen. `sole_format` is one that no other engine runs."""
    objection, remedy, other_way = None, "", ""
    refusal: Problem | None = None
    for engine in candidates:
        plugin = plugin_of(engine)
        # Asked first, so that nobody is told to install an engine that would refuse the model too.
        if folder and objection and not plugin.may_take_over(folder):
            raise NotConvertible(
                f"{objection}, and it cannot be converted for {engine.title} here. {WHERE_TO_GET}."
            )
        if folder and (cause := plugin.objection(folder)):
            objection = reason = cause
            refusal = refusal or NotConvertible(f"{cause}. {_USE_GGUF}")
            continue
        obstacle = plugin.obstacle()
        if obstacle is None:
            if isinstance(refusal, NotInstalled) and not engine.in_process:
                reason = "it is on PATH, and no in-process engine for this model is installed"
            return Choice(engine.name, reason, remedy)
        if not isinstance(refusal, NotInstalled):
            refusal = _refusal(engine, obstacle, reason, sole_format, other_way)
        reason = f"{engine.title} cannot run: {obstacle.cause}"
        if engine.needs_gpu:
            remedy, other_way = obstacle.remedy, f" Or, for {engine.title}: {obstacle.remedy}"
    assert refusal
    raise refusal


def _refusal(
    engine: EngineSpec, obstacle: Obstacle, reason: str, sole_format: str | None, other_way: str
) -> Problem:
    if obstacle.cause == NOT_INSTALLED:
        missing = f"{engine.title} would run this model ({reason}), but is not installed."
        return NotInstalled(f"{missing} {obstacle.remedy}{other_way}", engine)
    needs = f"{sole_format} models need {engine.title}, but" if sole_format else f"{engine.title} cannot run:"
    return Problem(f"{needs} {obstacle.cause}. {obstacle.remedy}")
