"""Writing a quantization of a model to a path of the user's choice, whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.engines.llamacpp.plugin import has_llama
from gputop_llm.engines.setup.installing import extra_command, install_command
from gputop_llm.models.formats.folder import ROUND_TO_NEAREST, ModelFolder
from gputop_llm.models.formats.ggml_types import QUANTS
from gputop_llm.models.locate import Located, locate
from gputop_llm.models.outline import local_outline
from gputop_llm.models.spec import (
    EXL2_WIDTHS,
    HubSpec,
    LocalSpec,
    exl2_bits,
    exl2_name,
    exl2_width,
    names_a_server,
    parse_spec,
)
from gputop_llm.models.storage import Report, require_space, size_on_disk


class Quantized(NamedTuple):
    model: str
    quant: str
    format: str
    """`EXL2`, which is a folder, or `GGUF`, which is a file."""
    path: Path
    bytes: int
    bits_per_weight: float | None
    rounding: str | None


def quantize_model(model: str, quant: str, out: Path, report: Report) -> Quantized:
    """`quant` is a GGUF type such as `Q4_0`, or EXL2 bits such as `4.0bpw`. `out` must not exist."""
    bits = exl2_bits(quant.strip())
    quant = quant.strip().upper() if bits is None else exl2_name(exl2_width(bits))
    if bits is None and quant not in QUANTS:
        choices = ", ".join([*map(exl2_name, EXL2_WIDTHS), *QUANTS])
        raise BadInput(f"{quant} is not a quantization that can be made here. Choose from {choices}.")
    if names_a_server(model):
        raise BadInput("A server's model cannot be quantized. Give a folder, a .gguf file or a hub id.")
    spec, out = parse_spec(model), out.absolute()
    if spec.quant not in (None, "F16", "BF16", "F32"):
        raise BadInput(f"Give the unquantized model, without :{spec.quant}. --quant names what is made.")
    _check_new(out)
    if bits is None:
        source = _write_gguf(spec, quant, out, report)
    else:
        source = _write_exl2(spec, int(bits), out, report)
    kind, rounding = ("GGUF", None) if bits is None else ("EXL2", ROUND_TO_NEAREST)
    return Quantized(source.name, quant, kind, out, size_on_disk(out), _bits_per_weight(out), rounding)


def _bits_per_weight(path: Path) -> float | None:
    try:
        return local_outline(path).shape.bits_per_weight
    except BadInput:
        return None


def _exists(out: Path) -> BadInput:
    return BadInput(f"{out} exists already. Choose another --out, or remove it.")


def _check_new(out: Path) -> None:
    """Before the work, so that its minutes are not spent for nothing."""
    if os.path.lexists(out):
        raise _exists(out)
    if not os.path.isdir(out.parent) or not os.access(out.parent, os.W_OK | os.X_OK):  # noqa: PTH112
        raise BadInput(f"Cannot write in {out.parent}. Create that folder, or choose another.")


@contextmanager
def _writing_new(out: Path, size: int) -> Iterator[Path]:
    """A path to write a file or a folder to, which becomes `out` only if the block finishes."""
    require_space(out.parent, size, "--out")
    try:
        with tempfile.TemporaryDirectory(".part", ".gputop-llm-", out.parent) as scratch:
            partial = Path(scratch) / "model"
            yield partial
            _move_to_new(partial, out)
    except FileExistsError:
        raise _exists(out) from None
    except OSError as error:
        # numpy reports a short write with no errno.
        reason = error.strerror or "the disk is full"
        raise Problem(f"Cannot write {out}: {reason}. Free some space, or choose another --out.") from error


def _move_to_new(partial: Path, out: Path) -> None:
    """A rename would replace whatever has appeared meanwhile, so the name is claimed first."""
    is_folder = partial.is_dir()
    if is_folder:
        out.mkdir()
    else:
        out.touch(exist_ok=False)
    try:
        partial.replace(out)
    finally:
        if partial.exists():
            (out.rmdir if is_folder else out.unlink)()


def _write_exl2(spec: LocalSpec | HubSpec, bits: int, out: Path, report: Report) -> Located:
    if not find_spec("numpy"):
        raise Problem(f"Writing EXL2 needs numpy, which is not installed. Run `{install_command('numpy')}`.")
    from gputop_llm.models.conversion.exl2_writer import Exl2Conversion

    def plan(folder: ModelFolder | None) -> Exl2Conversion:
        if folder is None:
            raise BadInput("EXL2 is made from safetensors, and this model is GGUF. Give the original model.")
        return Exl2Conversion(folder, bits)

    source = locate(spec, report, plan)
    conversion = plan(source.folder)
    with _writing_new(out, conversion.output_bytes) as partial:
        conversion.write(partial, report)
    return source


def _write_gguf(spec: LocalSpec | HubSpec, quant: str, out: Path, report: Report) -> Located:
    if not has_llama():
        raise Problem(
            f"Making {quant} needs llama.cpp, which is not installed. Run `{extra_command('llama')}`."
        )
    from gputop_llm.engines.llamacpp import files

    def vet(folder: ModelFolder | None) -> None:
        if folder and folder.declared_format:
            raise _already(folder.declared_format, quant)
        if folder:
            files.check_convertible(folder, quant)

    # Given the type, a repository or a folder of several GGUF files yields that one, or else its F16.
    source = locate(spec._replace(quant=spec.quant or quant), report, vet)
    if source.folder and source.folder.format != "F16":
        raise _already(source.folder.format, quant)
    step = files.last_step(source._replace(quant=quant), report)
    with _writing_new(out, step.most_bytes) as partial:
        step.write(partial)
    return source


def _already(model_format: str, quant: str) -> BadInput:
    return BadInput(f"This model is already {model_format}. Make {quant} from the unquantized one.")
