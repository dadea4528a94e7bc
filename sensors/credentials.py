"""Passwords, tokens and headers, each for the addresses that the user names. No message repeats one."""

import base64
import json
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import msgspec

from gputop_llm.core.errors import BadInput
from gputop_llm.core.pasted import plain_toml

AUTH_VARIABLE = "GPUTOP_LLM_AUTH"
VERSION = 1
EXPORTER_PORT, PROMETHEUS_PORT = 9400, 9090
_SCHEME_PORTS = {"http": 80, "https": 443}
_MOST_BYTES = 2**20
_EXAMPLE = '"host:9090" = {user = "me", password = "...", headers = {X-Scope-OrgID = "..."}}'
_HEADER_NAME, _HEADER_VALUE = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII), re.compile(r"[ -~]+")
_RESERVED_HEADERS = {"connection", "content-length", "content-type", "transfer-encoding", "accept-encoding"}
# A tenant's name is often a word that also stands in host names and answers.
_PUBLIC_HEADERS = {"x-scope-orgid", "host", "user-agent", "accept"}
# People paste the page that they have open, which is not where the requests go.
_PAGE_SUFFIX = re.compile(r"(/graph|/query|/api/v1/query|/v1|/v1/chat/completions|/v1/completions)$")


@dataclass(frozen=True)
class Scope:
    """The URLs that an entry applies to."""

    scheme: str | None
    host: re.Pattern[str]
    ports: tuple[int, ...]
    path: str

    def covers(self, url: str) -> bool:
        parts = urlsplit(url)
        return (
            self.scheme in (None, parts.scheme)
            and bool(self.host.fullmatch(parts.hostname or ""))
            and (parts.port or _SCHEME_PORTS[parts.scheme]) in self.ports
            and f"{parts.path}/".startswith(f"{self.path}/")
        )


@dataclass(frozen=True)
class Credential:
    scope: Scope
    headers: dict[str, str] = field(repr=False)
    """By lower-case name."""
    secrets: tuple[str, ...] = field(repr=False)
    """What must be removed from a server's words before they are shown."""


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    user: str | None = None
    password: str | None = None
    token: str | None = None
    headers: dict[str, str | int] = {}


def headers_for(credentials: Iterable[Credential], url: str) -> dict[str, str]:
    """The headers of every entry that covers the URL. Where two name the same header, the later wins."""
    covering = (each for each in credentials if each.scope.covers(url))
    return {name: value for each in covering for name, value in each.headers.items()}


def read_credentials(auth_file: str | None) -> tuple[Credential, ...]:
    """The entries of the file, followed by those of the environment variable."""
    from_file = _parse(_file_text(auth_file), "--auth-file") if auth_file else ()
    return (*from_file, *_parse(os.environ.get(AUTH_VARIABLE, ""), AUTH_VARIABLE))


def _file_text(name: str) -> str:
    # The name stays out of the message, in case a password was typed in its place.
    unreadable = BadInput(
        "Cannot read --auth-file as text. Give it the name of an ordinary file of up to 1 MiB; "
        f"put a command's output in {AUTH_VARIABLE} instead."
    )
    try:
        file = Path(name).expanduser()
        # A pipe would be empty by the time that the worker reads it.
        if not file.is_file() or file.stat().st_size > _MOST_BYTES:
            raise unreadable
        raw = file.read_bytes()
        return raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n").replace("\r", "\n")
    except (OSError, ValueError, RuntimeError):
        raise unreadable from None


def _parse(text: str, source: str) -> tuple[Credential, ...]:
    if not text.strip():
        return ()
    try:
        entries = msgspec.toml.decode(plain_toml(text))
    except (ValueError, RecursionError) as error:
        line = re.search(r"at line \d+(?=, column \d+\)$)", str(error))
        where = f" {line[0]}" if line else ""
        raise BadInput(f"{source} is not valid TOML{where}. Write entries such as: {_EXAMPLE}") from None
    if str(entries.pop("version", VERSION)) != str(VERSION):
        raise BadInput(f"{source} is not of version {VERSION}, which this release reads. Upgrade gputop-llm.")
    return tuple(
        _credential(address, entry, f"Entry {number} of {source}")
        for number, (address, entry) in enumerate(entries.items(), 1)
    )


def _credential(address: str, stated: object, where: str) -> Credential:
    try:
        entry = msgspec.convert(stated, _Entry)
    except msgspec.ValidationError:
        raise BadInput(
            f"{where} must be a quoted address with any of user, password, token and headers, each in "
            f"quotes. Write it as: {_EXAMPLE}"
        ) from None
    headers = {name.lower(): str(value).strip() for name, value in entry.headers.items()}
    has_login = entry.user is not None or entry.password is not None
    if has_login + (entry.token is not None) + ("authorization" in headers) > 1:
        raise BadInput(f"{where} has more than one of a user, a token and an Authorization header. Keep one.")
    if has_login:
        headers["authorization"] = _basic_authorization(entry, where)
    elif entry.token is not None:
        headers["authorization"] = f"Bearer {entry.token.strip().removeprefix('Bearer ')}"
    _check_headers(headers, where)
    private = [value for name, value in headers.items() if name not in _PUBLIC_HEADERS]
    without_scheme = headers.get("authorization", "").partition(" ")[2]
    secrets = tuple(filter(None, (*private, without_scheme, entry.password)))
    return Credential(_scope(address, where), headers, secrets)


def _basic_authorization(entry: _Entry, where: str) -> str:
    if entry.user is None or entry.password is None or ":" in entry.user:
        raise BadInput(f"{where} needs both a user, with no colon in it, and a password. Correct it.")
    return "Basic " + base64.b64encode(f"{entry.user}:{entry.password}".encode(errors="replace")).decode()


def _check_headers(headers: dict[str, str], where: str) -> None:
    for name, value in headers.items():
        if name in _RESERVED_HEADERS:
            raise BadInput(f"{where} sets the header {name}, which each request sets itself. Remove it.")
        if not _HEADER_NAME.fullmatch(name) or not _HEADER_VALUE.fullmatch(value):
            raise BadInput(
                f"{where} has a header that HTTP cannot carry. Give each a name of one word and a value "
                "of one line, in ASCII."
            )


def _scope(address: str, where: str) -> Scope:
    not_an_address = BadInput(
        f"{where} does not begin with an address. Write it as host:9090, node*:9400 or https://host/path."
    )
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname or "", parts.port
    except ValueError:
        raise not_an_address from None
    has_extras = "@" in parts.netloc or parts.query or parts.fragment
    if has_extras or parts.scheme not in ("", *_SCHEME_PORTS) or not re.fullmatch(r"[\w.:*-]+", host):
        raise not_an_address
    port = port or _SCHEME_PORTS.get(parts.scheme)
    ports = (port,) if port else (*_SCHEME_PORTS.values(), EXPORTER_PORT, PROMETHEUS_PORT)
    # A star never crosses a dot, so that node* does not cover node1.example.com.
    pattern = re.compile(r"[\w-]*".join(map(re.escape, re.split(r"\*+", host))))
    return Scope(parts.scheme or None, pattern, ports, _PAGE_SUFFIX.sub("", parts.path.rstrip("/")))
