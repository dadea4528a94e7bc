"""Defaults for flags, from the settings file and the environment. A flag beats a variable, which beats the
file.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

from gputop_llm.core.errors import BadInput

VERSION = 1
NAMES = (
    "ascii", "no_color", "light", "low_bandwidth", "interval", "threads", "context", "max_tokens",
    "measure_roofs", "api_key_file", "ca_file", "timeout", "no_text", "electricity", "years",
)  # fmt: skip
_MOST_CHARACTERS = 2**16
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


def config_dir() -> Path:
    """By hand, since importing platformdirs would take a tenth of the time of `gpus`."""
    base = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")  # noqa: PTH111
    return Path(base, "gputop-llm")


def _from_file(file: Path) -> dict[str, object]:
    import msgspec

    from gputop_llm.cli.text_files import read_text_file

    text = read_text_file(str(file), "its permissions")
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


def _stated() -> Iterator[tuple[str, str, str]]:
    """Each name, its text, and where that stands."""
    file = config_dir() / "settings.toml"
    if os.path.isfile(file):  # noqa: PTH113
        yield from ((name, str(value), f"{name} in {file}") for name, value in _from_file(file).items())
    for name in NAMES:
        if text := os.environ.get(variable := f"GPUTOP_LLM_{name.upper()}"):
            yield name, text, variable


def apply_settings(parser: argparse.ArgumentParser) -> None:
    actions = {action.dest: action for action in parser._actions}
    for name, text, where in _stated():
        if action := actions.get(name):
            try:
                value = (
                    _SWITCH.get(text.lower())
                    if action.nargs == 0
                    else action.type(text)
                    if callable(action.type)
                    else text
                )
            except argparse.ArgumentTypeError as error:
                raise BadInput(f"{where}: {error}. Correct it.") from None
            if value is None or (action.choices and value not in action.choices):
                raise BadInput(
                    f"{where} is '{text}'. Write one of: {', '.join(action.choices or ('true', 'false'))}."
                )
            parser.set_defaults(**{name: value})
