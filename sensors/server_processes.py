"""Inference servers among this machine's processes. Nothing here opens a connection."""

import contextlib
import ipaddress
import re
import socket
from pathlib import Path
from typing import NamedTuple

import psutil

from gputop_llm.core.model import ServerKind

_SIGNS: dict[ServerKind, tuple[str, int]] = {
    "llama-server": (r"^\S*llama-server(\s|$)", 9931),
    "ollama": (r"^\S*ollama serve", 11434),
    "vllm": (r"^(\S*python\S* (-\w+ )*)?(\S*vllm serve|vllm\.entrypoints\.\S*api_server)", 8000),
    "sglang": (r"^(\S*python\S* (-\w+ )*)?(\S*sglang serve|sglang\.launch_server)", 30000),
    "tabbyapi": (r"^\S*python\S* (-\w+ )*\S*tabby\S*(main|start)\.py", 5000),
}
_LISTENING = "0A"


class ServerProcess(NamedTuple):
    kind: ServerKind
    pid: int
    user: str | None
    address: str
    port_seen: bool
    """False if the port is only what its flags or its kind suggest."""


def flag(words: list[str], *names: str) -> str | None:
    for word, following in zip(words, [*words[1:], None], strict=True):
        name, equals, value = word.replace("_", "-").partition("=")
        if name in names:
            return value if equals else following
    return None


def kind_of(process: psutil.Process) -> ServerKind | None:
    with contextlib.suppress(psutil.Error):
        words = [word.replace(" ", "_") for word in process.cmdline()[:6]]
        # TabbyAPI is `python main.py`: only its folder names it.
        if words[1:2] in (["main.py"], ["start.py"]):
            words[1] = f"{process.cwd().replace(' ', '_')}/{words[1]}"
        line = " ".join(words)
        return next(
            (kind for kind, (sign, _) in _SIGNS.items() if re.search(sign, line, re.IGNORECASE)), None
        )
    return None


def _asked_port(process: psutil.Process, kind: ServerKind) -> int:
    port = flag(process.cmdline(), "--port") or ""
    return int(port) if port.isdecimal() else _SIGNS[kind][1]


def _listed(process: psutil.Process, kind: ServerKind) -> ServerProcess:
    host, port, seen = "localhost", _asked_port(process, kind), False
    with contextlib.suppress(psutil.AccessDenied):
        connections = getattr(process, "net_connections", None) or process.connections
        if bound := [each.laddr for each in connections("tcp") if each.status == psutil.CONN_LISTEN]:
            (ip, port), seen = (
                next((pair for pair in bound if pair[1] == port), min(bound, key=lambda pair: pair[1])),
                True,
            )
            host = (
                "localhost" if ip in ("0.0.0.0", "::", "127.0.0.1", "::1") else f"[{ip}]" if ":" in ip else ip
            )
    return ServerProcess(kind, process.pid, process.username(), f"{host}:{port}", seen)


def find_servers() -> list[ServerProcess]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            # A server's children repeat its command line, or are its own private engines.
            if (kind := kind_of(process)) and not any(map(kind_of, process.parents())):
                found.append(_listed(process, kind))
    return found


def _own_addresses(host: str) -> set[str]:
    """What the host resolves to, if all of it is this machine."""
    ours = {
        each.address.partition("%")[0] for addresses in psutil.net_if_addrs().values() for each in addresses
    }
    try:
        ips = {str(entry[4][0]) for entry in socket.getaddrinfo(host, None)}
    except (OSError, UnicodeError):
        return set()
    return ips if all(ip in ours or ipaddress.ip_address(ip).is_loopback for ip in ips) else set()


def _listeners(pid: int | str, port: int) -> set[tuple[str, str]]:
    """The owner and the inode of each socket on the port, in that process's network namespace."""
    rows = []
    for table in ("tcp", "tcp6"):
        with contextlib.suppress(OSError):
            rows += [line.split() for line in Path(f"/proc/{pid}/net/{table}").read_text().splitlines()[1:]]
    return {(row[7], row[9]) for row in rows if row[3] == _LISTENING and row[1].endswith(f":{port:04X}")}


def listener(host: str, port: int) -> psutil.Process | None:
    """The one process here that answers at an address. For a tunnel, that is the tunnel."""
    ips = _own_addresses(host)
    with contextlib.suppress(psutil.Error):
        pids = {
            each.pid
            for each in (psutil.net_connections("tcp") if ips else ())
            if each.status == psutil.CONN_LISTEN
            and each.laddr
            and each.laddr[1] == port
            and each.laddr[0] in {*ips, "0.0.0.0", "::"}
        }
        if len(pids) != 1:
            return None
        if (pid := pids.pop()) is not None:
            return psutil.Process(pid)
        # Another user's socket: it counts if that user runs a server on this port, in our network namespace.
        sockets = _listeners("self", port)
        for server in find_servers():
            process = psutil.Process(server.pid)
            same_user = {owner for owner, _ in sockets} == {str(process.uids().effective)}
            if (
                same_user
                and _asked_port(process, server.kind) == port
                and _listeners(server.pid, port) == sockets
            ):
                return process
    return None
