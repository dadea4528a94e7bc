"""The argument parser, with errors as BadInput and the user's settings as defaults."""

import argparse
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

from gputop_llm.core.errors import BadInput
from gputop_llm.requests.defaults import stored_defaults
from gputop_llm.requests.values import BadValue, one_of, switch

Value = TypeVar("Value")


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str, description: str, epilog: str, add_help: bool = True) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        # An abbreviation that works today would break when a flag is added.
        super().__init__(
            prog, None, description, epilog, formatter_class=formatter, add_help=add_help, allow_abbrev=False
        )
        self.add_argument("--no-gpu", action="store_true", help="never touch a GPU or its driver")

    def error(self, message: str) -> NoReturn:
        # The rest of the line may be a key.
        if "unrecognized" in message and re.search(r"--?[\w-]*(key|token)\b", message):
            raise BadInput(
                "A key is never a flag, which other users could read. Set GPUTOP_LLM_API_KEY, or use "
                "--api-key-file."
            )
        raise BadInput(f"{message}. See `{self.prog} --help`.")

    def parse_words(self, words: Sequence[str]) -> argparse.Namespace:
        """Flags may stand between the positional arguments, unless `--` ends them."""
        self.usage = self._short_usage()
        words = self._with_negative_values_attached(words)
        return self.parse_args(words) if "--" in words else self.parse_intermixed_args(words)

    def _with_negative_values_attached(self, words: Sequence[str]) -> list[str]:
        """Otherwise the -1 of `-ngl -1` would be taken for the dashboard's flag of that name."""
        attached: list[str] = []
        for word in words:
            before = self._option_string_actions.get(attached[-1]) if attached else None
            if word == "-1" and before and before.nargs is None:
                attached[-1] += "=-1"
            else:
                attached.append(word)
        return attached

    def format_help(self) -> str:
        """The commands and examples come first, and the flags after them."""
        formatter = self._get_formatter()
        formatter.add_usage(self.usage, self._actions, [])
        formatter.add_text(self.description)
        formatter.add_text(self.epilog)
        for group in self._action_groups:
            formatter.start_section(group.title)
            formatter.add_arguments(group._group_actions)
            formatter.end_section()
        return formatter.format_help()

    def _short_usage(self) -> str:
        formatter = self._get_formatter()
        needed = [action for action in self._actions if action.required or not action.option_strings]
        formatter.add_usage(None, needed, [], prefix="")
        return f"{' '.join(formatter.format_help().split())} [flags]"


def argument_type(read: Callable[[str], Value]) -> Callable[[str], Value]:
    """One of the library's readers as an argparse `type`, which shows the reader's own message."""

    def parse(text: str) -> Value:
        try:
            return read(text)
        except BadValue as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return parse


def _setting_reader(action: argparse.Action) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            value = action.type(text) if callable(action.type) else text
        except argparse.ArgumentTypeError as error:
            raise BadValue(str(error)) from None
        return one_of(list(action.choices), value) if action.choices else value

    return switch if action.nargs == 0 else read


def apply_settings(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(
        **stored_defaults({action.dest: _setting_reader(action) for action in parser._actions})
    )


def add_json(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object and nothing else")


def add_plain(parser: Parser) -> None:
    """For a command that has a screen of its own."""
    add_json(parser)
    parser.add_argument("--plain", action="store_true", help="print the result, even on a terminal")
