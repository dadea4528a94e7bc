"""What a bench measures, and how long that will take."""

from itertools import product
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

MOST_CELLS = 500
MOST_STREAMS = 1024
DEFAULT_SWEEP_S = 60.0
# If one trial of the long base cell takes no more than this, the default sweep is built on it.
_LONG_BASE_S = 2.5

Count = Annotated[int, Meta(ge=0, le=2**24)]


class Cell(Struct, frozen=True):
    prompt_tokens: Count = 128
    gen_tokens: Count = 64
    depth: Count = 0
    """Tokens already in each stream's cache when its prompt arrives."""
    batch: Annotated[int, Meta(ge=1, le=MOST_STREAMS)] = 1
    rate: float | None = None
    """For a server: the requests arrive at random, this many a second, instead of together."""

    @property
    def length(self) -> int:
        return self.depth + self.prompt_tokens + self.gen_tokens

    @property
    def label(self) -> str:
        depth = f", depth {self.depth:,}" if self.depth else ""
        load = f"{self.batch} requests at {self.rate:g}/s" if self.rate else f"batch {self.batch}"
        return f"{self.prompt_tokens:,} in, {self.gen_tokens:,} out{depth}, {load}"


class Limits(Struct, frozen=True):
    max_ttft_s: float | None = None
    min_tok_s: float | None = None
    """Of each stream."""

    def met_by(self, ttft_s: float | None, tok_s: float | None) -> bool:
        """A figure that is missing meets no limit on it."""
        quick = self.max_ttft_s is None or (ttft_s is not None and ttft_s <= self.max_ttft_s)
        return quick and (self.min_tok_s is None or (tok_s is not None and tok_s >= self.min_tok_s))


class Pace(NamedTuple):
    """The best seen so far, in seconds."""

    prompt_token_s: float
    step_s: float

    def seconds(self, cell: Cell, repeats: int) -> float:
        # Each further stream costs a step about what one more token costs a prefill.
        step = self.step_s + (cell.batch - 1) * self.prompt_token_s
        trial = cell.batch * cell.prompt_tokens * self.prompt_token_s + (cell.gen_tokens - 1) * step
        trial = max(trial, cell.batch / cell.rate) if cell.rate else trial
        warm_up = cell.batch * (cell.depth + 4) * self.prompt_token_s + 2 * step
        return warm_up + repeats * trial


SHORT_BASE, LONG_BASE = Cell(32, 16), Cell(256, 128)


def suits_long_base(pace: Pace) -> bool:
    return pace.seconds(LONG_BASE, 1) <= _LONG_BASE_S


def default_cells(pace: Pace, repeats: int, longest: int | None) -> tuple[Cell, ...]:
    """A base cell, then variations of one axis each, the most telling first, while they fit a minute."""
    base = LONG_BASE if suits_long_base(pace) else SHORT_BASE
    prompt, gen = base.prompt_tokens, base.gen_tokens
    ladder = [
        Cell(prompt, gen, batch=4), Cell(4 * prompt, gen), Cell(prompt, gen, 8 * prompt),
        Cell(prompt, gen, batch=2), Cell(prompt, gen, batch=8), Cell(prompt, gen, 32 * prompt),
        Cell(prompt, 4 * gen), Cell(prompt, gen, batch=16), Cell(prompt, gen, batch=32),
        Cell(12 * prompt, gen), Cell(prompt, gen, batch=64),
    ]  # fmt: skip
    cells, spent = [base], pace.seconds(base, repeats)
    for cell in ladder:
        cost = pace.seconds(cell, repeats)
        # The second cell is kept at any price: one point makes no curve.
        if cell.length <= (longest or cell.length) and (len(cells) < 2 or spent + cost <= DEFAULT_SWEEP_S):
            cells.append(cell)
            spent += cost
    return tuple(
        sorted(cells, key=lambda cell: (cell.depth, cell.prompt_tokens, cell.gen_tokens, cell.batch))
    )


def grid(
    prompts: list[int], gens: list[int], depths: list[int], loads: list[tuple[int, float | None]]
) -> tuple[Cell, ...]:
    """Every combination, once. A load is a batch and its rate."""
    cells = (
        Cell(prompt, gen, depth, *load) for depth, prompt, gen, load in product(depths, prompts, gens, loads)
    )
    return tuple(dict.fromkeys(cells))
