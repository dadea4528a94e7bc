"""Asking a server for tokens, in its own dialect, and reading its stream."""

import asyncio
import codecs
import time
import uuid
from collections.abc import AsyncIterator, Coroutine
from typing import Any, NamedTuple

import aiohttp
import httpx2

from gputop_llm.core.address import Address
from gputop_llm.core.commands import Settings
from gputop_llm.core.errors import Problem
from gputop_llm.engines.servers.kinds import Served
from gputop_llm.engines.servers.reply import Reply
from gputop_llm.sensors.http import MAX_REPLY_BYTES, Http, Refused, too_large

MAX_CHUNK_BYTES = 2**20
_WHOLE = ("length", "stop", "tool_calls", "function_call", "eos_token", "content_filter")
_FORCES_LENGTH = {
    "llama-server": ("ignore_eos",),
    "vllm": ("ignore_eos", "min_tokens"),
    "sglang": ("ignore_eos", "min_tokens"),
    "tabbyapi": ("min_tokens", "loop_detect_window"),
    "openai": ("ignore_eos",),
}


class Ask(NamedTuple):
    text: str
    """The conversation as plain text, for a raw request or a server with no chat endpoint."""
    messages: list[dict[str, str]]
    settings: Settings
    cache: str | None = None
    """Requests with the same name may share a prefix cache; None asks for none."""
    live_counts: bool = False


def can_skip_cache(served: Served) -> bool:
    return served.kind in ("llama-server", "vllm", "sglang")


def _ollama_body(served: Served, ask: Ask) -> tuple[str, dict[str, Any]]:
    sampling = ask.settings.sampling
    options = {
        "num_predict": ask.settings.max_tokens, "temperature": sampling.temperature, "top_k": sampling.top_k,
        "top_p": sampling.top_p, "min_p": sampling.min_p, "repeat_penalty": sampling.repeat_penalty,
    } | ({} if sampling.seed is None else {"seed": sampling.seed})  # fmt: skip
    body = {"model": served.model, "stream": True, "options": options}
    if ask.settings.raw:
        return "generate", body | {"prompt": ask.text, "raw": True}
    return "chat", body | {"messages": ask.messages}


def _extras(served: Served, ask: Ask) -> dict[str, Any]:
    """What a strict server may refuse."""
    kind, settings, sampling = served.kind, ask.settings, ask.settings.sampling
    running = {"continuous_usage_stats": True} if kind in ("vllm", "sglang") else {}
    extras: dict[str, Any] = {"stream_options": {"include_usage": True} | running}
    if settings.ignore_eos:
        forcing = {"ignore_eos": True, "min_tokens": settings.max_tokens, "loop_detect_window": 0}
        extras |= {name: forcing[name] for name in _FORCES_LENGTH[kind]}
    if kind != "openai":
        penalty = "repeat_penalty" if kind == "llama-server" else "repetition_penalty"
        no_limit = -1 if kind in ("vllm", "sglang") else 0
        extras |= {
            "top_k": sampling.top_k or no_limit,
            "min_p": sampling.min_p,
            penalty: sampling.repeat_penalty,
        }
    if kind == "llama-server":
        extras |= {"cache_prompt": ask.cache is not None, "timings_per_token": ask.live_counts}
    elif can_skip_cache(served):
        extras["cache_salt"] = ask.cache or uuid.uuid4().hex
    return extras


class _Body(httpx2.Response):
    """A streamed body, stamped read by read, in the form that httpx2's parser of server-sent events takes."""

    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        self._reply, self.t = reply, 0.0
        self.headers, self.request = _EVENT_STREAM, _ANY_REQUEST

    async def aiter_text(self, chunk_size: int | None = None) -> AsyncIterator[str]:
        read, held, size = self._reply.content.readany, b"", 0
        while data := await read():
            self.t = time.monotonic()
            size += len(data)
            if size > MAX_REPLY_BYTES:
                raise too_large(self._reply.url.host or "")
            text, used = codecs.utf_8_decode(held := held + data, "replace", False)
            held = held[used:]
            yield text


_EVENT_STREAM = httpx2.Headers({"content-type": "text/event-stream"})
_ANY_REQUEST = httpx2.Request("POST", "")


