"""The seam between the vendors and everything else."""

import gputop_llm
from gputop_llm.core.model import Rates
from gputop_llm.core.readings import Gpu
from gputop_llm.sensors import machine_gpus
from gputop_llm.sensors.own_devices import own_cards
from gputop_llm.sensors.source import GpuDevice, GpuSource


class ToyCard(GpuDevice):
    def read(self):
        return [Gpu(self._identity.index, name="Toy 9", power_w=40, memory_total_bytes=2**33)]


class Toys(GpuSource):
    vendor = "Toy"

    def find_devices(self):
        return [ToyCard(Gpu(n, name="Toy 9", memory_total_bytes=2**33, nominal=Rates(5e9))) for n in (0, 1)]


class Broken(GpuSource):
    vendor = "Broken"

    def find_devices(self):
        raise OSError


def test_a_new_vendor_is_one_source_and_one_line(monkeypatch):
    monkeypatch.setattr(machine_gpus, "SOURCES", [Toys, Broken, Toys])
    result = gputop_llm.gpus()
    assert [(gpu.index, gpu.name) for gpu in result.gpus] == [(index, "Toy 9") for index in range(4)]
    assert result.no_gpu_reason is None
    assert own_cards()["Toy 9"].bandwidth == 5e9
    with gputop_llm.watch() as seen:
        pass
    assert [gpu.peak_power_w for gpu in seen.gpus] == [40] * 4


def test_a_source_that_raises_says_so(monkeypatch):
    monkeypatch.setattr(machine_gpus, "SOURCES", [Broken])
    assert gputop_llm.gpus().no_gpu_reason == "the Broken driver is unreadable (OSError)"


def test_a_broken_driver_is_named_beside_another_vendors_gpus(monkeypatch):
    monkeypatch.setattr(machine_gpus, "SOURCES", [Broken, Toys])
    for full in (True, False):
        assert "may be missing: the Broken driver is unreadable" in str(gputop_llm.gpus(full=full))
    monkeypatch.setattr(Broken, "usual_absence", "the Broken driver is unreadable (OSError)")
    assert gputop_llm.gpus().host.driver_fault is None
