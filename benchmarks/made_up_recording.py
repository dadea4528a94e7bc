"""Recordings of any length, as load for the replay. No figure in them is a measurement."""

from collections.abc import Iterator
from pathlib import Path

import msgspec

from benchmarks.published import on_card, shape_of
from gputop_llm.core import events as ev
from gputop_llm.core.readings import Gpu, Host
from gputop_llm.core.recording import FORMAT, VERSION, Header, encode

_WORDS = " Every token reads all of the weights, so memory sets the pace.".replace(" ", "| ").split("|")[1:]


def events(tokens: int, per_run: int, tok_s: float, pause_s: float = 0, gpus: int = 1) -> Iterator[ev.Event]:
    """One conversation, with a sample every second and `pause_s` of quiet after each run."""
    t, sampled = 0.0, -1

    def samples(busy: bool) -> Iterator[ev.Sample]:
        nonlocal sampled
        while sampled + 1 <= t:
            sampled += 1
            cards = (
                Gpu(
                    n, f"GPU-{n}" if n else "RTX 4090", "RTX 4090", memory_used_bytes=7 << 30,
                    memory_total_bytes=24 << 30, busy_pct=busy * (90 + sampled % 9),
                    power_w=30 + busy * (270 + sampled % 7),
                )
                for n in range(gpus)
            )  # fmt: skip
            yield ev.Sample(sampled, tuple(cards), Host("CPU", 16, 9))

    yield ev.LoadStarted(t, "model")
    yield ev.Loaded(t, on_card(shape_of("Llama 3 8B", "Q4_K_M"), "RTX 4090"), 1)
    for start in range(0, tokens, per_run):
        yield from (ev.Asked(t, "Go on."), ev.RunStarted(t, 100), ev.Prefilled(t, 100, 0, 0.02))
        for position in range(min(per_run, tokens - start)):
            t += (0.75 + position * 7919 % 1009 / 2018) / tok_s
            yield from samples(busy=True)
            yield ev.Token(t, _WORDS[position % len(_WORDS)])
        yield ev.RunEnded(t, "length")
        t += pause_s
        yield from samples(busy=False)
    yield ev.Ended(t)


def write(path: Path, stream: Iterator[ev.Event]) -> Path:
    with path.open("wb") as file:
        file.write(msgspec.json.encode(Header(FORMAT, VERSION, "made up", "run")) + b"\n")
        file.writelines(map(encode, stream))
    return path
