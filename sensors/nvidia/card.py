"""Reading one NVIDIA card and its MIG slices."""

import time
from typing import Any

import psutil
import pynvml
from msgspec.structs import replace

from gputop_llm.core.readings import Gpu
from gputop_llm.sensors.catalogue import bus_rates, find_card, slice_rates
from gputop_llm.sensors.nvidia.calls import Calls
from gputop_llm.sensors.nvidia.gpm import Gpm, primed, primed_traffic
from gputop_llm.sensors.nvidia.processes import ProcessShares, list_processes
from gputop_llm.sensors.nvidia.traffic import TRAFFIC_FIELDS, Traffic
from gputop_llm.sensors.source import GpuDevice

_SM_CLOCK, _MEMORY_CLOCK, _CORE_SENSOR = 1, 2, 0
_MEMORY_V2 = 0x02000028
_POWER_INSTANT = 186
_THROTTLE_BITS = {0x4: "power cap", 0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}
_INTEGRATED = ("NVIDIA GB10",)
_FAILED_TICKS_TO_LOST = 5
_MIG_RESCAN_S = 10.0
_MOST_WITHOUT_PROCESS_BYTES = 2 * 2**30
_UNLISTED = "memory is in use by processes that the driver does not list here, as in a container"
_LOST = "lost: see dmesg, then reset it or reboot"


def _scaled(value: float | None, factor: float) -> float | None:
    return None if value is None else value * factor


def _memory(call: Calls, handle: object) -> dict[str, Any]:
    """By the name of the Gpu field. As in nvidia-smi, `used` leaves out the driver's reserve."""
    info = call("DeviceGetMemoryInfo", handle, _MEMORY_V2, key="memory v2")
    if info is None and call.unsupported("memory v2"):
        info = call("DeviceGetMemoryInfo", handle)
    return {} if info is None else _memory_fields(info.used, info.total, info.free)


def _memory_fields(used: int, total: int, free: int) -> dict[str, Any]:
    return {"memory_used_bytes": used, "memory_total_bytes": total, "memory_free_bytes": free}


def _activity(gpm: Gpm | None) -> dict[str, Any]:
    activity = gpm.read() if gpm else {}
    return {"sm_source": "GPM", **activity} if gpm and gpm.is_supported else {}


def _noting_unlisted(gpu: Gpu) -> Gpu:
    """In a container the driver may list nothing, though the memory in use shows that something runs."""
    is_used = not gpu.unified_memory and (gpu.memory_used_bytes or 0) > _MOST_WITHOUT_PROCESS_BYTES
    return replace(gpu, processes_note=_UNLISTED) if gpu.processes == () and is_used else gpu


class _Slice:
    def __init__(self, card: object, handle: object, identity: Gpu) -> None:
        self._call, self._handle, self._identity = Calls(), handle, identity
        instance = self._call("DeviceGetGpuInstanceId", handle)
        self.gpm = None if instance is None else Gpm(self._call, card, instance)

    def read(self) -> Gpu:
        fields = _memory(self._call, self._handle) | _activity(self.gpm)
        processes = list_processes(self._call, self._handle)
        return _noting_unlisted(replace(self._identity, processes=processes, **fields))


