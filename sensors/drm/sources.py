"""The sources for AMD and Intel. Each imports its readers only if it finds a card, so `gpus` starts soon."""

from collections.abc import Sequence

from gputop_llm.sensors.drm.found import find_cards
from gputop_llm.sensors.source import GpuDevice, GpuSource
from gputop_llm.sensors.sysfs import SYSFS_VARIABLE, read_text, sysfs_root


def _why_none() -> str:
    return (
        "" if sysfs_root().is_dir() else f"{SYSFS_VARIABLE} names no folder; set it to where /sys is mounted"
    )


class AmdSysfs(GpuSource):
    vendor = "AMD"

    def find_devices(self) -> Sequence[GpuDevice] | str:
        found = find_cards("amdgpu")
        if not found:
            return _why_none()
        from gputop_llm.sensors.drm.amd import amd_cards

        return amd_cards(found)

    def driver_version(self) -> str | None:
        """Only the driver that comes with ROCm has one; the kernel's own has none."""
        return read_text(sysfs_root() / "module/amdgpu/version") or None


class IntelSysfs(GpuSource):
    vendor = "Intel"

    def find_devices(self) -> Sequence[GpuDevice] | str:
        found = find_cards("xe", "i915")
        if not found:
            return _why_none()
        from gputop_llm.sensors.drm.intel import intel_cards

        return intel_cards(found)
