"""The settings that can change while the dashboard runs, as the text of a form."""

import dataclasses
from collections.abc import Mapping

from gputop_llm.core.commands import Load
from gputop_llm.core.errors import BadInput
from gputop_llm.core.model import ModelInfo
from gputop_llm.requests.run import DashboardRequest

SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty", "seed")
GENERATION = (*SAMPLING, "max_tokens", "system")
LOADING = ("context", "kv", "threads", "draft", "draft_tokens")


def as_texts(request: DashboardRequest, load: Load) -> dict[str, str]:
    """Each setting in force. One that is left to the engine or to chance is empty."""
    settings = request.settings()
    values = {name: getattr(settings.sampling, name) for name in SAMPLING}
    values |= {"max_tokens": settings.max_tokens, "system": settings.system}
    values |= {name: getattr(load, name) for name in LOADING}
    return {
        name: "" if value is None else f"{value:g}" if isinstance(value, float) else str(value)
        for name, value in values.items()
    }


def adjusted(request: DashboardRequest, changes: Mapping[str, object]) -> DashboardRequest:
    """Read each value as its flag would be read. An empty one goes back to the default."""
    if unknown := changes.keys() - {*GENERATION, *LOADING}:
        raise BadInput(f"{min(unknown)} cannot be changed here. Use: {', '.join(GENERATION + LOADING)}.")
    values: dict[str, object] = {name: None if value == "" else value for name, value in changes.items()}
    if "temperature" in values:
        values["greedy"] = False
    if values.get("draft", "") in (None, "none"):
        values.setdefault("draft_tokens", None)
    return dataclasses.replace(request, **values)  # type: ignore[arg-type]


def needs_reload(old: Load, new: Load, model: ModelInfo) -> bool:
    """Whether the loaded model would be any different. Raises BadInput for what it cannot take."""
    changed = [name for name in LOADING if getattr(old, name) != getattr(new, name)]
    if changed and model.server:
        raise BadInput(f"{changed[0]} is the server's own setting. Restart the server to change it.")
    trained = model.shape.trained_context if model.shape else None
    if "context" in changed and new.context and trained and new.context > trained:
        raise BadInput(f"context: this model was trained for {trained:,} tokens. Use that or less.")
    makes_no_difference = {
        "context": new.context == model.context,
        "threads": model.threads in (None, new.threads),
        "draft_tokens": new.draft is None,
    }
    return any(not makes_no_difference.get(name) for name in changed)
