"""HTTP with guards: verified TLS, timeouts, size limits, no redirect, and no key in any message."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import AsyncIterator, Mapping
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.text import one_line

CONNECT_TIMEOUT_S = 10
QUERY_TIMEOUT_S = 15
MAX_REPLY_BYTES = 64 * 2**20
_QUOTED = 300


class Refused(Problem):
    """The server answered, but not with what was asked for."""

    def __init__(self, message: str, status: int, quote: str = "") -> None:
        super().__init__(message, quote)
        self.status = status


class Http:
    """Make it inside a running event loop."""

    def __init__(self, key: str | None, ca_file: str | None, key_advice: str) -> None:
        self._key, self._key_advice = key, key_advice
        try:
            tls: ssl.SSLContext | bool = ssl.create_default_context(cafile=ca_file) if ca_file else True
        except OSError as error:
            raise BadInput(
                f"Cannot use {ca_file} ({error.strerror}). Give --ca-file a PEM certificate."
            ) from error
        tracing = aiohttp.TraceConfig()
        tracing.on_connection_create_end.append(_stamp_connected)
        self._session = aiohttp.ClientSession(
            # A connection per request: none can have gone stale, and a closed one stops a generation.
            connector=aiohttp.TCPConnector(limit=0, ssl=tls, force_close=True),
            headers={"User-Agent": "gputop-llm"} | ({"Authorization": f"Bearer {key}"} if key else {}),
            cookie_jar=aiohttp.DummyCookieJar(),
            trace_configs=[tracing],
        )

    async def close(self) -> None:
        await self._session.close()

    def quoted(self, said: object) -> str:
        """A server's words for an error, fit to show."""
        while isinstance(said, dict) and (
            inner := said.get("error") or said.get("message") or said.get("detail")
        ):
            said = inner
        text = str(said).replace(self._key, "[key]") if self._key else str(said)
        return one_line(text)[:_QUOTED].rstrip(". ")

    @contextlib.asynccontextmanager
    async def request(
        self, url: str, body: object = None, stamps: dict[str, float] | None = None, patience_s: float = 0
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A POST if there is a body. For a stream, `stamps` gets the time it was `sent`, and the caller times
        it out.
        """
        patience_s = patience_s or QUERY_TIMEOUT_S
        timeout = aiohttp.ClientTimeout(patience_s if stamps is None else None, CONNECT_TIMEOUT_S)
        data, headers = None, {} if stamps is None else {"Accept-Encoding": "identity"}
        if body is not None:
            data, headers["Content-Type"] = msgspec.json.encode(body), "application/json"
        host = urlsplit(url).netloc
        try:
            async with self._session.request(
                "GET" if data is None else "POST", url, data=data, headers=headers, timeout=timeout,
                allow_redirects=False, trace_request_ctx=stamps,
            ) as reply:  # fmt: skip
                if reply.status >= 300:
                    raise await self._refusal(host, reply)
                yield reply
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError) as error:
            raise Problem(_explain(error, host, patience_s)) from None

    async def read(self, reply: aiohttp.ClientResponse) -> bytes:
        data = bytearray()
        async for part in reply.content.iter_any():
            data += part
            if len(data) > MAX_REPLY_BYTES:
                raise too_large(reply.url.host or "")
        return bytes(data)

    async def text(self, url: str) -> str:
        async with self.request(url) as reply:
            return (await self.read(reply)).decode(errors="replace")

    async def json(self, url: str, body: object = None, patience_s: float = 0) -> Any:
        async with self.request(url, body, patience_s=patience_s) as reply:
            data = await self.read(reply)
        try:
            return msgspec.json.decode(data)
        except (ValueError, RecursionError):
            raise Refused(f"{url} did not answer with JSON. Check the address.", 200) from None

    async def _refusal(self, host: str, reply: aiohttp.ClientResponse) -> Refused:
        status, raw = reply.status, await self.read(reply)
        try:
            said = self.quoted(msgspec.json.decode(raw))
        except (ValueError, RecursionError):
            said = "" if raw.lstrip().startswith(b"<") else self.quoted(raw[:65536].decode(errors="replace"))
        if status in (401, 403):
            fault = "refused the key" if self._key else "needs a key"
            return Refused(f"{host} {fault} (HTTP {status}). {self._key_advice}", status)
        if status < 400:
            target = self.quoted(reply.headers.get("Location", "").partition("?")[0])
            return Refused(
                f"{host} redirects to {target}, which is not followed. If you trust it, give that address.",
                status,
            )
        if status == 503 and "load" in said.lower().replace("overload", ""):
            return Refused(f"{host} is still loading its model. Try again when it is ready.", status)
        fix = "Check the address and --model" if status in (404, 405) else "See the server's log"
        return Refused(f"{host} answered HTTP {status}{f': {said}' if said else ''}. {fix}.", status, said)


async def _stamp_connected(_: object, context: SimpleNamespace, __: object) -> None:
    if context.trace_request_ctx is not None:
        context.trace_request_ctx["sent"] = time.monotonic()


def too_large(host: str) -> Problem:
    return Problem(
        f"{host} sent over {MAX_REPLY_BYTES >> 20} MiB in one reply, the most that is read. Check the "
        "address."
    )


def _explain(error: BaseException, host: str, patience_s: float) -> str:
    """Never the library's own words, which can hold a request's headers."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        reason = getattr(error.certificate_error, "verify_message", "not trusted")
        return f"The certificate of {host} fails verification ({reason}). For a private CA, use --ca-file."
    if isinstance(error, aiohttp.ClientSSLError):
        return f"No TLS connection to {host}. If it speaks plain HTTP, write http://."
    if isinstance(error, aiohttp.ClientConnectorError):
        if isinstance(error.os_error, ConnectionRefusedError) or "Connect call failed" in str(error.os_error):
            return f"{host} refused the connection. Start the server, or check the port."
        return f"Cannot reach {host} ({error.os_error.strerror}). Check the address and the network."
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return f"No connection to {host} within {CONNECT_TIMEOUT_S} s. Check the address and the firewall."
    if isinstance(error, asyncio.TimeoutError):
        return f"{host} timed out after {patience_s:g} s. It may be overloaded; see its log."
    if isinstance(error, aiohttp.ClientResponseError | aiohttp.InvalidURL):
        return f"{host} does not speak HTTP there. Check the port, and http:// against https://."
    return (
        f"The connection to {host} was cut before the reply ended. The server may have restarted; see its "
        "log."
    )


def part(value: object, *path: str | int) -> Any:
    """What lies at a path in outside JSON; None if anything on the way is missing or of another kind."""
    for step in path:
        if isinstance(step, str):
            value = value.get(step) if isinstance(value, Mapping) else None
        else:
            value = value[step] if isinstance(value, list) and step < len(value) else None
    return value


def objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
