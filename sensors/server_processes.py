"""Inference servers among this machine's processes. Nothing here opens a connection."""

import contextlib
import ipaddress
import re
import socket
from pathlib import Path
from typing import NamedTuple

import psutil

from gputop_llm.core.server_kinds import KNOWN_SERVERS

_LISTENING = "0A"


class ServerProcess(NamedTuple):
    kind: str
    pid: int
    user: str | None
    address: str
    port_seen: bool
    """False if the port is only what its flags or its kind suggest."""

    @property
    def title(self) -> str:
        return KNOWN_SERVERS[self.kind].title


def flag(words: list[str], *names: str) -> str | None:
    """The value of a flag that goes by any of these names."""
    for word, following in zip(words, [*words[1:], None], strict=False):
        name, equals, value = word.partition("=")
        if name.replace("_", "-") in names:
            return value if equals else following
    return None


def count_flag(words: list[str], *names: str) -> int | None:
    """The value of a flag, if it is a positive whole number."""
    text = flag(words, *names) or ""
    return int(text) if text.isdecimal() and len(text) < 6 and int(text) else None


def kind_of(process: psutil.Process) -> str | None:
    """The name of the dialect whose command line the process has."""
    with contextlib.suppress(psutil.Error):
        words = [word.replace(" ", "_") for word in process.cmdline()[:6]]
        # Only its folder names a server that is started as `python main.py`.
        if words[1:2] in (["main.py"], ["start.py"]):
            words[1] = f"{process.cwd().replace(' ', '_')}/{words[1]}"
        line = " ".join(words)
        for kind, known in KNOWN_SERVERS.items():
            if known.command and known.mark in line.lower() and re.match(known.command, line, re.IGNORECASE):
                return kind
    return None


def _asked_port(process: psutil.Process, kind: str) -> int:
    return count_flag(process.cmdline(), "--port") or KNOWN_SERVERS[kind].usual_port


def _host_name(ip: str) -> str:
    if ip in ("0.0.0.0", "::", "127.0.0.1", "::1"):
        return "localhost"
    return f"[{ip}]" if ":" in ip else ip


def _listed(process: psutil.Process, kind: str) -> ServerProcess:
    ip, port, bound = "127.0.0.1", _asked_port(process, kind), []
    with contextlib.suppress(psutil.AccessDenied):
        connections = getattr(process, "net_connections", None) or process.connections
        bound = [each.laddr for each in connections("tcp") if each.status == psutil.CONN_LISTEN]
    if bound:
        ip, port = min(bound, key=lambda pair: (pair[1] != port, pair[1]))
    return ServerProcess(kind, process.pid, process.username(), f"{_host_name(ip)}:{port}", bool(bound))


def find_servers() -> list[ServerProcess]:
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            # A server's children repeat its command line, or are its own private engines.
            kind = kind_of(process)
            if kind and not any(map(kind_of, process.parents())):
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


def _listener_among_servers(port: int) -> psutil.Process | None:
    """For a system on which only root may list all sockets, as macOS."""
    pids = [each.pid for each in find_servers() if each.port_seen and each.address.endswith(f":{port}")]
    return psutil.Process(pids[0]) if len(pids) == 1 else None


def _listener_of_another_user(port: int) -> psutil.Process | None:
    """The socket's process is hidden. A server counts if its user, port and network namespace all match."""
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


def listener(host: str, port: int) -> psutil.Process | None:
    """The one process here that answers at an address. For a tunnel, that is the tunnel."""
    ips = _own_addresses(host)
    if not ips:
        return None
    with contextlib.suppress(psutil.Error):
        try:
            listening = [each for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
        except psutil.AccessDenied:
            return _listener_among_servers(port)
        addresses = {(ip, port) for ip in (*ips, "0.0.0.0", "::")}
        pids = {each.pid for each in listening if tuple(each.laddr) in addresses}
        if len(pids) == 1:
            pid = pids.pop()
            return _listener_of_another_user(port) if pid is None else psutil.Process(pid)
    return None
