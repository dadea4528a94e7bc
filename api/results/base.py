"""A result is a typed view of its command's JSON, so the two cannot differ."""

from collections.abc import Callable, Mapping
from functools import cache
from types import UnionType
from typing import TYPE_CHECKING, Any, get_args, get_origin

from gputop_llm.reports.formats import UNLIMITED_WIDTH, json_text

Fields = Mapping[str, object]


@cache
def attribute_types(record_type: type) -> dict[str, Any]:
    owners = reversed(record_type.__mro__)
    return {name: hint for owner in owners for name, hint in getattr(owner, "__annotations__", {}).items()}


def _typed(value: Any, hint: Any) -> Any:
    """A JSON value, with each object in it wrapped in the class that `hint` gives for it."""
    if get_origin(hint) is UnionType:
        hint = get_args(hint)[0]  # The other is None.
    inner = get_args(hint)[-1] if get_args(hint) else None
    if isinstance(value, list | tuple):
        return [_typed(item, inner) for item in value]
    if not isinstance(value, dict):
        return value
    if get_origin(hint) is dict:
        return {key: _typed(item, inner) for key, item in value.items()}
    return (hint or Record)(value)


class Record:
    """One JSON object, with an attribute for each key. A subclass declares their types."""

    def __init__(self, fields: Fields | Callable[[], Fields]) -> None:
        self._fields = fields if callable(fields) else lambda: fields

    def to_dict(self) -> dict[str, Any]:
        import json

        plain: dict[str, Any] = json.loads(json.dumps(self._fields()))
        return plain

    def __dir__(self) -> list[str]:
        return [*self._fields(), *(name for name in super().__dir__() if not name.startswith("_"))]

    def __repr__(self) -> str:
        shown = (
            f"{key}=..." if isinstance(value, dict | list | tuple) else f"{key}={value!r}"
            for key, value in self._fields().items()
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.to_dict(),)

    if not TYPE_CHECKING:  # A type checker should refuse a name that is not declared.

        def __getattr__(self, name: str) -> Any:
            hints = attribute_types(type(self))
            if name.startswith("_") or (name not in hints and name not in self._fields()):
                raise AttributeError(f"{type(self).__name__} has no '{name}'")
            return _typed(self._fields().get(name), hints.get(name))


class Result(Record):
    """What a function returns. `to_dict()` is what `--json` prints, and `str()` the plain report."""

    def __init__(self, fields: Fields | Callable[[], Fields], text: str | Callable[[int], str] = "") -> None:
        super().__init__(fields)
        self._text = text

    def to_dict(self) -> dict[str, Any]:
        import json

        plain: dict[str, Any] = json.loads(json_text(self._fields()))
        return plain

    def to_text(self, width: int = UNLIMITED_WIDTH) -> str:
        """The plain report, with its sentences wrapped at `width` columns."""
        return self._text(width) if callable(self._text) else self._text

    def __str__(self) -> str:
        return self.to_text()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.to_dict(), self.to_text())
