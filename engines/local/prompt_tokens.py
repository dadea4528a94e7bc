"""From a request to the tokens that an engine starts from."""

import time

from gputop_llm.core.commands import CountPrompt, Generate
from gputop_llm.core.errors import BadInput
from gputop_llm.core.events import PromptCounted
from gputop_llm.engines.engine import BasicEngine
from gputop_llm.models.templates.conversation import plain_text


def prompt_tokens(engine: BasicEngine, request: Generate) -> list[int]:
    template = None if request.settings.raw else engine.template
    # A template writes its own BOS.
    return engine.encode(template.render(request) if template else plain_text(request), not template)


def count_prompt(engine: BasicEngine, command: CountPrompt) -> PromptCounted:
    try:
        tokens = len(prompt_tokens(engine, command.request))
    except BadInput:  # Sending the prompt will report it.
        tokens = None
    return PromptCounted(time.monotonic(), command.number, tokens)
