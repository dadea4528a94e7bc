"""The user's settings as defaults for flags and keywords."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from gputop_llm.core.errors import BadInput
from gputop_llm.requests.values import BadValue
from gputop_llm.store.settings import stated_settings

Value = TypeVar("Value")


def stored_defaults(readers: Mapping[str, Callable[[Any], object]]) -> dict[str, Any]:
    """The value of each setting that is stated and has a reader here."""
    defaults = {}
    for name, text, where in stated_settings():
        if name in readers:
            try:
                defaults[name] = readers[name](text)
            except BadValue as error:
                raise BadInput(f"{where}: {error}. Correct it.") from None
    return defaults


def checked(name: str, read: Callable[[Any], Value], value: object) -> Value:
    """Read one argument of a function that has no request class."""
    try:
        return read(value)
    except BadValue as error:
        raise BadInput(f"{name}: {error}. Correct it.") from None
