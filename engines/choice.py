"""Which engine runs a model, and why."""

from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from gputop_llm.core.commands import Load
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.model import EngineName
from gputop_llm.engines.exllamav2 import environment
from gputop_llm.engines.installing import extra_command


class Choice(NamedTuple):
    engine: EngineName
    reason: str


def has_llama() -> bool:
    return all(find_spec(module) for module in ("llama_cpp", "gguf", "ml_dtypes", "threadpoolctl"))


def choose_engine(model_format: str, quant: str | None, load: Load, has_nvidia_gpu: bool) -> Choice:
    """`model_format` is `GGUF`, `F16`, `EXL2` or `GPTQ`; `quant` is a GGUF type still to be made."""
    packed = model_format in ("EXL2", "GPTQ")
    if packed and quant:
        raise BadInput(
            f"This model is already {model_format}. Drop :{quant}; an EXL2 branch is chosen with @."
        )
    if packed and load.engine == "llamacpp":
        raise BadInput(f"llama.cpp cannot run {model_format} models. Drop --engine, or use a GGUF version.")
    is_gguf = model_format == "GGUF" or quant is not None
    if is_gguf and load.engine == "exllamav2":
        raise BadInput("ExLlamaV2 cannot run GGUF. Drop --engine, or use an EXL2, GPTQ or FP16 version.")

    if packed or load.engine == "exllamav2":
        if obstacle := environment.obstacle():
            needs = f"{model_format} models need ExLlamaV2, but" if packed else "ExLlamaV2 cannot run:"
            raise Problem(f"{needs} {obstacle.cause}. {obstacle.remedy}")
        return Choice("exllamav2", f"it runs {model_format} models" if packed else "--engine asked for it")

    if is_gguf or load.engine == "llamacpp":
        reason, remedy = "it runs GGUF models" if is_gguf else "--engine asked for it", ""
    elif not has_nvidia_gpu and not Path("/dev/kfd").exists():
        reason, remedy = "ExLlamaV2 needs a GPU, and none was found", ""
    elif obstacle := environment.obstacle():
        reason, remedy = f"ExLlamaV2 cannot run: {obstacle.cause}", f" Or, for ExLlamaV2: {obstacle.remedy}"
    else:
        return Choice("exllamav2", "this machine has a GPU that it can use")
    if not has_llama():
        raise Problem(
            f"llama.cpp would run this model ({reason}), but is not installed. "
            f"Run `{extra_command('llama')}`.{remedy}"
        )
    return Choice("llamacpp", reason)
