"""The memory that a job takes, and what would fit."""

from bisect import bisect_right
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gputop_llm.core.commands import DEFAULT_CONTEXT, KV_ELEMENT_BYTES, KvPrecision
from gputop_llm.core.fit.estimate import CHUNK
from gputop_llm.core.roofline.work import PAGE, Part, whole_pages
from gputop_llm.core.shape import ModelShape

# The CUDA context, the driver's reserve and the libraries' pools.
RESERVE_BYTES = 800 * 2**20
MOST_CARDS = 64
_LONGEST_CONTEXT = 2**24
_EXLLAMA_CHUNK = 2048

FitEngine = Literal["llamacpp", "llamacpp-no-fa", "llamacpp-2024", "exllamav2", "vllm", "sglang"]


class Job(Struct, frozen=True):
    context: int = DEFAULT_CONTEXT
    """Tokens in each stream."""
    batch: int = 1
    kv: KvPrecision = "f16"
    engine: FitEngine = "llamacpp"
    tensor_parallel: bool = False
    whole_windows: bool = False
    """Whether llama.cpp stores the whole context for windowed layers too, as with `--swa-full`."""
    chunk: int = CHUNK
    """The tokens of a prompt that llama.cpp takes in one pass, as set by `-ub`."""

    @property
    def flash(self) -> bool:
        return self.engine in ("llamacpp", "exllamav2")


class Footprint(Struct, frozen=True):
    weights: int
    kv: int
    """All that the streams keep: the cache and any recurrent state."""
    buffers: int

    @property
    def total(self) -> int:
        return self.weights + self.kv + self.buffers


class Sizer:
    def __init__(self, shape: ModelShape, draft: ModelShape | None = None) -> None:
        self._shape, self._weights = shape, shape.multiplied.bytes
        self._part = Part(shape)
        self._draft = Sizer(draft) if draft else None

    def footprint(self, job: Job, cards: int, shares_ram: bool = False) -> Footprint:
        """Both engines keep the embedding table in RAM, so it counts only where that is the same memory."""
        cells = whole_pages(job.context)
        keeps_all = job.whole_windows or job.engine == "exllamav2"
        elements = self._part.cached_elements(cells, None if keeps_all else job.chunk)
        use = Footprint(
            self._weights + shares_ram * self._shape.lookup.bytes,
            round(job.batch * (elements * KV_ELEMENT_BYTES[job.kv] + self._part.state_bytes)),
            cards * (self._scratch(job, cells) + RESERVE_BYTES * (not shares_ram)),
        )
        if self._draft is None:
            return use
        draft = self._draft._as_draft(job, shares_ram)
        return Footprint(use.weights + draft.weights, use.kv + draft.kv, use.buffers + draft.buffers)

    def _as_draft(self, job: Job, shares_ram: bool) -> Footprint:
        """A draft model has a cache of its own at 16 bits, and shares the main model's reserve."""
        context = min(job.context, self._shape.trained_context or job.context)
        own = replace(job, context=context, kv="f16")
        return replace(self.footprint(own, 1, shares_ram), buffers=self._scratch(own, whole_pages(context)))

    def _scratch(self, job: Job, cells: int) -> int:
        """The largest activations of one chunk: its logits, or its attention."""
        width = self._shape.width
        if job.engine == "exllamav2":
            return min(cells, _EXLLAMA_CHUNK) * 32 * width
        vocabulary = self._shape.head.matrix_parameters // (width or 1)
        attention = cells * (2 if job.flash else self._shape.heads + 1)
        return 4 * job.chunk * max(vocabulary + width, attention + 4 * width)

    def longest_context(self, job: Job, cards: int, room: float, shares_ram: bool = False) -> int | None:
        """The longest context that fits, up to the model's trained one; None if none fits."""
        most = self._shape.trained_context or _LONGEST_CONTEXT
        lengths = range(PAGE, whole_pages(most) + 1, PAGE)
        fitting = bisect_right(
            lengths, room, key=lambda n: self.footprint(replace(job, context=n), cards, shares_ram).total
        )
        return min(most, lengths[fitting - 1]) if fitting else None

    def largest_batch(self, job: Job, cards: int, room: float, shares_ram: bool = False) -> int | None:
        """The largest batch that fits, up to the job's own; None if not even one stream fits."""

        def total(batch: int) -> int:
            return self.footprint(replace(job, batch=batch), cards, shares_ram).total

        return bisect_right(range(1, job.batch + 1), room, key=total) or None

    def fewest_cards(self, job: Job, each: float, shares_ram: bool = False) -> int | None:
        counts = range(1, 2 if shares_ram else min(MOST_CARDS, len(self._shape.layers)) + 1)
        return next((n for n in counts if self.footprint(job, n, shares_ram).total <= n * each), None)
