"""`gputop-llm completion`: a script that completes commands and flags, made from the real parsers."""

import argparse
import importlib

import shtab

from gputop_llm.cli.main import COMMANDS
from gputop_llm.cli.parser import Parser

_EPILOG = """\
examples:
  gputop-llm completion bash > ~/.local/share/bash-completion/completions/gputop-llm
  gputop-llm completion zsh > ~/.zfunc/_gputop-llm
"""
_PATHS = ("MODEL", "FILE", "PATH", "CSV", "PEM", "OLD", "NEW")


def arguments() -> Parser:
    parser = Parser("gputop-llm completion", "Print a completion script for a shell.", _EPILOG)
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])
    return parser


def _parser_of(command: str) -> Parser:
    parser: Parser = importlib.import_module(f"gputop_llm.cli.{command}").arguments()
    for action in parser._actions:
        if action.metavar in _PATHS:
            vars(action)["complete"] = shtab.FILE
    return parser


def main(args: argparse.Namespace) -> int:
    root = _parser_of("dashboard")
    # A shell can offer commands or a model in the first place, not both.
    root._actions[:] = [action for action in root._actions if action.option_strings]
    commands = root.add_subparsers(parser_class=argparse.ArgumentParser)
    for name in COMMANDS:
        own = _parser_of(name)
        commands.add_parser(name, parents=[own], add_help=False, help=own.description)
    print(shtab.complete(root, args.shell))
    return 0
