"""Arc and integrated GPUs, from the files of the xe and i915 drivers. Neither gives busy time or memory."""

import time
from typing import NamedTuple

from msgspec.structs import replace

from gputop_llm.core.model import Rates
from gputop_llm.core.readings import Gpu
from gputop_llm.core.text import one_line
from gputop_llm.sensors.catalogue import find_pci_model
from gputop_llm.sensors.drm.card import DrmCard
from gputop_llm.sensors.drm.clients import Clients
from gputop_llm.sensors.drm.found import Found
from gputop_llm.sensors.sysfs import read_count


class _Files(NamedTuple):
    """Below the card's folder."""

    clock: str
    top_clock: str
    throttle_prefix: str


_XE = "device/tile0/gt0/freq0"
_FILES = {
    "xe": _Files(f"{_XE}/act_freq", f"{_XE}/rp0_freq", f"{_XE}/throttle/reason_"),
    "i915": _Files("gt_act_freq_mhz", "gt_RP0_freq_mhz", "gt/gt0/throttle_reason_"),
}
_THROTTLE_REASONS = {"pl1": "power cap", "pl2": "power cap", "thermal": "heat"}
_INTEGRATED_SLOT = "0000:00:02.0"
# Over less, the steps of the energy counter would show in the watts.
_SHORTEST_WINDOW_S = 0.1


class IntelCard(DrmCard):
    def __init__(self, index: int, found: Found, clients: Clients) -> None:
        model = find_pci_model(found.pci_id, found.revision)
        identity = Gpu(
            index,
            name=model.name if model else one_line(f"Intel GPU {found.pci_id}"),
            memory_total_bytes=model.memory_bytes if model else None,
            unified_memory=found.slot == _INTEGRATED_SLOT,
            nominal=model.rates if model else Rates(),
            vendor="Intel",
        )
        super().__init__(found, identity, clients)
        self._energy_j: float | None = None
        self._energy_t = 0.0
        self._power_w: float | None = None

    @property
    def due_t(self) -> float:
        return 0 if self._energy_j is None else self._energy_t + _SHORTEST_WINDOW_S

    def _read_sensors(self, gpu: Gpu) -> Gpu:
        folder, files = self._found.folder, _FILES[self._found.driver]
        # The whole card's counter, or the chip's where that reads 0.
        energy = self._sensor(1e6, "energy1_input", "energy2_input")
        self._update_power(energy)
        flags = {name: read_count(folder / f"{files.throttle_prefix}{name}") for name in _THROTTLE_REASONS}
        reasons = {_THROTTLE_REASONS[name] for name, is_set in flags.items() if is_set}
        return replace(
            gpu,
            energy_j=energy,
            power_w=self._power_w,
            power_limit_w=self._sensor(1e6, "power1_cap", "power1_max", "power2_max"),
            temperature_c=self._sensor(1e3, "temp1_input", "temp2_input"),
            sm_clock_mhz=read_count(folder / files.clock),
            sm_clock_max_mhz=read_count(folder / files.top_clock),
            throttle=None if set(flags.values()) == {None} else tuple(sorted(reasons)),
        )

    def _update_power(self, energy_j: float | None) -> None:
        """A counter that stood still or fell gives no figure: an awake card never draws nothing."""
        now = time.monotonic()
        if now < self.due_t:
            return
        used = energy_j - self._energy_j if energy_j and self._energy_j else 0
        self._power_w = used / (now - self._energy_t) if used > 0 else None
        self._energy_j, self._energy_t = energy_j, now


def intel_cards(found: list[Found]) -> list[IntelCard]:
    clients = Clients()
    return [IntelCard(index, each, clients) for index, each in enumerate(found)]
