"""Turning a conversation into the text a model expects. Templates are untrusted, so they render apart."""

import contextlib
import json
import re
import signal
import subprocess
import sys

from gputop_llm.core.commands import Generate
from gputop_llm.core.errors import BadInput
from gputop_llm.models.templates import template_process
from gputop_llm.models.templates.conversation import messages

# A tag of transformers that only marks spans for training.
_GENERATION_TAG = re.compile(r"(\{%[-+]?)\s*(end)?generation\s*([-+]?%\})")


def _why_it_ended(status: int) -> str:
    if status == -signal.SIGALRM:
        return f"it ran for over {template_process.MOST_SECONDS} s"
    return f"the process that renders it ended with status {status}"


class ChatTemplate:
    def __init__(self, source: str, bos_token: str, eos_token: str) -> None:
        self._source = _GENERATION_TAG.sub(
            lambda m: f"{m[1]} {'endif' if m[2] else 'if true'} {m[3]}", source
        )
        self._tokens = {"bos_token": bos_token, "eos_token": eos_token}
        self._process: subprocess.Popen[str] | None = None

    def prepare(self) -> None:
        """Start the renderer and compile the template now, so that no time to first token includes that."""
        # A broken template is reported when it is used: --raw does not need it.
        with contextlib.suppress(BadInput):
            self.render(Generate("Hello"))

    def render(self, request: Generate) -> str:
        variables = {"messages": messages(request), "add_generation_prompt": True, **self._tokens}
        pipe = subprocess.PIPE
        process = self._process = self._process or subprocess.Popen(
            [sys.executable, template_process.__file__], stdin=pipe, stdout=pipe, text=True
        )
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError):
            print(
                json.dumps({"source": self._source, "variables": variables}), file=process.stdin, flush=True
            )
        if line := process.stdout.readline():
            answer: dict[str, str] = json.loads(line)
        else:
            self._process, answer = None, {"error": _why_it_ended(process.wait())}
        if "error" in answer:
            raise BadInput(
                f"The model's chat template failed: {answer['error']}. Use --raw to skip it.", answer["error"]
            )
        return answer["text"]
