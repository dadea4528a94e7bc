"""What is predicted for one model on one choice of cards, and what that would cost."""

from msgspec import Struct

from gputop_llm.core.fit.card_sets import free_bytes
from gputop_llm.core.fit.cards import Card
from gputop_llm.core.fit.footprint import RESERVE_BYTES, Footprint, Job
from gputop_llm.core.fit.offload import Offload
from gputop_llm.core.fit.ranges import Rate

_HOURS_A_YEAR = 8766


class RunningCosts(Struct, frozen=True):
    usd_per_kwh: float = 0.15
    years: float = 3


class Prediction(Struct, frozen=True):
    card: Card
    count: int
    quant: str
    job: Job
    bits_per_weight: float | None
    footprint: Footprint
    fits: bool
    longest_context: int | None
    fewest_cards: int | None
    step_bytes: float
    decode: Rate | None = None
    prefill: Rate | None = None
    calibrated_by: int = 0
    notes: tuple[str, ...] = ()
    weight_bytes_per_token: int | None = None
    offload: Offload | None = None
    """For a model that does not fit: the fastest way to keep part of it in RAM."""
    ram_needed: int | None = None
    """The RAM that a host needs for that, if this one has too little."""
    obstacle: str | None = None
    """Why the engine would not run it on these cards, whatever their memory."""

    @property
    def free_bytes(self) -> int | None:
        """On this machine's own cards, what no process holds now."""
        return free_bytes(self.card, self.count)

    @property
    def fits_now(self) -> bool | None:
        free = self.free_bytes
        return None if free is None else self.fits and self.footprint.total <= free

    @property
    def lacks_room_now(self) -> bool:
        """Whether other processes hold memory that it would need, wholly or as offloaded."""
        if self.offload is None or self.free_bytes is None:
            return self.fits and self.fits_now is False
        # A placement fills the cards, and its reserve allows for what an idle card already holds.
        return self.offload.vram_bytes - self.count * RESERVE_BYTES > self.free_bytes

    @property
    def label(self) -> str:
        is_several_alike = self.count > 1 and not self.card.members
        return f"{self.count}x {self.card.name}" if is_several_alike else self.card.name

    @property
    def ttft_s(self) -> float | None:
        """The time to the first token, for a prompt that fills the context."""
        return self.job.batch * self.job.context / self.prefill.tok_s if self.prefill else None

    @property
    def watts(self) -> float | None:
        return self.card.tdp_w and self.count * self.card.tdp_w

    @property
    def price_usd(self) -> float | None:
        return None if self.card.price_usd is None else self.count * self.card.price_usd

    @property
    def tok_s_per_watt(self) -> float | None:
        return self.decode.tok_s / self.watts if self.decode and self.watts else None

    @property
    def tok_s_per_usd(self) -> float | None:
        return self.decode.tok_s / self.price_usd if self.decode and self.price_usd else None

    def usd_per_million(self, tariff: RunningCosts) -> float | None:
        """The cost of a million generated tokens, busy around the clock. A rent includes electricity."""
        if self.card.hourly_usd is not None:
            hourly = self.count * self.card.hourly_usd
        elif self.price_usd is not None and self.watts:
            hourly = self.price_usd / (tariff.years * _HOURS_A_YEAR) + self.watts / 1000 * tariff.usd_per_kwh
        else:
            return None
        return hourly / (3600 * self.decode.tok_s) * 1e6 if self.decode else None
