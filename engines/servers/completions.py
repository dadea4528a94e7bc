"""Asking a server for tokens, in its own dialect."""

import asyncio
import time
from collections.abc import Coroutine
from enum import IntEnum
from functools import partial
from typing import Any

from gputop_llm.core.address import Address
from gputop_llm.core.errors import Problem
from gputop_llm.engines.servers.dialect import Ask, Json, Served
from gputop_llm.engines.servers.kinds import dialect_of
from gputop_llm.engines.servers.reply import Reply
from gputop_llm.engines.servers.streams import read_events, read_json_lines
from gputop_llm.sensors.http import Http, Refused

_WHOLE = ("length", "stop", "tool_calls", "function_call", "eos_token", "content_filter")


class _Fields(IntEnum):
    """How much a request holds beyond the basics. An unknown server may refuse any of it."""

    ALL = 0
    STANDARD = 1
    """OpenAI's own, which include the request for token counts."""
    BASIC = 2


def _body(served: Served, ask: Ask, plain: bool, fields: _Fields) -> Json:
    sampling = ask.settings.sampling
    body: Json = {"model": served.model, "stream": True, "max_tokens": ask.settings.max_tokens}
    body |= {"seed": sampling.seed, "temperature": sampling.temperature, "top_p": sampling.top_p}
    body |= {"prompt": ask.text} if plain else {"messages": ask.messages}
    if fields < _Fields.BASIC:
        body["stream_options"] = {"include_usage": True}
    if fields == _Fields.ALL:
        body |= dialect_of(served.kind).extras(ask)
    return {key: value for key, value in body.items() if value is not None}


class Completions:
    """Sends requests. It remembers what a server refused, so only the first pays for finding out."""

    def __init__(self, http: Http, address: Address, silence_s: float) -> None:
        self._http, self._address, self._silence_s = http, address, silence_s
        self._fields, self._no_chat = _Fields.ALL, False

    async def preload(self, served: Served) -> None:
        """Wait for a model that is loaded on demand, which would otherwise count as time to first token."""
        await dialect_of(served.kind).preload(self._http, self._address, served, self._silence_s)

    async def complete(self, served: Served, ask: Ask, reply: Reply) -> None:
        """Stream the answer into `reply`. Raises Problem unless it came whole."""
        reply.stamps["sent"] = time.monotonic()
        await self._while_tokens_come(self._request(served, ask, reply), reply)
        if reply.finish is None:
            raise Problem("The stream was cut midway, with no finish reason. See the server's log.")
        if reply.finish not in _WHOLE:
            said = self._http.quoted(reply.finish)
            raise Problem(f"The server ended the request early ({said}), so it is no result. See its log.")

    async def _while_tokens_come(self, reading: Coroutine[Any, Any, None], reply: Reply) -> None:
        """Time out on a wait for a token. A socket timeout would count pings, and cost a timer per read."""
        task = asyncio.ensure_future(reading)
        try:
            while not task.done():
                last = reply.arrivals[-1] if reply.arrivals else reply.stamps["sent"]
                left = last + self._silence_s - time.monotonic()
                if left <= 0:
                    raise Problem(
                        f"The request timed out after {self._silence_s:g} s without a token. Raise --timeout."
                    )
                await asyncio.wait([task], timeout=left)
            task.result()
        finally:
            task.cancel()

    async def _request(self, served: Served, ask: Ask, reply: Reply) -> None:
        dialect = dialect_of(served.kind)
        native = dialect.native_request(self._address, served, ask)
        if native is None:
            await self._negotiate(served, ask, reply, self._fields, self._no_chat)
            return
        async with self._http.request(*native, reply.stamps) as answer:
            await read_json_lines(answer, partial(dialect.read_native_line, reply))

    async def _negotiate(
        self, served: Served, ask: Ask, reply: Reply, fields: _Fields, no_chat: bool
    ) -> None:
        """Try simpler requests on an unknown server that refuses a field, or has no chat endpoint."""
        plain = ask.settings.raw or no_chat
        url = f"{self._address.api}/{'' if plain else 'chat/'}completions"
        try:
            await self._stream(url, _body(served, ask, plain, fields), reply)
        except Refused as refusal:
            lacks_chat = refusal.status in (404, 405, 501) and not plain
            refused_a_field = refusal.status in (400, 422) and fields < _Fields.BASIC
            if dialect_of(served.kind).known_api or not (lacks_chat or refused_a_field):
                raise
            if refused_a_field:
                had_extras = fields == _Fields.ALL and dialect_of(served.kind).extras(ask)
                fields = _Fields.STANDARD if had_extras else _Fields.BASIC
            try:
                await self._negotiate(served, ask, reply, fields, no_chat or lacks_chat)
            except Refused as again:
                raise (refusal if again.status == refusal.status else again) from None
        else:
            self._fields, self._no_chat = fields, no_chat

    async def _stream(self, url: str, body: object, reply: Reply) -> None:
        async with self._http.request(url, body, reply.stamps) as answer:
            if answer.content_type == "text/html":
                raise Refused(f"{url} is a web page, not a completion endpoint. Check the address.", 404)
            if answer.content_type == "application/json":
                reply.feed(await self._http.read(answer), time.monotonic())
            else:
                await read_events(answer, reply.feed)
