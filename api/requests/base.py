"""How a request declares its fields, checks them, and becomes a function's keyword arguments."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import update_wrapper
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar, get_args

from gputop_llm.requests.defaults import checked, stored_defaults
from gputop_llm.requests.values import one_of

Arguments = ParamSpec("Arguments")
Asked = TypeVar("Asked", bound="Request")
Answer = TypeVar("Answer")


class Flag(NamedTuple):
    """Annotates a request's field with how its value is read, and how the command line shows it."""

    read: Callable[[Any], object]
    metavar: str | None
    help: str
    group: str | None = None
    choices: Sequence[str] | None = None
    repeats: Literal["append", "extend"] | None = None
    """Whether it may be given again: with one more value, or with one more list."""
    positional: bool = False
    spellings: tuple[str, ...] = ()
    """For a flag that is not simply the field's name."""
    dest: str | None = None
    """Its name among the parsed arguments, if that is not the field's."""
    short: str | None = None
    """One more spelling, which is llama.cpp's."""

    def read_one(self, value: object) -> object:
        return one_of(self.choices, self.read(value)) if self.choices else self.read(value)

    def check(self, value: object) -> object:
        if self.repeats == "append":
            return [self.read(item) for item in items(value)]
        return self.read_one(value)


def items(value: object) -> Iterable[object]:
    """The values of a flag that repeats: given as one, as a list, or as a mapping of pairs."""
    if isinstance(value, Mapping):
        return value.items()
    return value if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def flags_of(request_type: type) -> dict[str, Flag]:
    """By field name: the class's own first, then those of each base."""
    flags: dict[str, Flag] = {}
    for owner in request_type.__mro__:
        for name, annotation in inspect.get_annotations(owner).items():
            if hasattr(annotation, "__metadata__"):
                flags.setdefault(name, get_args(annotation)[1])
    return flags


@dataclasses.dataclass
class Request:
    """Making one reads and checks each of its flags, and raises BadInput for the first that is wrong."""

    def __post_init__(self) -> None:
        defaults = {field.name: field.default for field in dataclasses.fields(self)}
        for name, flag in flags_of(self.__class__).items():
            value = getattr(self, name)
            is_unset = value is None or (isinstance(value, list | tuple) and not value)
            if is_unset and defaults[name] is not dataclasses.MISSING:
                setattr(self, name, defaults[name])
            else:
                setattr(self, name, checked(name, flag.check, value))


def with_settings(request_type: Callable[..., Asked], *arguments: object, **keywords: object) -> Asked:
    """Make a request. What the keywords leave open comes from the environment and the settings file."""
    assert isinstance(request_type, type)
    readers = {
        name: flag.check for name, flag in flags_of(request_type).items() if keywords.get(name) is None
    }
    request: Asked = request_type(*arguments, **keywords | stored_defaults(readers))
    return request


def takes(
    request_type: Callable[Arguments, Asked],
) -> Callable[[Callable[[Asked], Answer]], Callable[Arguments, Answer]]:
    """Turn a function of a request into a function of that request's fields."""
    assert isinstance(request_type, type)
    takes_a_list = any(flag.positional and flag.repeats for flag in flags_of(request_type).values())

    def decorate(perform: Callable[[Asked], Answer]) -> Callable[Arguments, Answer]:
        def call(*arguments: Any, **keywords: Any) -> Answer:
            if takes_a_list and len(arguments) > 1:
                arguments = (arguments,)  # race(a, b) for race([a, b])
            return perform(with_settings(request_type, *arguments, **keywords))

        update_wrapper(call, perform)
        vars(call)["__signature__"] = _plain_signature(request_type, perform)
        return call

    return decorate


def _plain_signature(request_type: type, perform: Callable[..., object]) -> inspect.Signature:
    """What `help` and a notebook show: each field with its type, but not its Flag."""
    parameters = [
        each.replace(annotation=get_args(each.annotation)[0]) if each.name in flags_of(request_type) else each
        for each in inspect.signature(request_type).parameters.values()
    ]
    return inspect.Signature(parameters, return_annotation=inspect.signature(perform).return_annotation)
