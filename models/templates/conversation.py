"""A conversation as chat messages, or as plain text."""

from gputop_llm.core.commands import Generate


def messages(request: Generate) -> list[dict[str, str]]:
    said = [("system", request.settings.system)] if request.settings.system else []
    for turn in request.earlier:
        said += [("user", turn.prompt), ("assistant", turn.answer)]
    return [{"role": role, "content": text} for role, text in [*said, ("user", request.prompt)]]


def plain_text(request: Generate) -> str:
    """With no template, each turn continues the text before it."""
    opening = f"{request.settings.system}\n\n" if request.settings.system else ""
    return opening + "".join(turn.prompt + turn.answer for turn in request.earlier) + request.prompt
