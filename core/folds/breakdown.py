"""A run's decode step in parts: each one's time, its counted work, and its share of the roof."""

from collections.abc import Callable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from gputop_llm.core.folds.run import Run
from gputop_llm.core.roofline.verdict import Demand, Roofline
from gputop_llm.core.shape import Layer, ModelShape, Weights
from gputop_llm.core.step_times import Merged, PartName

# On a CPU, parts whose sum is this close to a plain step are shown as they were timed.
AGREES_WITHIN = 0.1
# Beyond this factor between the two, the timing changed the step too much to trust its shares.
ROUGH = 1.25
# Seconds below this are a damaged recording's.
_SHORTEST_S = 1e-12


class StepPart(Struct, frozen=True):
    name: PartName
    seconds: float
    share: float
    bytes: float | None
    """None if the model's shape is unknown."""
    roof: Literal["memory", "compute"] | None = None
    """The nearer of the two."""
    roof_fraction: float | None = None

    @property
    def bytes_s(self) -> float | None:
        return self.bytes / self.seconds if self.bytes else None


class Breakdown(Struct, frozen=True):
    parts: tuple[StepPart, ...]
    context: float
    plain_s: float
    timed_s: float
    """The sum of the parts as they were timed."""
    scaled: bool
    """The parts' seconds are their shares of the plain step."""

    @property
    def is_rough(self) -> bool:
        return not 1 / ROUGH <= self.timed_s / self.plain_s <= ROUGH

    @property
    def bytes(self) -> float:
        return sum(part.bytes or 0 for part in self.parts)

    @property
    def furthest(self) -> StepPart | None:
        """The part furthest from its roof, of those that take a twentieth of the step or more."""
        judged = [part for part in self.parts if part.roof_fraction and part.share >= 0.05]
        return min(judged, key=lambda part: part.roof_fraction or 0, default=None)

    def part(self, name: PartName) -> StepPart | None:
        return next((part for part in self.parts if part.name == name), None)


def can_break_down(run: Run | None) -> bool:
    return run is not None and run.generated_tokens > 0 and run.finish_reason not in (None, "error")


def mean_context(run: Run) -> float:
    """The tokens that the run's decode steps attended to, on average."""
    return (run.prompt_tokens or 0) + (max(1, run.decode.tokens) + 1) / 2


def _mixer(layer: Layer) -> Layer:
    return Layer(layer.dense - layer.feed_forward, attention=layer.attention, state_bytes=layer.state_bytes)


_SHARE_OF_A_LAYER: dict[PartName, Callable[[Layer], Layer]] = {
    "attention": lambda layer: Layer(_mixer(layer).dense),
    "cache": lambda layer: replace(_mixer(layer), dense=Weights()),
    "feed_forward": lambda layer: Layer(layer.feed_forward, layer.routed),
}


def _part_of_layer(name: PartName, layer: Layer, index: int, merged: Merged) -> Layer:
    nothing = Layer(Weights())
    if index in merged.whole:
        return layer if name == "layers" else nothing
    if index in merged.mixers and name != "feed_forward":
        return _mixer(layer) if name == "layers" else nothing
    return _SHARE_OF_A_LAYER[name](layer) if name in _SHARE_OF_A_LAYER else nothing


def part_shape(shape: ModelShape, name: PartName, merged: Merged) -> ModelShape:
    """The model with all else taken out, so that a part is counted by the rules of the whole."""
    layers = tuple(_part_of_layer(name, layer, index, merged) for index, layer in enumerate(shape.layers))
    return replace(shape, layers=layers, head=shape.head if name == "head" else Weights())


def _demand_of_a_step(run: Run, name: PartName, merged: Merged) -> Demand | None:
    if run.model.shape is None:
        return None
    model, steps = replace(run.model, shape=part_shape(run.model.shape, name, merged)), run.decode.tokens or 1
    demand = Roofline(model).decode((run.prompt_tokens or 0) + 1, steps)
    return demand and demand.times(1 / steps)


def _judged(name: PartName, seconds: float, share: float, demand: Demand | None) -> StepPart:
    if demand is None or not demand.least_s:
        return StepPart(name, seconds, share, demand.work.bytes if demand else None)
    roof: Literal["memory", "compute"] = "memory" if demand.least_s == demand.memory_s else "compute"
    return StepPart(name, seconds, share, demand.work.bytes, roof, demand.least_s / seconds)


def breakdown(run: Run) -> Breakdown | None:
    """None if none was taken."""
    times = run.step_times
    timed = [(name, seconds) for name, seconds in times.parts if seconds > _SHORTEST_S] if times else []
    if times is None or not timed or times.plain_s <= _SHORTEST_S:
        return None
    timed_s = sum(seconds for _, seconds in timed)
    scaled = bool(run.model.gpus) or abs(timed_s / times.plain_s - 1) > AGREES_WITHIN
    scale = times.plain_s / timed_s if scaled else 1
    parts = tuple(
        _judged(name, seconds * scale, seconds / timed_s, _demand_of_a_step(run, name, times.merged))
        for name, seconds in timed
    )
    return Breakdown(parts, mean_context(run), times.plain_s, timed_s, scaled)


def share_of_step(run: Run, name: PartName) -> float | None:
    """A part's share of the run's own steps. None under speculation, whose passes are not plain steps."""
    times = run.step_times
    if times is None or run.speculation or (name == "cache" and _hides_a_cache(run, times.merged)):
        return None
    seconds = dict(times.parts)
    return seconds[name] / sum(seconds.values()) if seconds.get(name, 0) > _SHORTEST_S else None


def _hides_a_cache(run: Run, merged: Merged) -> bool:
    layers = run.model.shape.layers if run.model.shape else ()
    hidden = {*merged.mixers, *merged.whole}
    return any(layer.attention for index, layer in enumerate(layers) if index in hidden)
