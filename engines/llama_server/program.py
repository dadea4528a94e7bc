"""The llama-server on PATH: what it says of itself, and how it is called."""

import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from gputop_llm.core.commands import Load
from gputop_llm.core.errors import Problem
from gputop_llm.core.speculation import llama_server_flags
from gputop_llm.core.text import one_line
from gputop_llm.core.tuning.llama_flags import USUAL_CHUNK, speed_flags

NAME = "llama-server"
CHUNK = USUAL_CHUNK
_TIMEOUT_S = 120
_LISTED_DEVICE = re.compile(r"^ +(\S+): (.*) \((\d+) MiB, (\d+) MiB free\)$", re.MULTILINE)

# These change neither the bytes nor the FLOPs of a step, so the counts stay right.
_PASSED_ON = {f"LLAMA_ARG_{name}" for name in ("DEVICE", "FLASH_ATTN", "NUMA", "MLOCK", "MMAP")}
_SETTING_PREFIXES = ("LLAMA_ARG_", "LLAMA_LOG_", "LLAMA_API_KEY")
# As variables, since a build ignores a variable that it does not know, and refuses such a flag.
_FIXED_SETTINGS = {
    "LLAMA_ARG_FIT": "off",  # It would move some tensors of a layer to the CPU.
    "LLAMA_ARG_CACHE_RAM": "0",  # Copying caches to RAM would count as time to first token.
    "LLAMA_ARG_CTX_CHECKPOINTS": "0",  # They cut a prompt into smaller passes.
    "LLAMA_ARG_ENDPOINT_SLOTS": "1",
}


class ListedGpu(NamedTuple):
    backend: str
    name: str
    free_bytes: int


class Slots(NamedTuple):
    """The server's caches: how many, their length, and the most tokens that it takes up in one turn."""

    streams: int
    length: int
    tokens_per_turn: int = CHUNK


def find_program() -> Path | None:
    found = shutil.which(NAME)
    return Path(found).absolute() if found else None


def find_quantizer(program: Path) -> Path | None:
    """The llama-quantize of the same build, or else the one on PATH."""
    found = shutil.which("llama-quantize", path=program.resolve().parent) or shutil.which("llama-quantize")
    return Path(found) if found else None


def ignored_variables() -> list[str]:
    return sorted(name for name in os.environ if name.startswith("LLAMA_ARG_") and name not in _PASSED_ON)


def settings_files() -> list[Path]:
    """The files from which recent builds take default flags. Nothing turns them off."""
    user_folder = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    candidates = (folder / "llama.cpp/config.ini" for folder in (Path("/etc"), user_folder))
    return [file for file in candidates if os.access(file, os.R_OK)]


def environment() -> dict[str, str]:
    kept = {
        name: value
        for name, value in os.environ.items()
        if name in _PASSED_ON or not name.startswith(_SETTING_PREFIXES)
    }
    return kept | _FIXED_SETTINGS


def arguments(model: Path, load: Load, threads: int, slots: Slots) -> list[str]:
    flags = {
        "--model": model.absolute(),
        "--ctx-size": slots.streams * slots.length,
        "--parallel": slots.streams,
        "--batch-size": max(slots.tokens_per_turn, load.chunk or 0),
        **speed_flags(load, threads),
        **llama_server_flags(load.draft, load.draft_tokens),
        # A prompt goes to the slot that holds its start, however short that is.
        "--slot-prompt-similarity": "0.000001",
        # We render the model's template ourselves, so the server must not fail on it.
        "--chat-template": "chatml",
        # The lowest level that tells where the layers went in build 9222. The next logs every token.
        "--verbosity": 4,
    }
    return [str(word) for pair in flags.items() for word in pair]


def _ask(program: Path, flag: str) -> str:
    try:
        done = subprocess.run(
            [program, flag],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment(),
            timeout=_TIMEOUT_S,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise Problem(f"{program} gave no answer in {_TIMEOUT_S} s") from None
    except OSError as error:
        raise Problem(f"{program} does not start: {error.strerror}") from None
    printed = done.stdout.decode(errors="replace")
    if done.returncode:
        last_line = one_line(printed.strip().rpartition("\n")[2])[:300]
        raise Problem(f"`{program} {flag}` failed: {last_line or f'status {done.returncode}'}")
    return printed


def read_version(program: Path) -> str:
    found = re.search(r"^version: (.+)", _ask(program, "--version"), re.MULTILINE)
    return one_line(found[1]) if found else "unknown"


def list_gpus(program: Path) -> list[ListedGpu]:
    """The GPUs that this build can use. A BLAS library is listed too, as a device with no memory."""
    return [
        ListedGpu(backend, one_line(name), int(free) * 2**20)
        for backend, name, total, free in _LISTED_DEVICE.findall(_ask(program, "--list-devices"))
        if int(total)
    ]
