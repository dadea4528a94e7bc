"""The user's settings, from a file and the environment. A variable beats the file."""

import os
from collections.abc import Iterator
from pathlib import Path

from gputop_llm.core.errors import BadInput

VERSION = 1
NAMES = (
    "ascii", "no_color", "light", "low_bandwidth", "interval", "threads", "context", "max_tokens",
    "measure_roofs", "api_key_file", "auth_file", "ca_file", "timeout", "no_text", "electricity", "years",
    "blocks", "read_only", "converter",
)  # fmt: skip
_MOST_CHARACTERS = 2**16


def config_dir() -> Path:
    """By hand, since importing platformdirs would take a tenth of the time of `gpus`."""
    base = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    return Path(base, "gputop-llm")


def _from_file(file: Path) -> dict[str, object]:
    import msgspec

    from gputop_llm.core.pasted import plain_toml
    from gputop_llm.store.text_files import read_text_file

    text = plain_toml(read_text_file(str(file), "its permissions"))
    try:
        if len(text) > _MOST_CHARACTERS:
            raise ValueError("it is over 64 KiB")
        stated = {key.replace("-", "_"): value for key, value in msgspec.toml.decode(text).items()}
    except (ValueError, RecursionError) as error:
        raise BadInput(
            f"{file} is not a valid settings file ({error}). Write lines such as: interval = 2"
        ) from None
    if (version := str(stated.pop("version", VERSION))) != str(VERSION):
        raise BadInput(
            f"{file} is of version {version}, and this release reads {VERSION}. Upgrade gputop-llm."
        )
    if unknown := stated.keys() - set(NAMES):
        raise BadInput(f"{file} has an unknown setting, '{min(unknown)}'. Use: {', '.join(NAMES)}.")
    return stated


def stated_settings() -> Iterator[tuple[str, str, str]]:
    """Each name, its text, and where that stands. A later one overrides an earlier."""
    file = config_dir() / "settings.toml"
    if os.path.isfile(file):  # noqa: PTH113
        yield from ((name, str(value), f"{name} in {file}") for name, value in _from_file(file).items())
    for name in NAMES:
        variable = f"GPUTOP_LLM_{name.upper()}"
        if os.environ.get(variable):
            yield name, os.environ[variable], variable
