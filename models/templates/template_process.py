"""A script that renders one chat template: a request a line in, an answer a line out.

Jinja's sandbox keeps a template from Python, but not from looping for ever or filling the memory.
"""

import contextlib
import json
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

MOST_BYTES = 2**30
MOST_SECONDS = 5
MOST_GROWTH = 2**20


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: object, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which models were not trained on."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


def main() -> None:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    # macOS refuses this limit, as does a system whose own is lower. The time limit still holds.
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = _to_json
    jinja.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
    template = None
    for line in sys.stdin:
        signal.alarm(MOST_SECONDS)  # Unhandled, it ends the process even inside a C call.
        request = json.loads(line)
        try:
            template = template or jinja.from_string(request["source"])
            text = template.render(**request["variables"]).encode(errors="replace").decode()
            too_long = len(text) > 2 * len(line) + MOST_GROWTH
            answer = {"error": "it added over 1 MiB to the conversation"} if too_long else {"text": text}
        except Exception as error:
            answer = {"error": "it took over 1 GiB" if isinstance(error, MemoryError) else str(error)[:500]}
        signal.alarm(0)
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
