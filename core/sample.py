"""The base of all events, and the one event that a report of the GPUs needs without the others."""

from msgspec import Struct

from gputop_llm.core.readings import Gpu, Host


class Stamped(Struct, frozen=True, tag=True, omit_defaults=True):
    t: float


class Sample(Stamped, frozen=True):
    gpus: tuple[Gpu, ...]
    host: Host
    no_gpu_reason: str | None = None
