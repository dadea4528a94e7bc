"""Turning a conversation into the text a model expects. Templates are untrusted, so Jinja is sandboxed."""

import contextlib
import json
import re
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gputop_llm.core.commands import Generate
from gputop_llm.core.errors import BadInput
from gputop_llm.models.conversation import messages

# A tag of transformers that only marks spans for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?)\s*(end)?generation\s*([-+]?%\})")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


class ChatTemplate:
    def __init__(self, source: str, bos_token: str, eos_token: str) -> None:
        self._source = _GENERATION_TAG.sub(
            lambda m: f"{m[1]} {'endif' if m[2] else 'if true'} {m[3]}", source
        )
        self._tokens = {"bos_token": bos_token, "eos_token": eos_token}

    def prepare(self) -> None:
        """Compiling takes milliseconds, which must not land in a time to first token."""
        # A broken template is reported when it is used: --raw does not need it.
        with contextlib.suppress(Exception):
            _ = self._compiled

    @cached_property
    def _compiled(self) -> Template:
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = _to_json
        jinja.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        return jinja.from_string(self._source)

    def render(self, request: Generate) -> str:
        try:
            return self._compiled.render(
                messages=messages(request), add_generation_prompt=True, **self._tokens
            )
        except Exception as error:
            raise BadInput(
                f"The model's chat template failed: {error}. Use --raw to skip it.", str(error)
            ) from error
