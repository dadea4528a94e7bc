"""For `doctor`: where each model of card gets its SM activity, or what it needs for that."""

from typing import NamedTuple

from gputop_llm.sensors.nvidia.sm_reasons import FIXES
from gputop_llm.sensors.sampler import sample_once


class SmRoute(NamedTuple):
    detail: str
    fix: str | None


def sm_routes() -> list[SmRoute]:
    """Tries each route, so this may take some seconds."""
    routes = []
    for gpu in sample_once().gpus:
        if gpu.sm_source:
            routes.append(SmRoute(f"{gpu.short_name}: from {gpu.sm_source}", None))
        elif gpu.sm_missing:
            routes.append(SmRoute(f"{gpu.short_name}: none; {gpu.sm_missing}", FIXES.get(gpu.sm_missing)))
    return list(dict.fromkeys(routes))