class NvmlCard(GpuDevice):
    def __init__(self, index: int) -> None:
        super().__init__(Gpu(index))
        self.capability: tuple[int, int] | None = None
        self._call = Calls()
        self._handle: Any = None
        self._gpm: Gpm | None = None
        self._slices: dict[str, _Slice] = {}
        self._mig_scanned_t: float | None = None
        self._failed_ticks = 0
        self._traffic = Traffic()

    def read(self) -> list[Gpu]:
        call = self._call
        call.lost, call.last_error = False, None
        if self._handle is None and not self._open():
            denied = call.last_error in (None, pynvml.NVML_ERROR_NO_PERMISSION)
            return [replace(self._identity, fault="no permission to read it" if denied else _LOST)]
        gpu = self._read_card()
        silent = gpu.memory_total_bytes is None and gpu.busy_pct is None and gpu.temperature_c is None
        failing = silent and call.last_error == pynvml.NVML_ERROR_UNKNOWN
        self._failed_ticks = self._failed_ticks + 1 if failing else 0
        if call.lost or self._failed_ticks >= _FAILED_TICKS_TO_LOST:
            return [replace(self._identity, fault=_LOST)]
        return [_noting_unlisted(gpu), *(part.read() for part in self._slices.values())]

    @property
    def due_t(self) -> float:
        meters = [part.gpm for part in self._slices.values()] or [self._gpm]
        return max(meter.due_t if meter else 0 for meter in meters)

    @property
    def counting_since_t(self) -> float | None:
        return self._traffic.read_t or None

    def identity(self) -> Gpu:
        if self._handle is None and not self._open():
            return self._identity
        limit = _scaled(self._call("DeviceGetEnforcedPowerLimit", self._handle), 1e-3)
        return replace(self._identity, memory_total_bytes=self._memory_total, power_limit_w=limit)

    def _open(self) -> bool:
        call = self._call
        handle = self._handle = call("DeviceGetHandleByIndex", self._identity.index)
        if handle is None:
            return False
        name, pci = call("DeviceGetName", handle), call("DeviceGetPciInfo", handle)
        max_memory_mhz = call("DeviceGetMaxClockInfo", handle, _MEMORY_CLOCK, key="max memory clock")
        self._memory_total = _memory(call, handle).get("memory_total_bytes")
        self._card = find_card(name, self._memory_total)
        if self._card:
            nominal = self._card.rates
        else:
            nominal = bus_rates(call("DeviceGetMemoryBusWidth", handle), max_memory_mhz)
        self._identity = replace(
            self._identity,
            uuid=call("DeviceGetUUID", handle),
            name=name,
            pci=None if pci is None else f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}",
            unified_memory=name in _INTEGRATED,
            sm_clock_max_mhz=call("DeviceGetMaxClockInfo", handle, _SM_CLOCK, key="max SM clock"),
            memory_clock_max_mhz=max_memory_mhz,
            nominal=nominal,
        )
        self.capability = call("DeviceGetCudaComputeCapability", handle)
        self._shares = ProcessShares(call, handle)
        self._gpm = primed.pop(self._identity.index, None) or Gpm(call, handle)
        self._traffic = primed_traffic.pop(self._identity.index, self._traffic)
        return True

    def _read_card(self) -> Gpu:
        call, handle = self._call, self._handle
        self._scan_mig()
        memory, is_unified = _memory(call, handle), self._identity.unified_memory
        if is_unified:
            system = psutil.virtual_memory()
            memory = _memory_fields(system.total - system.available, system.total, system.available)
        use = call("DeviceGetUtilizationRates", handle)
        fields = call.fields(handle, [(_POWER_INSTANT, 0), *TRAFFIC_FIELDS])

        limit = _scaled(call("DeviceGetEnforcedPowerLimit", handle), 1e-3)
        averaged = _POWER_INSTANT not in fields
        power = _scaled(call("DeviceGetPowerUsage", handle) if averaged else fields[_POWER_INSTANT], 1e-3)
        if power is not None and limit and power > 2 * limit:
            power = None  # A sleeping laptop GPU reports hundreds of watts.

        is_whole = not self._identity.mig_enabled
        activity = _activity(self._gpm) if is_whole else {}
        return replace(
            self._identity,
            busy_pct=None if use is None else use.gpu,
            # On unified memory this sticks at 0.
            memory_busy_pct=None if use is None or is_unified else use.memory,
            power_w=power,
            power_averaged=averaged and power is not None,
            power_limit_w=limit,
            energy_j=_scaled(call("DeviceGetTotalEnergyConsumption", handle), 1e-3),
            temperature_c=call.newest("DeviceGetTemperatureV", "DeviceGetTemperature", handle, _CORE_SENSOR),
            sm_clock_mhz=call("DeviceGetClockInfo", handle, _SM_CLOCK, key="SM clock"),
            memory_clock_mhz=call("DeviceGetClockInfo", handle, _MEMORY_CLOCK, key="memory clock"),
            throttle=self._throttle_reasons(),
            processes=self._shares.add_to(list_processes(call, handle)) if is_whole else None,
            **memory | self._traffic.rates(fields) | activity,
        )

    def _throttle_reasons(self) -> tuple[str, ...] | None:
        mask = self._call.newest(
            "DeviceGetCurrentClocksEventReasons", "DeviceGetCurrentClocksThrottleReasons", self._handle
        )
        if mask is None:
            return None
        return tuple(sorted({name for bit, name in _THROTTLE_BITS.items() if mask & bit}))

    def _scan_mig(self) -> None:
        call, now = self._call, time.monotonic()
        if self._mig_scanned_t is not None and now - self._mig_scanned_t < _MIG_RESCAN_S:
            return
        self._mig_scanned_t = now
        mode = call("DeviceGetMigMode", self._handle)
        enabled = mode is not None and mode[0] == 1
        self._identity = replace(self._identity, mig_enabled=enabled)
        found = {}
        for slot in range((call("DeviceGetMaxMigDeviceCount", self._handle) or 0) if enabled else 0):
            handle = call("DeviceGetMigDeviceHandleByIndex", self._handle, slot, key=("slice", slot))
            uuid = None if handle is None else Calls()("DeviceGetUUID", handle)
            if uuid is not None:
                known = self._slices.pop(uuid, None)
                found[uuid] = known or self._new_slice(slot, uuid, handle)
        self._close_slices()
        self._slices = found

    def _new_slice(self, slot: int, uuid: str, handle: object) -> _Slice:
        call, card = Calls(), self._card
        memory, attributes = (
            _memory(call, handle).get("memory_total_bytes"),
            call("DeviceGetAttributes", handle),
        )
        whole_memory = self._memory_total or (card.memory_bytes if card else None)
        memory_share = memory / whole_memory if memory and whole_memory else None
        sms = None if attributes is None else attributes.multiprocessorCount
        sm_share = sms / card.sms if sms and card and card.sms else None
        nominal = slice_rates(self._identity.nominal, memory_share, sm_share)
        name = call("DeviceGetName", handle)
        identity = Gpu(self._identity.index, uuid, name, self._identity.pci, mig_slice=slot, nominal=nominal)
        return _Slice(self._handle, handle, identity)

    def _close_slices(self) -> None:
        for part in self._slices.values():
            if part.gpm:
                part.gpm.close()

    def close(self) -> None:
        self._close_slices()
        if self._gpm:
            self._gpm.close()
