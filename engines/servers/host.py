"""What a worker does when its model is a server. The requests run on an event loop of their own thread."""

import asyncio
import contextlib
import os
import resource
import threading
import time
import uuid
from collections.abc import Coroutine
from typing import Any

import uvloop
from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.address import parse_address
from gputop_llm.core.commands import (
    KEY_VARIABLE,
    Command,
    Compare,
    Generate,
    Load,
    Measure,
    Probe,
    Score,
    TimeParts,
)
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.speculation import Drafter
from gputop_llm.core.step_times import StepTimes
from gputop_llm.engines.process.protocol import Outlet
from gputop_llm.engines.servers.answer import Answer
from gputop_llm.engines.servers.completions import Completions
from gputop_llm.engines.servers.describe import describe
from gputop_llm.engines.servers.dialect import Ask, Dialect, Served
from gputop_llm.engines.servers.kinds import dialect_of, identify, read_counters
from gputop_llm.engines.servers.load_test import LoadTest
from gputop_llm.engines.servers.meter import Meter
from gputop_llm.models.outline import Outline, read_outline
from gputop_llm.models.templates.conversation import messages, plain_text
from gputop_llm.sensors.credentials import read_credentials
from gputop_llm.sensors.http import Http, Refused

POLL_S = 1.0
_RETRY_S = 2.0
_CANCEL_POLL_S = 0.05
_IDENTIFY_EVERY_S = 10.0
_KEY_ADVICE = f"Put the right one in {KEY_VARIABLE}, or in a file for --api-key-file."


def _is_hybrid(model: ModelInfo) -> bool:
    """Whether some layers keep a state, or another span of tokens than the rest."""
    layers = model.shape.layers if model.shape else ()
    windows = {layer.attention.window for layer in layers if layer.attention}
    return len(windows) > 1 or any(layer.state_bytes for layer in layers)


class _Gathered:
    """Events that arise in one turn of the loop go down the pipe in one write."""

    def __init__(self, outlet: Outlet) -> None:
        self._outlet, self._loop = outlet, asyncio.get_running_loop()
        self._events: list[ev.Event] = []

    def emit(self, event: ev.Event) -> None:
        if not self._events:
            self._loop.call_soon(self.flush)
        self._events.append(event)

    def flush(self) -> None:
        events, self._events = self._events, []
        if events:
            self._outlet.emit_all(events)


