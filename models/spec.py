"""What the user typed as MODEL: a path, an Ollama name, or a hub id or address, any with `:QUANT`."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from gputop_llm.core.address import HUB_SITE, is_address
from gputop_llm.core.errors import BadInput
from gputop_llm.models.formats.ggml_types import QUANTS
from gputop_llm.models.formats.gguf_header import SPLIT_SUFFIX
from gputop_llm.models.ollama_store import ollama_file, ollama_hint

_HUB_ID = re.compile(r"([A-Za-z0-9][\w.-]*/\w[\w.-]*)(?:@([\w./+-]+))?", re.ASCII)
_HUB_PAGE = re.compile(r"([^/]+/[^/]+)(?:/(tree|blob|resolve)/(refs/[^/]+/[^/]+|[^/]+)(?:/(.+))?)?")
_QUANT = re.compile(r"(.+):([\w.-]+)")
EXL2_WIDTHS = (2, 3, 4, 5, 6, 8)
EXL2_FAMILIES = ("LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM")
"""The widths that can be made here, and of which models."""


class LocalSpec(NamedTuple):
    path: Path
    quant: str | None
    ollama_name: str | None = None
    """Ollama's files are named by their hashes."""


class HubSpec(NamedTuple):
    repo: str
    revision: str | None
    quant: str | None
    file: str | None = None
    """The GGUF file that an address named."""

    @property
    def title(self) -> str:
        return f"{self.repo}@{self.revision}" if self.revision else self.repo


def names_a_server(text: str) -> bool:
    """Whether the text is a server's address, and not also the name of a file or folder."""
    return is_address(text) and not os.path.exists(text.strip())  # noqa: PTH110


def hub_spec(text: str) -> HubSpec | None:
    hub = _HUB_ID.fullmatch(text)
    return HubSpec(hub[1], hub[2], None) if hub else None


def _hub_page(address: str) -> HubSpec | None:
    """From the address of a model, a branch or a file. Only a GGUF file is a model by itself."""
    site = HUB_SITE.match(address)
    page = _HUB_PAGE.fullmatch(re.split(r"[?#]", address[site.end() :])[0].rstrip("/")) if site else None
    if page is None or not _HUB_ID.fullmatch(page[1]):
        return None
    revision, file = unquote(page[3] or "main"), unquote(page[4] or "")
    if ".." in f"{revision}/{file}".split("/") or file.startswith("/"):
        return None
    gguf = file if file.lower().endswith(".gguf") else None
    return HubSpec(page[1], None if revision == "main" else revision, None, gguf)


def parse_spec(text: str) -> LocalSpec | HubSpec:
    text = text.strip()
    readings: list[tuple[str, str | None]] = [(text, None)]
    if match := _QUANT.fullmatch(text):
        readings.append((match[1], match[2].upper()))
    for name, quant in readings:
        # These two never raise, whatever was typed.
        path = os.path.expanduser(name)  # noqa: PTH111
        if os.path.exists(path):  # noqa: PTH110
            return LocalSpec(Path(path).absolute(), quant)
    for name, quant in readings:
        # In `llama3:70b`, a tag that is not here must not be read as a quantization of `llama3:latest`.
        if (quant is None or quant in QUANTS) and (file := ollama_file(name)):
            return LocalSpec(file, quant, name)
    name, quant = readings[-1]
    is_file_name = name.lower().endswith((".gguf", ".safetensors"))
    hub = _hub_page(name) if HUB_SITE.match(name) or is_file_name else hub_spec(name.removesuffix("/"))
    if hub:
        return hub._replace(quant=quant)
    raise BadInput(
        f"No model at '{text}'. Give a model folder, a .gguf file, a server's address, or a hub id such as "
        f"HuggingFaceTB/SmolLM2-360M-Instruct.{ollama_hint(text)}"
    )


def model_ggufs(names: list[str]) -> list[str]:
    """One name per model among some files: no vision projectors, and no later parts of a split."""
    ggufs = (name for name in names if name.lower().endswith(".gguf") and "mmproj" not in name.lower())
    return sorted(filter(_is_first_part, ggufs))


def _is_first_part(name: str) -> bool:
    part = SPLIT_SUFFIX.search(name)
    return part is None or int(part[1]) == 1


def gguf_quant(name: str) -> str:
    """`Q4_K_M` for `Llama-3-8B.Q4_K_M.gguf`: what follows the last dot or hyphen."""
    stem = SPLIT_SUFFIX.sub(".gguf", name)[: -len(".gguf")]
    return re.split(r"[-./]", stem)[-1].upper()


def match_gguf(names: list[str], quant: str) -> list[str]:
    """The files of exactly that quantization: Q4_K is not Q4_K_M, and F16 is not BF16."""
    ending = re.compile(rf"(^|[-._/]){re.escape(quant)}(\.gguf)?$", re.IGNORECASE)
    return [name for name in model_ggufs(names) if ending.search(SPLIT_SUFFIX.sub(".gguf", name))]


def exl2_bits(name: str) -> float | None:
    """4.25 for `4.25`, `4.25bpw`, `4_25` or `4.25bpw-h6`: the ways in which branches are named."""
    match = re.fullmatch(r"(\d)(?:[._](\d+))?(?:bpw)?(?:[-_]h\d)?", name, re.IGNORECASE)
    return float(f"{match[1]}.{match[2] or 0}") if match else None


def exl2_name(bits: float) -> str:
    return f"{float(bits)}bpw"


def exl2_width(bits: float) -> int:
    """The bits as a whole width. A fractional rate is refused: mixing widths takes calibration."""
    if bits not in EXL2_WIDTHS:
        raise BadInput(
            f"{exl2_name(bits)} cannot be made here: rounding gives every layer one width. Choose from "
            f"{', '.join(map(exl2_name, EXL2_WIDTHS))}, or use a ready-made EXL2 version of the model."
        )
    return int(bits)


def choose_gguf(names: list[str], quant: str | None, where: str) -> str:
    """The file of that quantization; failing that, an unquantized one to make it from."""
    every = model_ggufs(names)
    matches = match_gguf(names, quant) if quant else every
    if not matches and quant in QUANTS:
        matches = (match_gguf(names, "F16") or match_gguf(names, "BF16"))[:1]
    if len(matches) == 1:
        return matches[0]
    if quant and matches:
        raise BadInput(
            f"{where} has several {quant} files. Put one of these after the colon: {', '.join(matches)}."
        )
    lacks = f"has no {quant} file" if quant else "holds several GGUF files"
    choices = ", ".join(dict.fromkeys(map(gguf_quant, every)))
    raise BadInput(f"{where} {lacks}. Add :QUANT to the name, with one of {choices}.")
