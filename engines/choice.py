"""Which engine runs a model, and why."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from gputop_llm.core.commands import Load
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.model import EngineName
from gputop_llm.engines.exllamav2 import environment
from gputop_llm.engines.exllamav2.architecture import objection
from gputop_llm.engines.setup.installing import LlamaNotInstalled, extra_command
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.spec import exl2_bits, exl2_name, exl2_width

_USE_GGUF = "Use a GGUF version of the model."


class Choice(NamedTuple):
    engine: EngineName
    reason: str
    exllama_remedy: str = ""
    """How to get ExLlamaV2, if it would have been chosen but cannot run."""


def has_llama() -> bool:
    return all(find_spec(module) for module in ("llama_cpp", "gguf", "ml_dtypes", "threadpoolctl"))


def choose_engine(
    model_format: str, quant: str | None, load: Load, has_nvidia_gpu: bool, folder: ModelFolder | None = None
) -> Choice:
    """`model_format` is `GGUF`, `F16`, `EXL2` or `GPTQ`; `quant` is a GGUF type or EXL2 bits to be made.

    Given the model's `folder`, which needs no weights yet, ExLlamaV2 is chosen only if it can load that.
    """
    if model_format in ("EXL2", "GPTQ") and quant:
        raise BadInput(
            f"This model is already {model_format}. Drop :{quant}; an EXL2 branch is chosen with @."
        )
    if (bits := exl2_bits(quant or "")) is not None:
        _check_exl2_can_be_made(model_format, bits)
        model_format, quant = "EXL2", None
    packed = model_format in ("EXL2", "GPTQ")
    if packed and load.engine == "llamacpp":
        raise BadInput(f"llama.cpp cannot run {model_format} models. Drop --engine, or use a GGUF version.")
    # F16 is the one name that both engines have.
    is_gguf = model_format == "GGUF" or (quant is not None and (quant, load.engine) != ("F16", "exllamav2"))
    if is_gguf and load.engine == "exllamav2":
        raise BadInput("ExLlamaV2 cannot run GGUF. Drop --engine, or use an EXL2, GPTQ or FP16 version.")

    if packed or load.engine == "exllamav2":
        return _exllama_or_refusal(model_format if packed else None, folder)
    if is_gguf or load.engine == "llamacpp":
        return _llama("it runs GGUF models" if is_gguf else "--engine asked for it")
    if not has_nvidia_gpu and not Path("/dev/kfd").exists():
        return _llama("ExLlamaV2 needs a GPU, and none was found")
    if folder and (cause := objection(folder)):
        _check_llama_can_convert(folder, cause)
        return _llama(cause)
    if obstacle := environment.obstacle():
        return _llama(f"ExLlamaV2 cannot run: {obstacle.cause}", obstacle.remedy)
    return Choice("exllamav2", "this machine has a GPU that it can use")


def _check_exl2_can_be_made(model_format: str, bits: float) -> None:
    if model_format == "GGUF":
        raise BadInput(
            f"{exl2_name(bits)} is EXL2, which is made from safetensors, and this model is GGUF. "
            "Give the original model, or a GGUF type such as Q4_0."
        )
    exl2_width(bits)


def _exllama_or_refusal(packed_format: str | None, folder: ModelFolder | None) -> Choice:
    if folder and (cause := objection(folder)):
        raise BadInput(f"{cause}. {_USE_GGUF}")
    if obstacle := environment.obstacle():
        needs = f"{packed_format} models need ExLlamaV2, but" if packed_format else "ExLlamaV2 cannot run:"
        raise Problem(f"{needs} {obstacle.cause}. {obstacle.remedy}")
    return Choice("exllamav2", f"it runs {packed_format} models" if packed_format else "it was asked for")


def _check_llama_can_convert(folder: ModelFolder, why_not_exllama: str) -> None:
    """Asked first, so that nobody is told to install an engine that would refuse the model too."""
    convertible = folder.architecture == "LlamaForCausalLM" and folder.rope["rope_type"] in (
        "default",
        "llama3",
    )
    if not convertible:
        raise BadInput(f"{why_not_exllama}, and it cannot be converted for llama.cpp here. {_USE_GGUF}")


def _llama(reason: str, exllama_remedy: str = "") -> Choice:
    if not has_llama():
        other_way = f" Or, for ExLlamaV2: {exllama_remedy}" if exllama_remedy else ""
        raise LlamaNotInstalled(
            f"llama.cpp would run this model ({reason}), but is not installed. "
            f"Run `{extra_command('llama')}`.{other_way}"
        )
    return Choice("llamacpp", reason, exllama_remedy)
