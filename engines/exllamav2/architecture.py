"""Whether ExLlamaV2 can load a model, told from its settings: before weights, torch or the compiler."""

import contextlib
import copy
import io
import runpy
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gputop_llm.models.formats.folder import ModelFolder


@cache
def _architecture_table(file: Path) -> Any:
    """The library's own, run by path: importing the package would compile its extension."""
    return runpy.run_path(str(file))["ExLlamaV2ArchParams"]


def _knows_architecture(folder: ModelFolder) -> bool | None:
    """None where that cannot be told, which leaves the verdict to the load itself."""
    package = find_spec("exllamav2")
    if package is None or package.origin is None:
        return None
    try:
        # For a name that it does not know, the library prints a warning and answers with Llama's.
        with contextlib.redirect_stdout(io.StringIO()):
            table = _architecture_table(Path(package.origin).with_name("architecture.py"))
            understood = table(folder.architecture, copy.deepcopy(folder.config))
    except (OSError, AssertionError, AttributeError, KeyError, TypeError, ValueError):
        return None
    return bool(understood.arch_string == folder.architecture)


def objection(folder: ModelFolder) -> str | None:
    """Why ExLlamaV2 cannot load it, as a clause that starts with the engine's name."""
    if _knows_architecture(folder) is False:
        return f"ExLlamaV2 does not know the architecture {folder.architecture}"
    rope = folder.rope
    if "rope_parameters" in folder.text_config and (rope["rope_type"] != "default" or not rope["rope_theta"]):
        return "ExLlamaV2 cannot read this model's RoPE scaling, saved by transformers 5 as rope_parameters"
    return None
