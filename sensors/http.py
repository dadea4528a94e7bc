"""HTTP with guards: verified TLS, timeouts, size limits, no redirect, and no secret in any message."""

import asyncio
import contextlib
import ssl
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.text import one_line
from gputop_llm.sensors.credentials import AUTH_VARIABLE, Credential, headers_for

CONNECT_TIMEOUT_S = 10
QUERY_TIMEOUT_S = 15
MAX_REPLY_BYTES = 64 * 2**20
_QUOTED_CHARACTERS = 300
_AUTH_PLACES = f"--auth-file or {AUTH_VARIABLE}"


class Refused(Problem):
    """The server answered, but not with what was asked for."""

    def __init__(self, message: str, status: int, quote: str = "") -> None:
        super().__init__(message, quote)
        self.status = status


class Http:
    """An HTTP client, to be made inside a running event loop.

    `key` is sent as a bearer token with every request, and each credential only to the URLs that it covers.
    """

    def __init__(
        self, key: str | None, ca_file: str | None, key_advice: str, credentials: Sequence[Credential] = ()
    ) -> None:
        self._key, self._key_advice, self._credentials = key, key_advice, credentials
        secrets = {key or "", *(secret for each in credentials for secret in each.secrets)} - {""}
        # The longest first, since one may be part of another.
        self.secrets = sorted(secrets, key=len, reverse=True)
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
            cookie_jar=aiohttp.DummyCookieJar(),
            trace_configs=[tracing],
        )

    async def close(self) -> None:
        await self._session.close()

    def quoted(self, said: object) -> str:
        """A server's error as one short line, with every secret removed."""
        while isinstance(said, dict):
            inner = said.get("error") or said.get("message") or said.get("detail")
            if not inner:
                break
            said = inner
        text = str(said)
        for secret in self.secrets:
            # A list or an object is written with its strings escaped.
            text = text.replace(secret, "[key]").replace(repr(secret)[1:-1], "[key]")
        return one_line(text)[:_QUOTED_CHARACTERS].rstrip(". ")

    @contextlib.asynccontextmanager
    async def request(
        self, url: str, body: object = None, stamps: dict[str, float] | None = None, patience_s: float = 0
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send a GET, or a POST if there is a body. `patience_s` replaces the usual timeout.

        A stream passes `stamps`: its key "sent" gets the time of sending, and the caller keeps the timeout.
        """
        patience_s = patience_s or QUERY_TIMEOUT_S
        timeout = aiohttp.ClientTimeout(patience_s if stamps is None else None, CONNECT_TIMEOUT_S)
        data = None if body is None else msgspec.json.encode(body)
        headers = self._headers(url, has_body=body is not None, is_stream=stamps is not None)
        host = urlsplit(url).netloc
        try:
            async with self._session.request(
                "GET" if data is None else "POST", url, data=data, headers=headers, timeout=timeout,
                allow_redirects=False, trace_request_ctx=stamps,
            ) as reply:  # fmt: skip
                if reply.status >= 300:
                    raise await self._refusal(url, reply)
                yield reply
        except (aiohttp.ClientError, asyncio.TimeoutError, OSError) as error:
            raise Problem(_explain(error, host, patience_s)) from None

    def _headers(self, url: str, has_body: bool, is_stream: bool) -> dict[str, str]:
        headers = {"user-agent": "gputop-llm"}
        if self._key:
            headers["authorization"] = f"Bearer {self._key}"
        if has_body:
            headers["content-type"] = "application/json"
        if is_stream:
            headers["accept-encoding"] = "identity"
        headers |= headers_for(self._credentials, url)
        return {name.title(): value for name, value in headers.items()}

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

    async def _refusal(self, url: str, reply: aiohttp.ClientResponse) -> Refused:
        host, status, raw = urlsplit(url).netloc, reply.status, await self.read(reply)
        try:
            said = self.quoted(msgspec.json.decode(raw))
        except (ValueError, RecursionError):
            said = "" if raw.lstrip().startswith(b"<") else self.quoted(raw[:65536].decode(errors="replace"))
        if status in (401, 403):
            return Refused(self._explain_denial(url, reply, said), status)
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

    def _explain_denial(self, url: str, reply: aiohttp.ClientResponse, said: str) -> str:
        """The message for a 401 or a 403: what the server lacks, and where the user can give it."""
        parts, sent = urlsplit(url), headers_for(self._credentials, url)
        host, status = parts.netloc, f"(HTTP {reply.status})"
        # An entry for the whole host would replace the API key on a server's other pages.
        path = parts.path if parts.path.endswith("/metrics") else ""
        entry = f'"{parts.scheme}://{host}{path}"'
        wants_login = reply.headers.get("WWW-Authenticate", "").lower().startswith("basic")
        if "no org id" in said.lower():  # The words of Mimir and Cortex.
            example = f'{entry} = {{headers = {{X-Scope-OrgID = "..."}}}}'
            return f"{host} needs a tenant {status}. Put this in {_AUTH_PLACES}: {example}"
        if wants_login and "authorization" not in sent:
            example = f'{entry} = {{user = "...", password = "..."}}'
            return f"{host} needs a user and a password {status}. Put this in {_AUTH_PLACES}: {example}"
        if "authorization" in sent or (sent and not self._key):
            return f"{host} refused its credentials {status}. Correct its entry in {_AUTH_PLACES}."
        return f"{host} {'refused the key' if self._key else 'needs a key'} {status}. {self._key_advice}"


async def _stamp_connected(_: object, context: SimpleNamespace, __: object) -> None:
    if context.trace_request_ctx is not None:
        context.trace_request_ctx["sent"] = time.monotonic()


def too_large(host: str) -> Problem:
    most = f"{MAX_REPLY_BYTES >> 20} MiB"
    return Problem(f"{host} sent over {most} in one reply, the most that is read. Check the address.")


def _explain(error: BaseException, host: str, patience_s: float) -> str:
    """A failed request in our own words, since the library's can hold the request's headers."""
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
        f"The connection to {host} was cut before the reply ended. "
        "The server may have restarted; see its log."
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
    """The objects in a list of outside JSON; none if it is not a list."""
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
