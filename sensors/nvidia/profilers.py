"""SM activity for the cards without GPM: from DCGM where that works, and else from CUPTI if asked for."""

import contextlib
import os
import shutil
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gputop_llm.core.readings import Gpu
from gputop_llm.sensors.no_gpu import is_switched_on
from gputop_llm.sensors.nvidia import sm_reasons as reasons
from gputop_llm.sensors.nvidia.card import NvmlCard

if TYPE_CHECKING:
    from gputop_llm.sensors.nvidia.feed import Feed, Program

_VOLTA, _TURING = (7, 0), (7, 5)
_START_TIMEOUTS_S = {"DCGM": 3.0, "CUPTI": 15.0}
# DCGM can stick at 0 under load. This busy, no true reading is all zeros.
_SURELY_WORKING_PCT = 50


class _Group:
    """Cards of one model, which share a route and so a child process."""

    def __init__(self, name: str, capability: tuple[int, int], uuids: Sequence[str]) -> None:
        self._uuids = uuids
        self._children = contextlib.ExitStack()
        self._feed: Feed | None = None
        self._deadline = 0.0
        dcgm_can = capability >= _VOLTA and not any(brand in name.upper() for brand in ("GEFORCE", "TITAN"))
        cupti_can = capability >= _TURING
        dcgmi = shutil.which(os.environ.get(reasons.DCGMI_VARIABLE, "dcgmi")) if dcgm_can else None
        self._cupti_is_next = cupti_can and is_switched_on(reasons.CUPTI_VARIABLE)
        self._needs = {
            (True, True): reasons.NEEDS_EITHER,
            (True, False): reasons.NEEDS_DCGM,
            (False, True): reasons.NEEDS_CUPTI,
            (False, False): reasons.TOO_OLD if capability < _VOLTA else reasons.DCGM_UNSUPPORTED,
        }[dcgm_can, cupti_can]
        if dcgmi:
            from gputop_llm.sensors.nvidia.dcgmi import dcgm_program

            self._start(dcgm_program(dcgmi, uuids))

    def _start(self, program: "Program") -> None:
        from gputop_llm.sensors.nvidia.feed import shared_feed

        self._children.close()
        self._feed = self._children.enter_context(shared_feed(program))
        self._deadline = time.monotonic() + _START_TIMEOUTS_S[program.name]

    def _current_feed(self) -> "Feed | None":
        if self._cupti_is_next and (self._feed is None or all(map(self._feed.failure, self._uuids))):
            from gputop_llm.sensors.nvidia.cupti import cupti_program

            self._cupti_is_next = False
            self._start(cupti_program(self._uuids))
        return self._feed

    def is_starting(self) -> bool:
        feed = self._current_feed()
        if feed is None or time.monotonic() > self._deadline:
            return False
        return not all(feed.has_reported(uuid) or feed.failure(uuid) for uuid in self._uuids)

    def fields(self, gpu: Gpu, uuid: str) -> dict[str, Any]:
        """What to add to a card's reading."""
        feed = self._current_feed()
        if feed is None:
            return {"sm_missing": self._needs}
        if feed.failure(uuid):
            return {"sm_missing": feed.failure(uuid)}
        activity = feed.activity(uuid)
        is_stuck = not any(activity.values()) and (gpu.busy_pct or 0) >= _SURELY_WORKING_PCT
        if activity and not (is_stuck and feed.name == "DCGM"):
            return {"sm_source": feed.name, **activity}
        if not activity and self.is_starting():
            return {}
        return {"sm_missing": reasons.DCGM_SILENT if feed.name == "DCGM" else reasons.CUPTI_SILENT}

    def close(self) -> None:
        self._children.close()


class Profilers:
    def __init__(self) -> None:
        self._groups: dict[str, _Group] = {}
        """By the UUID of each card."""

    def add_activity(self, gpus: Sequence[Gpu], cards: Sequence[NvmlCard]) -> tuple[Gpu, ...]:
        """Starts what a card needs when it first sees the card."""
        by_model: dict[tuple[str, tuple[int, int]], list[str]] = {}
        for gpu in gpus:
            card = cards[gpu.index]
            is_plain = not (gpu.fault or gpu.sm_source or gpu.mig_enabled or gpu.mig_slice is not None)
            if is_plain and gpu.uuid and gpu.uuid not in self._groups and card.capability:
                by_model.setdefault((gpu.name or "", card.capability), []).append(gpu.uuid)
        for (name, capability), uuids in by_model.items():
            self._groups |= dict.fromkeys(uuids, _Group(name, capability, uuids))
        return tuple(map(self._with_activity, gpus))

    def _with_activity(self, gpu: Gpu) -> Gpu:
        if gpu.mig_slice is not None and not gpu.sm_source:
            return replace(gpu, sm_missing=reasons.MIG_BEFORE_HOPPER)
        if gpu.fault or gpu.sm_source or gpu.uuid is None or gpu.uuid not in self._groups:
            return gpu
        return replace(gpu, **self._groups[gpu.uuid].fields(gpu, gpu.uuid))

    def are_starting(self) -> bool:
        return any(group.is_starting() for group in self._groups.values())

    def close(self) -> None:
        for group in self._groups.values():
            group.close()
