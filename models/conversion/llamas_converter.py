"""llama.cpp's own converter, run from the user's copy, for the models that ours does not know."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections import deque
from importlib.util import find_spec
from pathlib import Path

from gputop_llm.core.commands import CONVERTER_VARIABLE
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.text import one_line
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.ready_made import NotConvertible
from gputop_llm.models.storage import Report

SCRIPT = "convert_hf_to_gguf.py"
WHERE_TO_GET = (
    f"Use a GGUF version of the model, or get llama.cpp's {SCRIPT}: `git clone "
    "https://github.com/ggml-org/llama.cpp`, then give --converter llama.cpp"
)
_ON_PATH = (SCRIPT, "llama-convert-hf-to-gguf")
_DATA_SUFFIXES = (".json", ".jinja", ".model", ".txt", ".tiktoken")
_WRITTEN = re.compile(r"Writing: +(\d+)%")
_STAGE = "Converting with llama.cpp's converter, once"


def find_converter() -> Path | None:
    """The script that the setting names, or else the first on PATH. A clone's need not be executable."""
    stated = os.environ.get(CONVERTER_VARIABLE)
    if not stated:
        folders = (Path(folder) for folder in os.get_exec_path() if os.path.isabs(folder))  # noqa: PTH117
        places = (folder / name for folder in folders for name in _ON_PATH)
        return next(filter(os.path.isfile, places), None)
    path = Path(os.path.expanduser(stated)).absolute()  # noqa: PTH111
    script = next(filter(os.path.isfile, (path, path / SCRIPT)), None)
    if script is None:
        raise BadInput(f"There is no {SCRIPT} at {path}. Give --converter a copy of llama.cpp's source.")
    return script


def _command(script: Path) -> list[str]:
    """It needs torch and transformers: from a virtual environment beside it, ours, or its own first line."""
    if script.suffix != ".py":
        return [str(script)]
    beside = (script.resolve().parent / name / "bin/python" for name in (".venv", "venv"))
    python = next(filter(os.path.isfile, beside), None)
    if python is None and find_spec("torch") and find_spec("transformers"):
        python = Path(sys.executable)
    if python is None and os.access(script, os.X_OK):
        return [str(script)]
    return [str(python or shutil.which("python3") or sys.executable), str(script)]


def _may_know(script: Path, folder: ModelFolder) -> bool:
    """From its source, since asking it takes the import of torch. A mere launcher is trusted."""
    script = script.resolve()
    files = [script, *script.with_name("conversion").glob("*.py")]
    source = "".join(file.read_text(errors="replace") for file in files)
    inner = folder.text_config.get("architectures")
    names = [folder.architecture, *(inner if isinstance(inner, list) else [])]
    return '"LlamaForCausalLM"' not in source or any(f'"{name}"' in source for name in names)


def _without_code(settings: object) -> object:
    if isinstance(settings, dict):
        return {key: _without_code(value) for key, value in settings.items() if key != "auto_map"}
    return settings


class LlamasConversion:
    """Creating one checks that the converter knows the architecture, and needs no weights."""

    def __init__(self, script: Path, folder: ModelFolder) -> None:
        self._script, self._folder = script, folder
        if not _may_know(script, folder):
            raise NotConvertible(
                f"{script} does not know {folder.architecture}. Update that copy of llama.cpp, or use a GGUF "
                "version of the model."
            )

    @property
    def output_bytes(self) -> int:
        return sum(2 * math.prod(tensor.shape) for tensor in self._folder.tensors.values()) + 2**24

    def write(self, target: Path, report: Report) -> None:
        report(_STAGE)
        with tempfile.TemporaryDirectory(prefix="gputop-llm-") as scratch:
            model = self._data_only(Path(scratch, "model"))
            status, last_lines = self._run(model, target.absolute(), report)
        if status or not target.is_file():
            raise self._failure(status, last_lines)

    def _data_only(self, copy: Path) -> Path:
        """For some families the converter runs a model's own Python, so it is shown none, nor any pickle."""
        copy.mkdir()
        data = [file for file in self._folder.path.iterdir() if file.suffix in _DATA_SUFFIXES]
        for file in (*data, *self._folder.weight_files):
            if file.name.endswith("config.json"):
                settings = _without_code(self._folder.read_json(file.name))
                (copy / file.name).write_text(json.dumps(settings))
            else:
                (copy / file.name).symlink_to(file.resolve())
        return copy

    def _run(self, model: Path, target: Path, report: Report) -> tuple[int, list[str]]:
        """Its exit status and the end of its output."""
        command = [*_command(self._script), str(model), "--outfile", str(target), "--outtype", "f16"]
        offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(model.parent), "CUDA_VISIBLE_DEVICES": ""}
        last_lines: deque[str] = deque(maxlen=20)
        try:
            process = subprocess.Popen(
                command, cwd=model.parent, env=os.environ | offline, stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace",
            )  # fmt: skip
        except OSError as error:
            raise Problem(f"Cannot start {command[0]}: {error.strerror}. Check --converter.") from None
        with process:
            try:
                for line in filter(None, map(str.strip, process.stdout or ())):
                    if written := _WRITTEN.match(line):
                        report(_STAGE, int(written[1]), 100)
                    else:
                        last_lines.append(line)
                return process.wait(), list(last_lines)
            finally:
                process.kill()

    def _failure(self, status: int, last_lines: list[str]) -> Problem:
        cause = one_line(last_lines[-1])[:300].rstrip(".") if last_lines else "it wrote nothing"
        if status < 0:
            return Problem(f"llama.cpp's converter was killed by signal {-status}. Free some memory.")
        if "No module named" in cause:
            return Problem(
                f"llama.cpp's converter lacks a package ({cause}). In {self._script.resolve().parent}, run "
                "`python3 -m venv .venv && .venv/bin/pip install -r "
                "requirements/requirements-convert_hf_to_gguf.txt`."
            )
        return NotConvertible(
            f"llama.cpp's converter failed: {cause}. Update it, or use a GGUF version of the model."
        )
