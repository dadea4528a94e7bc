"""Two runs of one prompt side by side: what differed, and whether the gap is more than noise."""

import math
from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean, geometric_mean, stdev
from typing import Literal, NamedTuple

from gputop_llm.core.commands import Load, Settings
from gputop_llm.core.comparison import LEAST_NOISE, student_t_95
from gputop_llm.core.folds.conditions import other_work
from gputop_llm.core.folds.run import Run

STRETCHES = 8
_LEAST_TOKENS_PER_STRETCH = 2

Measure = Literal["decode", "prefill", "ttft"]
Setup = dict[str, str | int | float | None]


class Attempt(NamedTuple):
    """A finished run, with what it was made from."""

    run: Run
    load: Load
    settings: Settings
    decode_error: float | None = None
    """The decode rate's relative standard error, from the run alone."""

    @property
    def setup(self) -> Setup:
        model, sampling = self.run.model, self.settings.sampling
        return {
            "model": model.name,
            "format": model.format,
            "engine": model.title,
            "device": model.device_names,
            "context": model.known_context,
            "kv": None if model.server else self.load.kv,
            "threads": model.threads,
            "draft": self.load.draft,
            "draft_tokens": self.load.draft_tokens if self.load.draft else None,
            **{name: getattr(sampling, name) for name in sampling.__struct_fields__},
            "max_tokens": self.settings.max_tokens,
            "system": self.settings.system,
            "prompt": self.run.prompt,
            "prompt_tokens": self.run.prompt_tokens,
            "cached_tokens": self.run.cached_tokens or 0,
        }

    def figure(self, measure: Measure) -> float | None:
        if measure == "ttft":
            return self.run.ttft_s
        return (self.run.decode if measure == "decode" else self.run.prefill).tok_s


class Gap(NamedTuple):
    old: float | None
    new: float | None
    noise: float | None = None
    """The difference of logarithms that chance explains 95 times in 100."""
    from_repeats: bool = False
    """Otherwise the noise comes from the stretches of single runs."""

    @property
    def ratio(self) -> float | None:
        return self.new / self.old if self.old and self.new else None

    @property
    def is_real(self) -> bool | None:
        if self.ratio is None or self.noise is None:
            return None
        return abs(math.log(self.ratio)) > self.noise


class Pair(NamedTuple):
    """Each side holds every run that was made in the same way, oldest first."""

    old: tuple[Attempt, ...]
    new: tuple[Attempt, ...]

    @property
    def changes(self) -> list[str]:
        old, new = self.old[-1].setup, self.new[-1].setup
        return [name for name in old if old[name] != new[name]]

    @property
    def disturbed(self) -> list[int]:
        """The numbers of the runs that shared their devices with other work."""
        runs = (each.run for side in self for each in side)
        return sorted(run.number for run in runs if other_work(run.model, run.decode.conditions))

    def gap(self, measure: Measure) -> Gap:
        old, new = ([value for each in side if (value := each.figure(measure))] for side in self)
        means = [geometric_mean(values) if values else None for values in (old, new)]
        if not old or not new:
            return Gap(means[0], means[1])
        noise = _noise_between_runs(old, new)
        if noise is not None:
            return Gap(means[0], means[1], max(LEAST_NOISE, noise), from_repeats=True)
        errors = [side[-1].decode_error for side in self]
        if measure != "decode" or errors[0] is None or errors[1] is None:
            return Gap(means[0], means[1])
        within = student_t_95(STRETCHES - 1) * math.hypot(errors[0], errors[1])
        # Two runs of a side are too few for a test, but no smaller gap than theirs can count.
        seen = max(math.log(max(values) / min(values)) for values in (old, new))
        return Gap(means[0], means[1], max(LEAST_NOISE, within, seen))


def _noise_between_runs(old: list[float], new: list[float]) -> float | None:
    """Student's interval with the scatter of both sides pooled, so that one side may be a single run."""
    freedom = len(old) + len(new) - 2
    if freedom < 2:
        return None
    squares = sum((len(side) - 1) * stdev(map(math.log, side)) ** 2 for side in (old, new) if len(side) > 1)
    return student_t_95(freedom) * math.sqrt(squares / freedom * (1 / len(old) + 1 / len(new)))


def decode_error(arrivals: Sequence[tuple[float, int]]) -> float | None:
    """From each token's time and count. It goes by stretches, since neighbouring gaps move together."""
    size = (len(arrivals) - 1) // STRETCHES
    if size < _LEAST_TOKENS_PER_STRETCH:
        return None
    paces = []
    for first, last in pairwise(range(0, size * STRETCHES + 1, size)):
        tokens = sum(count for _, count in arrivals[first + 1 : last + 1])
        paces.append((arrivals[last][0] - arrivals[first][0]) / max(1, tokens))
    mean = fmean(paces)
    return stdev(paces) / math.sqrt(STRETCHES) / mean if mean > 0 else None


def latest_pair(attempts: Sequence[Attempt]) -> Pair | None:
    """The last run against the last one of its prompt that was made another way; else, the runs before it."""
    usable = [each for each in attempts if each.run.finish_reason != "error" and each.run.generated_tokens]
    if len(usable) < 2:
        return None

    def like(attempt: Attempt) -> tuple[Attempt, ...]:
        setup = attempt.setup
        return tuple(each for each in usable if each.setup == setup)

    last = usable[-1]
    others = [each for each in usable if each.run.prompt == last.run.prompt and each.setup != last.setup]
    repeats = like(last)
    if others:
        return Pair(like(others[-1]), repeats)
    return Pair(repeats[:-1] or like(usable[-2]), (last,))
