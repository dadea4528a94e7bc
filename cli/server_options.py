"""The flags for a model that is a server, and for the GPUs of other machines."""

import argparse
import os
from typing import TYPE_CHECKING

from gputop_llm.cli.options import Parser, seconds, utf8, within
from gputop_llm.core.errors import BadInput

if TYPE_CHECKING:
    from gputop_llm.core.commands import ServerOptions
    from gputop_llm.sensors.fleets.polling import Sources

METRICS_KEY_VARIABLE = "GPUTOP_LLM_METRICS_KEY"


def _add_ca_file(group: argparse._ArgumentGroup) -> None:
    group.add_argument("--ca-file", metavar="PEM", help="trust this certificate authority, for https")


def add_server(parser: Parser, one_model: bool = True) -> None:
    group = parser.add_argument_group("a server as MODEL (its key is read from GPUTOP_LLM_API_KEY)")
    add = group.add_argument
    if one_model:
        add("--model", dest="served", type=utf8, metavar="NAME", help="which of the server's models")
    add("--shape", type=utf8, metavar="MODEL", help="a model whose headers give the shape, for the verdict")
    add("--api-key-file", metavar="FILE", help="read the key from this file instead")
    add(
        "--server-pid",
        type=within(int, 1, 2**22),
        metavar="PID",
        help="its process here, if a container hides it",
    )
    add(
        "--timeout",
        type=seconds,
        default=300,
        metavar="S",
        help="the longest silence in a reply (default: 300)",
    )
    _add_ca_file(group)


def add_fleet(parser: Parser, ca_file: bool = False) -> None:
    group = parser.add_argument_group(f"many machines (a key is read from {METRICS_KEY_VARIABLE})")
    group.add_argument(
        "--dcgm", action="append", default=[], metavar="URL", help="a dcgm-exporter; repeatable"
    )
    group.add_argument(
        "--prometheus", action="append", default=[], metavar="URL", help="a Prometheus that scrapes them"
    )
    if ca_file:
        _add_ca_file(group)


def _checked_key(key: str, source: str) -> str:
    key = key.strip().removeprefix("Bearer ")
    if not key or not all("!" <= character <= "~" for character in key):
        raise BadInput(f"{source} must hold the key alone: one word of ASCII. It is empty, or holds more.")
    return key


def _ca_file(args: argparse.Namespace) -> str | None:
    from gputop_llm.cli.text_files import opened, user_path

    if args.ca_file is None:
        return None
    with opened(args.ca_file, "--ca-file"):
        return str(user_path(args.ca_file))


def server_options(args: argparse.Namespace) -> "ServerOptions":
    """Also leaves the key in the environment, where a worker finds it and no recording does."""
    from gputop_llm.cli.text_files import read_text_file
    from gputop_llm.core.commands import KEY_VARIABLE, ServerOptions

    if args.api_key_file:
        # A key typed here by mistake must not come back in the message.
        try:
            text = read_text_file(args.api_key_file, "the name")
        except BadInput:
            raise BadInput(
                "Cannot read --api-key-file as text. Give it the name of a file that holds the key."
            ) from None
        os.environ[KEY_VARIABLE] = _checked_key(text, "--api-key-file")
    elif os.environ.get(KEY_VARIABLE):
        os.environ[KEY_VARIABLE] = _checked_key(os.environ[KEY_VARIABLE], KEY_VARIABLE)
    return ServerOptions(
        getattr(args, "served", None), args.shape, args.server_pid, _ca_file(args), args.timeout
    )


def fleet_sources(args: argparse.Namespace) -> "Sources | None":
    if not args.dcgm and not args.prometheus:
        return None
    from gputop_llm.core.address import parse_address
    from gputop_llm.sensors.fleets.polling import Sources

    key = os.environ.get(METRICS_KEY_VARIABLE)
    exporters, prometheus = (
        tuple(dict.fromkeys(parse_address(url, port) for url in urls))
        for urls, port in ((args.dcgm, 9400), (args.prometheus, 9090))
    )
    return Sources(
        exporters, prometheus, _checked_key(key, METRICS_KEY_VARIABLE) if key else None, _ca_file(args)
    )
