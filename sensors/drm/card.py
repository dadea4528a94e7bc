"""What reading an AMD and an Intel card have in common."""

from abc import abstractmethod

from msgspec.structs import replace

from gputop_llm.core.readings import Gpu
from gputop_llm.sensors.drm.clients import Clients
from gputop_llm.sensors.drm.found import Found
from gputop_llm.sensors.source import GpuDevice
from gputop_llm.sensors.sysfs import read_count, read_text


class DrmCard(GpuDevice):
    def __init__(self, found: Found, identity: Gpu, clients: Clients) -> None:
        super().__init__(
            replace(
                identity,
                uuid=identity.uuid or f"PCI-{found.slot}",
                pci=found.slot.partition(".")[0],
                sm_missing=f"{identity.vendor}'s driver does not report it",
            )
        )
        self._found, self._clients = found, clients
        self._device = found.folder / "device"
        self._hwmon = min(self._device.glob("hwmon/hwmon*"), default=self._device / "hwmon")

    @abstractmethod
    def _read_sensors(self, gpu: Gpu) -> Gpu:
        """Add the readings that need the card awake."""

    def _read_memory(self) -> Gpu:
        return self._identity

    def read(self) -> list[Gpu]:
        if not (self._device / "uevent").exists():
            return [self.with_fault("lost: its driver no longer lists it; see dmesg")]
        processes, note = self._clients.on_card(self._found.slot, self._identity.unified_memory)
        gpu = replace(self._read_memory(), processes=processes, processes_note=note)
        if read_text(self._device / "power/runtime_status") == "suspended":
            return [replace(gpu, busy_pct=0)]  # Reading a sensor would wake it.
        return [self._read_sensors(gpu)]

    def _sensor(self, per_unit: float, *names: str) -> float | None:
        """The first of these hwmon files that reads above 0, which stands for an absent sensor."""
        counts = (read_count(self._hwmon / name) for name in names)
        return next((count / per_unit for count in counts if count), None)
