"""The bounded series behind the charts."""

from collections import deque

from msgspec import Struct
from msgspec.structs import replace

from gputop_llm.core.events import Sample
from gputop_llm.core.folds.conditions import model_gpus
from gputop_llm.core.model import ModelInfo
from gputop_llm.core.readings import mean_of_known, sum_of_all
from gputop_llm.core.roofline.verdict import Bound

POINTS = 600


class Point(Struct, frozen=True):
    t: float
    tok_s: float | None
    bound: Bound | None
    """The verdict of the work in this interval; None when there was none."""
    use_pct: float | None
    memory_bytes: float | None
    power_w: float | None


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


def _sum_of_known(values: list[float | None]) -> float | None:
    return sum_of_all(value for value in values if value is not None)


class History:
    def __init__(self) -> None:
        self.points: deque[Point] = deque(maxlen=POINTS)
        self.scope = Scope()

    def add(self, sample: Sample, model: ModelInfo | None, tok_s: float | None, bound: Bound | None) -> None:
        """Chart the model's devices; with no model, every card."""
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
        self.points.append(Point(sample.t, tok_s, bound, use, memory, power))

    def relabel_since(self, t: float, bound: Bound) -> None:
        """Give the points after `t` this verdict, since a prefill's is known only when it ends."""
        for back in range(1, len(self.points) + 1):
            if self.points[-back].t <= t:
                return
            self.points[-back] = replace(self.points[-back], bound=bound)

    def _rescope(self, scope: Scope) -> None:
        """Switch to this scope, blanking the series that would otherwise join two different things."""
        if scope.devices != self.scope.devices:
            kept = [Point(p.t, p.tok_s, p.bound, None, None, None) for p in self.points]
            self.points = deque(kept, maxlen=POINTS)
        elif scope.use_name != self.scope.use_name:
            kept = [Point(p.t, p.tok_s, p.bound, None, p.memory_bytes, p.power_w) for p in self.points]
            self.points = deque(kept, maxlen=POINTS)
        self.scope = scope
