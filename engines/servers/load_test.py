"""Timing one cell of a bench against a server: requests all at once, or arriving at random."""

import asyncio
import random
import time
import uuid
from collections.abc import AsyncIterator, Callable

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Measure, Sampling, Settings
from gputop_llm.core.errors import Problem
from gputop_llm.core.speculation import Drafter
from gputop_llm.core.trial import Stream
from gputop_llm.engines.servers.completions import Completions
from gputop_llm.engines.servers.dialect import Ask, Served
from gputop_llm.engines.servers.kinds import dialect_of
from gputop_llm.engines.servers.reply import Reply

# After a space, each of these is a single token in every common vocabulary.
_WORD_TEXT = """
time year people way day man thing woman life child world school state family student group country problem
hand part place case week company system program question work government number night point home water room
mother area money story fact month lot right study book eye job word business issue side kind head house
service friend father power hour game line end member law car city name team minute idea body information
back parent face level office door health person art war history party result change morning reason research
girl moment air teacher force education foot boy age policy music market sense nation plan college interest
death experience effect class control care field role effort rate heart show leader light voice wife police
mind price report son view town road arm value building action model season tax player record paper space
ground form event matter center site project star table need court oil cost figure street image phone data
picture practice piece land product wall news test movie north love support step
"""
_WORDS = _WORD_TEXT.split()
# Where the length cannot be forced, the prompt ends by asking for a long answer.
_PLEA = ["now", "write", "a", "very", "long", "story", "about", "all", "of", "this"]


class LoadTest:
    def __init__(self, completions: Completions, quoted: Callable[[object], str]) -> None:
        self._completions, self._quoted = completions, quoted
        self._draw = random.Random()
        self._openings: list[str] = []
        self._overhead: int | None = None
        """The tokens that the server's template adds to a prompt."""
        self.drafter: Drafter | None = None

    def _words(self, count: int) -> list[str]:
        """Random from the very first word, which comes round again only after all the others."""
        if not self._openings:
            self._openings = self._draw.sample(_WORDS, len(_WORDS))
        return [self._openings.pop(), *self._draw.choices(_WORDS, k=max(0, count - 1))]

    async def _send(
        self, served: Served, words: list[str], tokens: int, depth: int = 0, cache: str | None = None
    ) -> Stream:
        dialect = dialect_of(served.kind)
        sampling = Sampling(temperature=dialect.bench_temperature)
        text = " " + " ".join(words)
        settings = Settings(tokens, sampling, ignore_eos=True, raw=dialect.known_api)
        reply = Reply(self._quoted, drafter=self.drafter)
        try:
            await self._completions.complete(
                served, Ask(text, [{"role": "user", "content": text}], settings, cache), reply
            )
        except Problem as problem:
            return reply.stream(depth, str(problem))
        return reply.stream(depth)

    async def measure(self, served: Served, request: Measure) -> AsyncIterator[ev.Event]:
        cell, dialect = request.cell, dialect_of(served.kind)
        may_end_early = not (dialect.forces_length and dialect.known_api)
        if self._overhead is None:
            first = await self._send(served, self._words(8), 2)
            if first.error:
                raise Problem(first.error)
            self._overhead = 0 if first.prefilled is None else first.prefilled + first.cached - 8
        contexts = [self._words(cell.depth - self._overhead) if cell.depth else [] for _ in range(cell.batch)]
        cache = uuid.uuid4().hex if cell.depth else None
        # One small request per stream wakes every slot; with a depth, it is what fills the cache.
        warmed = contexts if cell.depth or not cell.rate else contexts[:1]
        await asyncio.gather(
            *(self._send(served, context or self._words(4), 2, cache=cache) for context in warmed)
        )
        yield ev.WarmedUp(time.monotonic())
        for _ in range(request.repeats):
            sent: list[asyncio.Future[Stream]] = []
            due = time.monotonic()
            for context in contexts:
                words = self._words(cell.prompt_tokens - (0 if cell.depth else self._overhead))
                if may_end_early and len(words) >= 2 * len(_PLEA):
                    words[-len(_PLEA) :] = _PLEA
                if cell.rate and sent:
                    due += self._draw.expovariate(cell.rate)
                    await asyncio.sleep(due - time.monotonic())
                sent.append(
                    asyncio.ensure_future(
                        self._send(served, context + words, cell.gen_tokens, cell.depth, cache)
                    )
                )
            streams = tuple(await asyncio.gather(*sent))
            yield ev.Measured(time.monotonic(), streams)
            if all(stream.error for stream in streams):
                break
        yield ev.CellEnded(time.monotonic())
