"""Radeons, Instincts and APUs, from the amdgpu driver's files."""

import re
from pathlib import Path

from msgspec.structs import replace

from gputop_llm.core.model import Rates
from gputop_llm.core.readings import Gpu
from gputop_llm.core.text import one_line
from gputop_llm.sensors.catalogue import find_pci_model
from gputop_llm.sensors.drm.card import DrmCard
from gputop_llm.sensors.drm.clients import Clients
from gputop_llm.sensors.drm.found import Found
from gputop_llm.sensors.sysfs import read_count, read_text

LIBDRM_NAMES = Path("/usr/share/libdrm/amdgpu.ids")
_POWER_FILES = ("power1_average", "power1_input")


def _name_outside_table(found: Found) -> str:
    key = f"{found.pci_id.partition(':')[2]},\t{found.revision},\t"
    lines = read_text(LIBDRM_NAMES).splitlines()
    listed = next((line.removeprefix(key) for line in lines if line.startswith(key)), "")
    return one_line(listed or read_text(found.folder / "device/product_name") or f"AMD GPU {found.pci_id}")


class AmdCard(DrmCard):
    def __init__(self, index: int, found: Found, clients: Clients) -> None:
        device, model = found.folder / "device", find_pci_model(found.pci_id, found.revision)
        unique_id = read_text(device / "unique_id")
        # A partitioned MI300 is several devices to an engine, and none of them has the whole card's roofs.
        is_whole = read_text(device / "current_compute_partition") in ("", "SPX")
        identity = Gpu(
            index,
            f"GPU-{unique_id}" if re.fullmatch("[0-9a-f]{16}", unique_id) else None,
            model.name if model else _name_outside_table(found),
            nominal=model.rates if model and is_whole else Rates(),
            vendor="AMD",
        )
        super().__init__(found, identity, clients)
        self.is_one_die = model is not None and model.dies > 1
        self.reports_power = True
        self._top_clocks: dict[str, int | None] = {}
        # The driver gives an APU's core a clock sensor, and its memory none.
        is_apu = (self._hwmon / "freq1_input").exists() and not (self._hwmon / "freq2_input").exists()
        self._identity = replace(self._identity, unified_memory=is_apu)
        self._identity = replace(self._identity, memory_total_bytes=self._memory("total"))

    def _memory(self, figure: str) -> int | None:
        """An APU's own memory is only a small carve-out; it maps the rest from the system's."""
        own = read_count(self._device / f"mem_info_vram_{figure}")
        if own is None or not self._identity.unified_memory:
            return own
        return own + (read_count(self._device / f"mem_info_gtt_{figure}") or 0)

    def _read_memory(self) -> Gpu:
        return replace(self._identity, memory_used_bytes=self._memory("used"))

    def power_w(self) -> float | None:
        return self._sensor(1e6, *_POWER_FILES) if self.reports_power else None

    def _read_sensors(self, gpu: Gpu) -> Gpu:
        power = self.power_w()
        return replace(
            gpu,
            busy_pct=self._percent("gpu_busy_percent"),
            memory_busy_pct=self._percent("mem_busy_percent"),
            power_w=power,
            power_averaged=power is not None and (self._hwmon / _POWER_FILES[0]).exists(),
            power_limit_w=self._sensor(1e6, "power1_cap") if self.reports_power else None,
            # The edge, or on an MI300, which has no sensor there, the hottest spot.
            temperature_c=self._sensor(1e3, "temp1_input", "temp2_input"),
            sm_clock_mhz=self._clock_mhz("freq1_input"),
            sm_clock_max_mhz=self._top_clock_mhz("pp_dpm_sclk"),
            memory_clock_mhz=self._clock_mhz("freq2_input"),
            memory_clock_max_mhz=self._top_clock_mhz("pp_dpm_mclk"),
        )

    def _percent(self, name: str) -> int | None:
        percent = read_count(self._device / name)
        return percent if percent is not None and percent <= 100 else None

    def _clock_mhz(self, name: str) -> int | None:
        hertz = read_count(self._hwmon / name)
        return None if hertz is None else round(hertz / 1e6)

    def _top_clock_mhz(self, name: str) -> int | None:
        """The highest of lines such as `1: 2660Mhz *`."""
        if not self._top_clocks.get(name):
            levels = re.findall(r"(\d{1,6})mhz", read_text(self._device / name).lower())
            self._top_clocks[name] = max(map(int, levels), default=None)
        return self._top_clocks[name]


def amd_cards(found: list[Found]) -> list[AmdCard]:
    clients = Clients()
    cards = [AmdCard(index, each, clients) for index, each in enumerate(found)]
    dies = [card for card in cards if card.is_one_die]
    for first, second in zip(dies[::2], dies[1::2], strict=False):
        # One die of an MI250 reports the power of both, which must not count twice.
        second.reports_power = first.power_w() is None
    return cards
