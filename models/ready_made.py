"""The GGUF and EXL2 repositories that the hub lists as quantizations of a model."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.models.spec import (
    HubSpec,
    exl2_bits,
    gguf_quant,
    hub_spec,
    match_gguf,
    model_ggufs,
    parse_spec,
)

_MOST_OF_A_FORMAT = 3
_USUAL_GGUF = ("Q4_K_M", "Q4_K_S", "Q4_0", "Q5_K_M", "Q8_0")
_USUAL_BITS = 4


class NotConvertible(BadInput):
    """The model cannot run in its own format, and no other can be made of it here."""


class Offer(NamedTuple):
    model: str
    """A MODEL that loads as it stands: with its usual quantization."""
    format: str
    downloads: int


def _gguf_model(repo: str, files: list[str]) -> str | None:
    quants = [*_USUAL_GGUF, *map(gguf_quant, model_ggufs(files))]
    quant = next((each for each in quants if len(match_gguf(files, each)) == 1), None)
    return f"{repo}:{quant}" if quant and quant.isidentifier() else None


def _exl2_model(repo: str, files: list[str]) -> str | None:
    from gputop_llm.models.hub import branches_of

    if any(name.endswith(".safetensors") for name in files):
        return repo
    widths = {branch: bits for branch in branches_of(repo) if (bits := exl2_bits(branch))}
    return f"{repo}@{min(widths, key=lambda name: abs(widths[name] - _USUAL_BITS))}" if widths else None


def _offer(entry: dict[str, Any], model_format: str) -> Offer | None:
    repo = str(entry["id"])
    if hub_spec(repo) is None:
        return None
    files = [str(file["rfilename"]) for file in entry.get("siblings") or ()]
    model = _gguf_model(repo, files) if model_format == "GGUF" else _exl2_model(repo, files)
    return Offer(model, model_format, int(entry.get("downloads") or 0)) if model else None


def ready_made(model: str) -> list[Offer]:
    """The most downloaded of each format. Raises Problem if it is no hub model, or the hub lists nothing."""
    from gputop_llm.models.hub import ask_api, explained

    spec = parse_spec(model)
    if not isinstance(spec, HubSpec):
        raise BadInput(f"{model} is not on the hub. Give a hub id, as owner/name.")
    offers = []
    with explained(spec):
        try:
            # The relation is a tag, which matches only in the hub's own spelling.
            relation = f"base_model:quantized:{ask_api(f'models/{spec.repo}')['id']}"
            for model_format in ("GGUF", "EXL2"):
                query = {"filter": [relation, model_format.lower()], "sort": "downloads", "direction": -1}
                listed = ask_api("models", query | {"limit": _MOST_OF_A_FORMAT, "full": "true"})
                offers += [_offer(entry, model_format) for entry in listed[:_MOST_OF_A_FORMAT]]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Problem("This hub does not list quantizations. Look on the model's own page.") from None
    return list(filter(None, offers))


@contextlib.contextmanager
def offering_ready_made(model: str) -> Iterator[None]:
    """Add the hub's ready-made versions to a refusal. None is ever loaded unless the user names it."""
    try:
        yield
    except NotConvertible as refusal:
        try:
            offers = ready_made(model)
        except Problem:
            offers = []
        if not offers:
            raise
        names = ", ".join(f"{offer.model} ({offer.format})" for offer in offers)
        raise NotConvertible(f"{refusal} Ready-made on the hub, to give as MODEL: {names}.") from None
