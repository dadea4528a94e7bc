"""Keys and certificates for servers and fleets. A key is never part of a request, which may be shown."""

import os
from collections.abc import Iterable
from typing import TYPE_CHECKING

from gputop_llm.core.errors import BadInput

if TYPE_CHECKING:
    from gputop_llm.sensors.fleets.polling import Sources

METRICS_KEY_VARIABLE = "GPUTOP_LLM_METRICS_KEY"
AUTH_FILE_HELP = "a TOML file of passwords and headers, by address"


def _checked_key(key: str, source: str) -> str:
    key = key.strip().removeprefix("Bearer ")
    if not key or not all("!" <= character <= "~" for character in key):
        raise BadInput(f"{source} must hold the key alone: one word of ASCII. It is empty, or holds more.")
    return key


def _key_in(variable: str) -> str | None:
    key = os.environ.get(variable)
    return _checked_key(key, variable) if key else None


def read_api_key(api_key_file: str | None) -> str | None:
    """A server's key, from the file if there is one and else from the environment."""
    from gputop_llm.core.commands import KEY_VARIABLE
    from gputop_llm.store.text_files import read_text_file

    if not api_key_file:
        return _key_in(KEY_VARIABLE)
    try:
        text = read_text_file(api_key_file, "the name")
    except BadInput:
        # A key typed in place of the file's name must not come back in the message.
        raise BadInput(
            "Cannot read --api-key-file as text. Give it the name of a file that holds the key."
        ) from None
    return _checked_key(text, "--api-key-file")


def readable_ca_file(ca_file: str | None) -> str | None:
    from gputop_llm.store.text_files import opened, user_path

    if ca_file is None:
        return None
    with opened(ca_file, "--ca-file"):
        return str(user_path(ca_file))


def readable_auth_file(auth_file: str | None) -> str | None:
    """The file's name, once its entries are known to be valid. Only then may the name be recorded."""
    if auth_file:
        from gputop_llm.sensors.credentials import read_credentials

        read_credentials(auth_file)
    return auth_file


def fleet_sources(
    dcgm: Iterable[str], prometheus: Iterable[str], ca_file: str | None, auth_file: str | None = None
) -> "Sources | None":
    """The addresses of a fleet with their keys and certificates; None if no address is given."""
    if not dcgm and not prometheus:
        return None
    from gputop_llm.core.address import Address, parse_address
    from gputop_llm.sensors.credentials import EXPORTER_PORT, PROMETHEUS_PORT, read_credentials
    from gputop_llm.sensors.fleets.polling import Sources

    def addresses(urls: Iterable[str], port: int) -> tuple[Address, ...]:
        urls = [urls] if isinstance(urls, str) else urls or ()
        return tuple(dict.fromkeys(parse_address(url, port) for url in urls))

    return Sources(
        addresses(dcgm, EXPORTER_PORT),
        addresses(prometheus, PROMETHEUS_PORT),
        _key_in(METRICS_KEY_VARIABLE),
        readable_ca_file(ca_file),
        read_credentials(auth_file),
    )