class ServerHost:
    def __init__(self, load: Load, outlet: Outlet, cancelled: threading.Event) -> None:
        self._load, self._outlet, self._cancelled = load, outlet, cancelled
        self._address = parse_address(load.model)
        self._given = self._given_shape(load.server.shape)
        self._conversation = uuid.uuid4().hex
        self._described: tuple[Served, bool] | None = None
        self._warned_length = self._answering = False
        self._unloaded: str | None = None
        self._reloads = 0
        with contextlib.suppress(ValueError, OSError):  # Each concurrent request is a socket.
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="requests", daemon=True).start()
        self._run(self._connect())

    @property
    def _dialect(self) -> Dialect:
        return dialect_of(self._served.kind)

    @property
    def _drafter(self) -> Drafter | None:
        return self._info.server.drafter if self._info.server else None

    def _given_shape(self, model: str | None) -> Outline | None:
        if model:
            self._outlet.report(f"Reading the shape of {model}")
        return read_outline(model) if model else None

    def _run(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    def handle(self, command: Command) -> None:
        now = time.monotonic()
        try:
            match command:
                case Generate():
                    self._run(self._generate(command))
                case Measure():
                    self._run(self._measure(command))
                case Probe():
                    raise BadInput(
                        "The probe times single steps, which a server hides. Use `bench --batch 1,2,4`."
                    )
                case TimeParts():
                    why = "A server hides the inside of a step. Run the model's file itself for a breakdown."
                    self._outlet.emit(ev.BreakdownEnded(now, StepTimes(missing=why)))
                case Score():
                    self._outlet.emit(ev.Scored(now, None, "A server gives no logits to compare."))
                case Compare():
                    self._outlet.emit(ev.Compared(now, ()))
        except Problem as problem:
            # Unlike an engine, a server can be asked again.
            self._outlet.emit(
                ev.Failed(time.monotonic(), str(problem), isinstance(problem, BadInput), quote=problem.quote)
            )

    async def _connect(self) -> None:
        options, key = self._load.server, os.environ.get(KEY_VARIABLE) or None
        self._http = Http(key, options.ca_file, _KEY_ADVICE, read_credentials(options.auth_file))
        for secret in self._http.secrets:
            self._outlet.hide(secret)
        self._completions = Completions(self._http, self._address, options.timeout_s)
        self._load_test = LoadTest(self._completions, self._http.quoted)
        self._outlet.report(f"Connecting to {self._address.title}")
        while True:
            try:
                self._served = await identify(self._http, self._address, options.model)
                break
            except Problem as problem:
                lasting = isinstance(problem, BadInput) or (
                    isinstance(problem, Refused) and problem.status < 500
                )
                if lasting or options.watch in (None, "once"):
                    raise
                self._outlet.report(f"Retrying. {problem}")
                await asyncio.sleep(_RETRY_S)
        if self._served.unchosen and not options.watch:
            raise BadInput(self._served.unchosen)
        self._info, pid = await self._describe(generating=not options.watch)
        self._outlet.emit(ev.Loaded(time.monotonic(), self._info, pid))
        if self._served.unchosen:
            self._outlet.notify(self._served.unchosen)
        if options.watch:
            self._watching = asyncio.ensure_future(self._watch())

    async def _describe(self, generating: bool) -> tuple[ModelInfo, int | None]:
        self._described = self._served, generating
        arguments = (self._address, self._served, self._load, self._given, generating, self._outlet.report)
        return await asyncio.to_thread(describe, *arguments)

    async def _refresh(self, generating: bool, restarted: bool = False) -> None:
        """A server may have restarted with another model, and Ollama loads and unloads as it likes."""
        before = self._served
        self._served = await identify(self._http, self._address, self._load.server.model)
        self._count_reloads(before)
        measured = bool(self._described and self._described[1])
        if restarted or self._described != (self._served, generating or measured):
            self._info, pid = await self._describe(generating or measured)
            self._outlet.emit(ev.Described(time.monotonic(), self._info, pid))

    def _count_reloads(self, before: Served) -> None:
        now = self._served
        if before.loaded and not now.loaded:
            self._unloaded = before.model
        elif now.loaded and self._unloaded:
            self._reloads += now.model == self._unloaded
            self._unloaded = None

    async def _make_ready(self, forced_length: bool) -> bool:
        """True if the model had to be loaded, so that nothing is cached."""
        await self._refresh(generating=True)
        if self._served.unchosen:
            raise BadInput(self._served.unchosen)
        if forced_length and not self._dialect.forces_length and not self._warned_length:
            limit = "cannot be made to go past the end of an answer, so replies may come short"
            self._outlet.notify(f"{self._dialect.title} {limit}.")
            self._warned_length = True
        if self._served.loaded:
            return False
        self._outlet.report(f"Waiting for the server to load {self._served.model}")
        await self._completions.preload(self._served)
        await self._refresh(generating=True)
        return True

    async def _watch(self) -> None:
        meter, identified, lost = Meter(), time.monotonic(), False
        while True:
            started = time.monotonic()
            try:
                counters = await read_counters(self._http, self._address, self._served)
                looked, restarted = time.monotonic(), meter.restarted(counters)
                traffic = meter.read(looked, counters, _is_hybrid(self._info))
                # Only asking shows that a server with no counters is there, or that a model was loaded.
                is_silent = not self._answering and not (counters.values and self._served.loaded)
                if lost or restarted or is_silent or looked - identified > _IDENTIFY_EVERY_S:
                    watched, identified = self._served.model, looked
                    await self._refresh(generating=False, restarted=lost or restarted)
                    if self._served.model != watched:
                        meter.reset()
                if lost or restarted:
                    what = "restarted: its counters begin anew" if restarted else "answers again"
                    self._outlet.notify(f"{time.strftime('%H:%M:%S')}  {self._address.title} {what}.")
                traffic, lost = replace(traffic, reloads=self._reloads), False
            except Problem as problem:
                meter.reset()
                traffic, lost = ev.Traffic(time.monotonic(), error=str(problem)), True
            self._outlet.emit(traffic)
            await asyncio.sleep(
                max(POLL_S / 2, (_RETRY_S if lost else POLL_S) - (time.monotonic() - started))
            )

    async def _generate(self, request: Generate) -> None:
        asked = asyncio.ensure_future(self._answer(request))

        def look_for_cancel() -> None:
            # A bare timer: waking a task this often costs far more.
            if self._cancelled.is_set():
                asked.cancel()
            elif not asked.done():
                self._loop.call_later(_CANCEL_POLL_S, look_for_cancel)

        look_for_cancel()
        self._answering = True
        try:
            await asked
        except asyncio.CancelledError:
            self._outlet.emit(ev.RunEnded(time.monotonic(), "cancelled"))
        finally:
            self._answering = False

    async def _answer(self, request: Generate) -> None:
        just_loaded, emit = await self._make_ready(request.settings.ignore_eos), self._outlet.emit
        if not request.reuse_cache:
            self._conversation = uuid.uuid4().hex
        # A new salt leaves the cache cold and yet fills it for the next turn, which a switch cannot.
        switched_off = self._dialect.prefix_cache == "switch" and not request.reuse_cache
        cache = None if switched_off else self._conversation
        ask = Ask(plain_text(request), messages(request), request.settings, cache, live_counts=True)
        gathered = _Gathered(self._outlet)
        answer = Answer(gathered.emit, self._http.quoted, self._drafter)
        reply = answer.reply
        emit(ev.RunStarted(time.monotonic(), None))
        await self._completions.complete(self._served, ask, reply)
        cold = just_loaded or (self._dialect.can_skip_cache and not request.reuse_cache)
        caches = request.reuse_cache or self._dialect.prefix_cache == "always"
        answer.settle(time.monotonic(), cold, caches)
        gathered.flush()
        if (
            request.settings.ignore_eos
            and reply.finish == "stop"
            and reply.generated < request.settings.max_tokens
        ):
            self._outlet.notify(
                f"The reply came short: {reply.generated:,} of {request.settings.max_tokens:,} tokens."
            )
        emit(ev.RunEnded(time.monotonic(), "length" if reply.finish == "length" else "stop"))

    async def _measure(self, request: Measure) -> None:
        await self._make_ready(forced_length=True)
        self._outlet.report("Warming up")
        self._load_test.drafter = self._drafter
        async for event in self._load_test.measure(self._served, request):
            self._outlet.emit(event)
