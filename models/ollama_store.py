"""The models that Ollama keeps on this machine. Its files are read; it need not be running."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from gputop_llm.core.errors import BadInput

# A user's own store, then those of the install script's service, of distributions' packages, and of the snap.
_STORES = (
    "~/.ollama/models",
    "/usr/share/ollama/.ollama/models",
    "/var/lib/ollama/.ollama/models",
    "/var/lib/ollama",
    "/var/snap/ollama/common/models",
)
_HOST, _LIBRARY = "registry.ollama.ai", "library"
_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*){0,2}(:\w[\w.-]*)?", re.ASCII)
_WEIGHTS, _ADAPTER = "application/vnd.ollama.image.model", "application/vnd.ollama.image.adapter"
_MOST_MANIFEST_BYTES = 2**20


def _stores() -> list[Path]:
    stated = os.environ.get("OLLAMA_MODELS")
    return [Path(os.path.expanduser(store)) for store in ([stated] if stated else _STORES)]  # noqa: PTH111


def _short_name(manifest: Path) -> str:
    """As `ollama list` shows it."""
    host, owner, model, tag = manifest.parts[-4:]
    return f"{host}/{owner}/{model}:{tag}".removeprefix(f"{_HOST}/").removeprefix(f"{_LIBRARY}/")


def _manifests() -> Iterator[Path]:
    for store in _stores():
        try:
            yield from sorted((store / "manifests").glob("*/*/*/*"))
        except OSError:
            continue  # The service's store is often closed to other users.


def ollama_models() -> list[str]:
    return list(dict.fromkeys(map(_short_name, _manifests())))


def ollama_file(name: str) -> Path | None:
    """The GGUF file of a name such as `llama3:8b`; None if Ollama has no such model here."""
    if not _NAME.fullmatch(name):
        return None
    wanted = (name if ":" in name else f"{name}:latest").lower()
    wanted = wanted.removeprefix(f"{_HOST}/").removeprefix(f"{_LIBRARY}/")
    manifest = next((each for each in _manifests() if _short_name(each).lower() == wanted), None)
    return _weights_file(name, manifest) if manifest else None


def _weights_file(name: str, manifest: Path) -> Path:
    damaged = BadInput(f"Ollama's files of {name} are damaged or unreadable. Run `ollama pull {name}`.")
    try:
        if not manifest.is_file() or manifest.stat().st_size > _MOST_MANIFEST_BYTES:
            raise damaged
        layers = json.loads(manifest.read_bytes())["layers"] or []
        digests = {layer["mediaType"]: str(layer["digest"]) for layer in layers}
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        raise damaged from None
    if _WEIGHTS not in digests or _ADAPTER in digests:
        raise BadInput(
            f"Ollama's {name} is not one GGUF file: it has an adapter, another format, or runs in the cloud. "
            f"Give Ollama's address instead: localhost:11434 --model {name}."
        )
    digest = re.fullmatch(r"sha256[:-]([0-9a-f]{64})", digests[_WEIGHTS])
    blob = manifest.parents[4] / "blobs" / f"sha256-{digest[1]}" if digest else None
    if blob is None or not os.access(blob, os.R_OK):
        raise damaged
    return blob.absolute()


def ollama_hint(name: str) -> str:
    """For a name that was not found and may have been meant for Ollama; otherwise empty."""
    if "/" in name or not _NAME.fullmatch(name):
        return ""
    model = name.partition(":")[0].lower()
    tags = [each for each in ollama_models() if each.partition(":")[0].lower() == model]
    if tags:
        return f" Ollama has {', '.join(tags)} here."
    if ":" not in name or ".gguf" in model:
        return ""
    return (
        f" For Ollama's model, run `ollama pull {name}`, or set OLLAMA_MODELS to a store that you can read."
    )