class Completions:
    """Remembers what a server refused, so only the first request pays for finding out."""

    def __init__(self, http: Http, address: Address, silence_s: float) -> None:
        self._http, self._address, self._silence_s = http, address, silence_s
        self._strict = self._no_chat = False

    async def complete(self, served: Served, ask: Ask, reply: Reply) -> None:
        """Raises Problem unless the reply came whole."""
        reply.stamps["sent"] = time.monotonic()
        if served.kind == "ollama":
            await self._while_tokens_come(self._from_ollama(served, ask, reply), reply)
        else:
            await self._while_tokens_come(
                self._negotiate(served, ask, reply, self._strict, self._no_chat), reply
            )
        if reply.finish is None:
            raise Problem("The stream was cut midway, with no finish reason. See the server's log.")
        if reply.finish not in _WHOLE:
            said = self._http.quoted(reply.finish)
            raise Problem(f"The server ended the request early ({said}), so it is no result. See its log.")

    async def _while_tokens_come(self, reading: Coroutine[Any, Any, None], reply: Reply) -> None:
        """Pings are not progress. And a timer per read, as a socket timeout takes, would cost more than the
        parsing.
        """
        task = asyncio.ensure_future(reading)
        try:
            while not task.done():
                left = (reply.arrivals or [reply.stamps["sent"]])[-1] + self._silence_s - time.monotonic()
                if left <= 0:
                    raise Problem(
                        f"The request timed out after {self._silence_s:g} s without a token. Raise --timeout."
                    )
                await asyncio.wait([task], timeout=left)
            task.result()
        finally:
            task.cancel()

    async def _negotiate(self, served: Served, ask: Ask, reply: Reply, strict: bool, no_chat: bool) -> None:
        sampling, plain = ask.settings.sampling, ask.settings.raw or no_chat
        body = {
            "model": served.model, "stream": True, "max_tokens": ask.settings.max_tokens,
            "seed": sampling.seed, "temperature": sampling.temperature, "top_p": sampling.top_p,
            **({"prompt": ask.text} if plain else {"messages": ask.messages}),
            **({} if strict else _extras(served, ask)),
        }  # fmt: skip
        url = f"{self._address.api}/{'' if plain else 'chat/'}completions"
        try:
            await self._from_events(
                url, {key: value for key, value in body.items() if value is not None}, reply
            )
        except Refused as refusal:
            lacks_chat = refusal.status in (404, 405, 501) and not plain
            if served.kind != "openai" or not (lacks_chat or (refusal.status in (400, 422) and not strict)):
                raise
            try:
                await self._negotiate(served, ask, reply, strict or not lacks_chat, no_chat or lacks_chat)
            except Refused as again:
                raise (refusal if again.status == refusal.status else again) from None
        else:
            self._strict, self._no_chat = strict, no_chat

    async def _from_events(self, url: str, body: object, reply: Reply) -> None:
        async with self._http.request(url, body, reply.stamps) as answer:
            if answer.content_type == "application/json":
                reply.feed(await self._http.read(answer), time.monotonic())
                return
            if answer.content_type == "text/html":
                raise Refused(f"{url} is a web page, not a completion endpoint. Check the address.", 404)
            stream = _Body(answer)
            try:
                async for event in httpx2.EventSource(stream, MAX_CHUNK_BYTES):
                    if event.data == "[DONE]":
                        return
                    if event.data:
                        reply.feed(event.data, stream.t)
            except httpx2.SSEError:
                raise _chunk_too_large() from None

    async def _from_ollama(self, served: Served, ask: Ask, reply: Reply) -> None:
        endpoint, body = _ollama_body(served, ask)
        url, held = f"{self._address.root}/api/{endpoint}", ""
        async with self._http.request(url, body, reply.stamps) as answer:
            stream = _Body(answer)
            async for text in stream.aiter_text():
                *lines, held = (held + text).split("\n")
                if len(held) > MAX_CHUNK_BYTES:
                    raise _chunk_too_large()
                for line in filter(str.strip, lines):
                    reply.feed_ollama(line.encode(), stream.t)
            if held.rstrip().endswith("}"):
                reply.feed_ollama(held.encode(), stream.t)

    async def preload(self, served: Served) -> None:
        """Ollama loads a model on demand, which would otherwise count as time to first token."""
        body = {"model": served.model, "stream": False}
        await self._http.json(f"{self._address.root}/api/generate", body, self._silence_s)


def _chunk_too_large() -> Problem:
    return Problem(
        f"The server sent a chunk of over {MAX_CHUNK_BYTES >> 20} MiB, the most that is read. Check the "
        "address."
    )
