"""A server's settings, from its command line, its environment or its pages.

Only the flags that a dialect lists are read, so that no key or password is ever taken along.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import psutil

from gputop_llm.core.server_settings import positive_count
from gputop_llm.sensors.command_line import masked_words

Flags = Mapping[str, str]
"""Values by the flag's long name. A switch that is given has the value `on`."""
ON = "on"
_OFF = ("", "0", "false", "off", "no", "disabled")


class Flag(NamedTuple):
    names: str
    """Its spellings, parted by spaces, the long name first."""
    variable: str | None = None
    is_switch: bool = False

    @property
    def name(self) -> str:
        return self.names.partition(" ")[0]


def _safe(value: str) -> str:
    """A value may be a URL or a JSON object that holds a secret."""
    return "".join(masked_words([value]))


def from_words(known: Iterable[Flag], words: Sequence[str]) -> dict[str, str]:
    """The last of a repeated flag counts, as it does for the servers."""
    by_spelling = {spelling: flag for flag in known for spelling in flag.names.split()}
    found = {}
    for position, word in enumerate(words):
        spelling, equals, value = word.partition("=")
        flag = by_spelling.get(spelling.replace("_", "-"))
        if flag is None:
            continue
        following = words[position + 1] if position + 1 < len(words) else "--"
        if flag.is_switch or (not equals and following.startswith("--")):
            found[flag.name] = ON
        else:
            found[flag.name] = _safe(value if equals else following)
    return found


def from_page(known: Iterable[Flag], page: object) -> dict[str, str]:
    """From a JSON object whose keys are flags without their dashes."""
    words = []
    for key, value in page.items() if isinstance(page, dict) else ():
        if isinstance(value, str | int | float) and value is not False:
            words.append(f"--{key}={value}")
    return from_words(known, words)


def of_process(known: Sequence[Flag], process: psutil.Process) -> dict[str, str]:
    """A flag overrides a variable. Another user's variables cannot be read."""
    found = {}
    with contextlib.suppress(psutil.Error, OSError):
        environment = process.environ()
        for flag in known:
            value = environment.get(flag.variable or "", "")
            if value and not (flag.is_switch and value.lower() in _OFF):
                found[flag.name] = ON if flag.is_switch else _safe(value)
    with contextlib.suppress(psutil.Error):
        found |= from_words(known, process.cmdline())
    return found


def count(flags: Flags, name: str) -> int | None:
    return positive_count(flags.get(name, ""))


def is_set(flags: Flags, name: str) -> bool:
    """Whether it is given, and is neither off nor zero."""
    return flags.get(name, "").lower() not in (*_OFF, "0.0", "none")


# vLLM's and SGLang's, which other servers copy.
PARALLEL_FLAGS = (
    Flag("--tensor-parallel-size -tp --tp-size --tp"),
    Flag("--pipeline-parallel-size -pp --pp-size"),
    Flag("--data-parallel-size -dp --dp-size --dp"),
    Flag("--attn-dp-size"),
)
