"""Telling which server answers at an address, and what it says of its model."""

from typing import Any, NamedTuple

from gputop_llm.core.address import Address
from gputop_llm.core.errors import BadInput
from gputop_llm.core.model import ServerKind
from gputop_llm.models.formats.ggml_types import BY_NAME
from gputop_llm.models.formats.gguf_header import GgufHeader, GgufTensor
from gputop_llm.models.formats.tensors import positive
from gputop_llm.sensors.http import Http, Refused, objects, part

_OWNERS: dict[str, ServerKind] = {
    "llamacpp": "llama-server",
    "vllm": "vllm",
    "sglang": "sglang",
    "tabbyapi": "tabbyapi",
}


class Served(NamedTuple):
    kind: ServerKind
    model: str | None
    """What requests name; None leaves it to the server."""
    unchosen: str | None = None
    """Set if there are several models and none was named: watching can go on, generating cannot."""
    version: str | None = None
    context: int | None = None
    source: str | None = None
    """The path or hub id that the server loaded."""
    parameters: int | None = None
    bytes: int | None = None
    header: GgufHeader | None = None
    gpu_share: float | None = None
    """The part of a loaded model that is in VRAM, where the server says."""
    loaded: bool = True
    elsewhere: bool = False
    """The server only passes the requests on."""


async def optional(http: Http, url: str, body: object = None) -> Any:
    """None from a server that has no such page, or keeps it to itself."""
    try:
        return await http.json(url, body)
    except Refused:
        return None


def _text(value: object) -> str | None:
    return value[:4096] if isinstance(value, str) and value else None


def _choose(
    names: list[str], asked: str | None, loaded: list[str], where: str
) -> tuple[str | None, str | None]:
    if not names:
        return asked, None
    listing = ", ".join(names[:12]) + (f" and {len(names) - 12} more" if len(names) > 12 else "")
    if asked is not None:
        spellings = (asked.lower(), f"{asked.lower()}:latest")
        if (
            match := asked
            if asked in names
            else next((name for name in names if name.lower() in spellings), None)
        ):
            return match, None
        raise BadInput(f"{where} has no model '{asked}'. Give --model one of: {listing}.")
    likely = loaded or names
    return likely[0], None if len(
        likely
    ) == 1 else f"{where} has several models. Give --model one of: {listing}."


def _ollama_header(shown: object) -> GgufHeader | None:
    tensors, metadata = [], part(shown, "model_info")
    for entry in objects(part(shown, "tensors")):
        kind, dims = BY_NAME.get(str(entry.get("type"))), entry.get("shape")
        if kind is None or not isinstance(dims, list) or len(dims) > 4 or not all(map(positive, dims)):
            return None
        tensors.append(GgufTensor.of(str(entry.get("name")), tuple(dims), kind))
    if not tensors or not isinstance(metadata, dict):
        return None
    return GgufHeader({key: tuple(v) if isinstance(v, list) else v for key, v in metadata.items()}, tensors)


async def _ollama(http: Http, address: Address, asked: str | None, names: list[str]) -> Served:
    running = {
        str(e.get("name")): e for e in objects(part(await optional(http, f"{address.root}/api/ps"), "models"))
    }
    if not names:
        tags = await optional(http, f"{address.root}/api/tags")
        names = [str(entry.get("name")) for entry in objects(part(tags, "models"))]
    model, unchosen = _choose(names, asked, list(running), address.title)
    if model is None:
        unchosen = f"{address.title} has no model. Fetch one with `ollama pull`."
    shown = await optional(http, f"{address.root}/api/show", {"model": model}) if model else None
    entry = running.get(model or "")
    size, vram = positive(part(entry, "size")), positive(part(entry, "size_vram"))
    blob = next(
        (line[5:] for line in str(part(shown, "modelfile")).split("\n") if line.startswith("FROM /")), None
    )
    version = _text(part(await optional(http, f"{address.root}/api/version"), "version"))
    return Served(
        "ollama", model, unchosen, version,
        positive(part(entry, "context_length")), blob, header=_ollama_header(shown),
        gpu_share=(vram or 0) / size if size else None, loaded=entry is not None,
        elsewhere=bool(part(shown, "remote_host")),
    )  # fmt: skip


async def _is_ollama(http: Http, address: Address) -> bool:
    try:
        return (await http.text(f"{address.root}/")).strip() == "Ollama is running"
    except Refused:
        return False


async def identify(http: Http, address: Address, asked: str | None) -> Served:
    """Sends nothing that generates, loads or wakes a model; SGLang's /health would."""
    root, listing = address.root, None
    try:
        listing = await http.json(f"{address.api}/models")
    except Refused as refusal:
        if refusal.status not in (200, 400, 404, 405, 501):
            raise
    entries = [entry for entry in objects(part(listing, "data")) if _text(entry.get("id"))]
    names = [entry["id"] for entry in entries]
    kind = _OWNERS.get(str(part(entries, 0, "owned_by")).lower(), "openai")
    if kind == "openai" and await _is_ollama(http, address):
        return await _ollama(http, address, asked, names)
    current = await optional(http, f"{root}/v1/model") if kind == "tabbyapi" else None
    loaded = [
        e["id"] for e in entries if part(e, "status", "value") == "loaded" or e["id"] == part(current, "id")
    ]
    # An adapter is listed beside the model that it belongs to.
    bases = [entry["id"] for entry in entries if not entry.get("parent")]
    model, unchosen = _choose(names, asked, loaded or bases, address.title)
    entry = next((entry for entry in entries if entry["id"] == model), {})
    served = Served(
        kind, model, unchosen, context=positive(entry.get("max_model_len")), source=_text(entry.get("root"))
    )
    if kind == "llama-server":
        if entry.get("meta", {}) is None:
            raise Refused(f"{address.title} is still loading its model. Try again when it is ready.", 503)
        props = await optional(http, f"{root}/props")
        return served._replace(
            version=_text(part(props, "build_info")),
            context=positive(
                part(props, "default_generation_settings", "n_ctx") or part(entry, "meta", "n_ctx")
            ),
            source=_text(part(props, "model_path")),
            parameters=positive(part(entry, "meta", "n_params")),
            bytes=positive(part(entry, "meta", "size")),
        )
    if kind == "vllm":
        return served._replace(version=_text(part(await optional(http, f"{root}/version"), "version")))
    if kind == "sglang":
        info, about = [
            await optional(http, f"{root}/{page}") or await optional(http, f"{root}/get_{page}")
            for page in ("model_info", "server_info")
        ]
        return served._replace(version=_text(part(about, "version")), source=_text(part(info, "model_path")))
    return served._replace(context=positive(part(current, "parameters", "max_seq_len")) or served.context)
