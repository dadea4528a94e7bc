"""Where each conversion and quantization is kept in the cache."""

import hashlib
import re
from pathlib import Path

from gputop_llm.models.spec import exl2_name
from gputop_llm.models.storage import cache_dir

# Part of every file's name: raise one when the output of the GGUF or the EXL2 writer changes.
_RECIPE = 1
ROUNDING_RECIPE = 1


def derived_folder() -> Path:
    return cache_dir() / "gguf"


def sources_digest(sources: list[Path]) -> str:
    stats = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(sources)]
    return hashlib.sha256(repr((_RECIPE, stats)).encode()).hexdigest()[:12]


def derived_path(name: str, sources: list[Path], quant: str, suffix: str = ".gguf") -> Path:
    """The name changes with the sources, so an edited model is never served from an old file."""
    safe_name = re.sub(r"[^A-Za-z0-9_.-]", "_", name)[:100]
    return derived_folder() / f"{safe_name}-{sources_digest(sources)}-{quant}{suffix}"


def has_derived(sources: list[Path], quant: str) -> bool:
    return any(derived_folder().glob(f"*-{sources_digest(sources)}-{quant}.gguf"))


def rounded_path(name: str, sources: list[Path], bits: float) -> Path:
    """Where the EXL2 folder of those bits is kept."""
    return derived_path(name, sources, f"{exl2_name(bits)}-rtn{ROUNDING_RECIPE}", ".exl2")
