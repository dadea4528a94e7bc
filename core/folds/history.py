"""The bounded series behind the charts."""

from collections import deque
from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import replace

from gputop_llm.core.events import Sample
from gputop_llm.core.folds.conditions import model_gpus
from gputop_llm.core.folds.run import PhaseName
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.readings import Gpu, mean_of_known, sum_of_all
from gputop_llm.core.roofline.verdict import Bound, SteadyLabel

POINTS = 600


class Point(Struct, frozen=True, gc=False):
    t: float
    tok_s: float | None
    bound: Bound | None
    """The verdict of the work in this interval; None when there was none."""
    use_pct: float | None
    memory_bytes: float | None
    power_w: float | None
    sm_pct: float | None = None
    """In one card's series, `use_pct` is always its busy time."""
    memory_busy_pct: float | None = None
    phase: PhaseName | None = None
    """What our model was doing there."""
    number: int = 0
    """Counts the samples, so that a chart can keep the same ones together as it scrolls."""


class Scope(Struct, frozen=True):
    """Which devices the series describe, and their limits."""

    devices: str = ""
    use_name: str = "busy"
    memory_name: str = "VRAM"
    memory_total_bytes: float | None = None
    power_limit_w: float | None = None
    memory_partial: bool = False
    power_partial: bool = False
    """Some of the devices give no reading, so the sum is a lower bound."""
    unrelated: bool = False
    """The model is on other devices than these."""


def card_scope(gpu: Gpu) -> Scope:
    use_name = "busy" if gpu.sm_pct is None else "SM"
    return Scope(f"GPU {gpu.label}", use_name, "VRAM", gpu.memory_total_bytes, gpu.power_limit_w)


def _relabel(points: deque[Point], t: float, bound: Bound, ours_only: bool) -> None:
    for back in range(1, len(points) + 1):
        if points[-back].t <= t:
            return
        if points[-back].phase or not ours_only:
            points[-back] = replace(points[-back], bound=bound)


def _sum_of_known(values: list[float | None]) -> float | None:
    return sum_of_all(value for value in values if value is not None)


class History:
    def __init__(self) -> None:
        self.points: deque[Point] = deque(maxlen=POINTS)
        self.scope = Scope()
        self._cards: dict[str, deque[Point]] = {}
        self._count = 0

    @property
    def cards(self) -> dict[str, tuple[Point, ...]]:
        """Each GPU's own series, by its label."""
        return {label: tuple(points) for label, points in self._cards.items()}

    def add(
        self,
        sample: Sample,
        model: ModelInfo | None,
        tok_s: float | None,
        bound: Bound | None,
        phase: PhaseName | None = None,
        counter_labels: Mapping[str, SteadyLabel] | None = None,
    ) -> None:
        work = Point(sample.t, tok_s, bound, None, None, None, phase=phase, number=self._count)
        self._count += 1
        self._add_total(sample, model, work)
        self._add_cards(sample, model.gpus if model and phase else (), work, counter_labels or {})

    def _add_cards(
        self, sample: Sample, working: tuple[str, ...], work: Point, labels: Mapping[str, SteadyLabel]
    ) -> None:
        """A card gets our phase and its verdict only if the model runs on it; else its counters' verdict."""
        before, self._cards = self._cards, {}
        for gpu in sample.gpus:
            label = gpu.label
            bound, phase = work.bound, work.phase
            if gpu.uuid not in working:
                counted = labels[label].bound if label in labels else "unknown"
                bound, phase = None if counted == "unknown" else counted, None
            points = self._cards[label] = before.get(label) or deque(maxlen=POINTS)
            points.append(
                Point(
                    work.t, work.tok_s, bound, gpu.busy_pct, gpu.memory_used_bytes, gpu.power_w,
                    gpu.sm_pct, gpu.memory_busy_pct, phase, work.number,
                )
            )  # fmt: skip

    def _add_total(self, sample: Sample, model: ModelInfo | None, work: Point) -> None:
        """Chart the model's devices together; with no model, every card."""
        gpus = model_gpus(model, sample)
        if not gpus and (model is None or model.gpus or model.elsewhere):
            gpus = [gpu for gpu in sample.gpus if gpu.mig_slice is None and not gpu.fault]
        if gpus:
            all_sm = all(gpu.sm_pct is not None for gpu in gpus)
            scope = Scope(
                "GPU " + ",".join(gpu.label for gpu in gpus),
                "SM" if all_sm else "busy",
                "VRAM",
                _sum_of_known([gpu.memory_total_bytes for gpu in gpus]),
                sum_of_all(gpu.power_limit_w for gpu in gpus),
                any(gpu.memory_used_bytes is None for gpu in gpus),
                any(gpu.power_w is None for gpu in gpus),
            )
            use = mean_of_known(gpu.sm_pct if all_sm else gpu.busy_pct for gpu in gpus)
            memory = _sum_of_known([gpu.memory_used_bytes for gpu in gpus])
            power = _sum_of_known([gpu.power_w for gpu in gpus])
        else:
            host = sample.host
            scope = Scope("CPU", "CPU", "RAM", host.memory_total_bytes)
            use, memory, power = host.cpu_pct, host.memory_used_bytes, host.power_w
        self._rescope(replace(scope, unrelated=bool(model and model.elsewhere)))
        sm = use if scope.use_name == "SM" else None
        self.points.append(replace(work, use_pct=use, memory_bytes=memory, power_w=power, sm_pct=sm))

    def relabel_since(self, t: float, bound: Bound) -> None:
        """Give the points after `t` this verdict, since a prefill's is known only when it ends."""
        _relabel(self.points, t, bound, ours_only=False)
        for points in self._cards.values():
            _relabel(points, t, bound, ours_only=True)

    def _rescope(self, scope: Scope) -> None:
        """Switch to this scope, blanking the series that would otherwise join two different things."""
        if scope.devices != self.scope.devices:
            kept = [Point(p.t, p.tok_s, p.bound, None, None, None, number=p.number) for p in self.points]
            self.points = deque(kept, maxlen=POINTS)
        elif scope.use_name != self.scope.use_name:
            kept = [replace(point, use_pct=None, sm_pct=None) for point in self.points]
            self.points = deque(kept, maxlen=POINTS)
        self.scope = scope
