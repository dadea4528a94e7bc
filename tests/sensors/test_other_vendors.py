"""AMD and Intel over made-up sysfs trees, and Apple over a stand-in for ioreg."""

import csv
import os
import platform
import plistlib
from pathlib import Path
from types import SimpleNamespace

import pytest

import gputop_llm
from gputop_llm.core.model import Rates
from gputop_llm.sensors import catalogue, host, machine_gpus
from gputop_llm.sensors.apple import AppleIoreg
from gputop_llm.sensors.drm import amd, clients, intel
from gputop_llm.sensors.drm.sources import AmdSysfs, IntelSysfs
from gputop_llm.sensors.machine_gpus import MachineGpus
from gputop_llm.sensors.own_devices import own_cards

GIB = 2**30
HWMON = "hwmon/hwmon3"
RADEON = {
    "gpu_busy_percent": 93,
    "mem_busy_percent": 71,
    "mem_info_vram_used": 6 * GIB,
    "mem_info_vram_total": 24 * GIB,
    "mem_info_gtt_used": GIB,
    "mem_info_gtt_total": 16 * GIB,
    "pp_dpm_sclk": "S: 19Mhz *\n0: 500Mhz\n1: 2400Mhz *",
    "pp_dpm_mclk": "0: 96Mhz\n1: 1249Mhz",
    f"{HWMON}/power1_average": 301_000_000,
    f"{HWMON}/power1_cap": 327_000_000,
    f"{HWMON}/temp1_input": 64000,
    f"{HWMON}/freq1_input": 2_310_000_000,
    f"{HWMON}/freq2_input": 1_249_000_000,
}


def write(folder, files):
    for name, content in files.items():
        if content is not None:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(f"{content}\n")


@pytest.fixture
def add_card(monkeypatch, tmp_path):
    monkeypatch.setenv("GPUTOP_LLM_SYSFS", str(tmp_path))
    monkeypatch.setattr(machine_gpus, "SOURCES", [AmdSysfs, IntelSysfs])
    monkeypatch.setattr(clients, "PROC", tmp_path / "proc")
    monkeypatch.setattr(amd, "LIBDRM_NAMES", tmp_path / "amdgpu.ids")

    def add(name, bus, pci_id, files, revision="c8", driver="amdgpu"):
        device = tmp_path / "class/drm" / name / "device"
        uevent = f"DRIVER={driver}\nPCI_ID={pci_id}\nPCI_SLOT_NAME=0000:{bus}:00.0"
        write(device, {"uevent": uevent, "revision": f"0x{revision}", **files})
        return device

    return add


def read():
    with MachineGpus() as machine:
        return machine.read()


def test_a_radeon_is_read_in_full(add_card):
    add_card("card1", "03", "1002:744C", RADEON)
    (gpu,) = gputop_llm.gpus().to_dict()["gpus"]
    expected = {
        "name": "AMD Radeon RX 7900 XTX",
        "busy_pct": 93,
        "sm_pct": None,
        "dram_pct": None,
        "memory_busy_pct": 71,
        "bound_hint": "memory",
        "memory_free_bytes": 18 * GIB,
        "unified_memory": False,
        "power_w": 301,
        "power_limit_w": 327,
        "temperature_c": 64,
        "sm_clock_mhz": 2310,
        "sm_clock_max_mhz": 2400,
        "nominal_bandwidth_bytes_s": 960e9,
        "processes": [],
    }
    assert {key: gpu[key] for key in expected} == expected
    assert own_cards()["RX 7900 XTX"].bandwidth == 960e9


def test_cards_are_ordered_by_address_and_named_by_id_and_revision(add_card, tmp_path):
    add_card("card0", "0c", "1002:744C", RADEON, revision="cc")
    add_card("card0-DP-1", "0c", "1002:744C", RADEON)
    add_card("card1", "0d", "1002:AAAA", RADEON)
    add_card("card2", "0b", "1002:BBBB", RADEON)
    add_card("card3", "01", "8086:E20B", {}, driver="xe")
    add_card("card4", "02", "1A03:2000", {}, driver="ast")
    write(tmp_path, {"amdgpu.ids": "AAAA,\tC8,\tAMD Radeon RX Next"})
    assert [(gpu.index, gpu.short_name, gpu.nominal.bandwidth) for gpu in read()] == [
        (0, "AMD GPU 1002:BBBB", None),
        (1, "RX 7900 XT", 800e9),
        (2, "RX Next", None),
        (3, "Arc B580", 456e9),
    ]


def test_an_apu_counts_the_memory_that_it_maps(add_card):
    lacking = {f"{HWMON}/freq2_input": None, f"{HWMON}/power1_average": None, "mem_busy_percent": None}
    carve_out = {"mem_info_vram_used": GIB // 2, "mem_info_vram_total": GIB // 2}
    add_card("card0", "c1", "1002:150E", RADEON | lacking | carve_out | {f"{HWMON}/power1_input": 9_500_000})
    (gpu,) = read()
    assert (gpu.unified_memory, gpu.memory_used_bytes, gpu.memory_total_bytes) == (
        True,
        1.5 * GIB,
        16.5 * GIB,
    )
    assert (gpu.power_w, gpu.power_averaged, gpu.memory_busy_pct) == (9.5, False, None)


def test_an_mi250_is_two_halves_whose_power_counts_once(add_card):
    for number, bus in enumerate(("c1", "c6")):
        add_card(f"card{number}", bus, "1002:740C", RADEON | {"unique_id": f"{number:016x}"}, revision="01")
    first, second = read()
    assert first.nominal == second.nominal == Rates(3277e9 / 2, 362.1e12 / 2)
    assert (first.power_w, second.power_w, second.uuid) == (301, None, "GPU-0000000000000001")


def test_a_partitioned_mi300_has_no_roofs(add_card):
    for number, mode in enumerate(("SPX", "CPX")):
        add_card(f"card{number}", f"0{number}", "1002:74A1", RADEON | {"current_compute_partition": mode})
    assert [gpu.nominal.bandwidth for gpu in read()] == [5300e9, None]


def test_garbage_is_missing_a_sleeping_card_is_left_alone_and_a_lost_one_keeps_its_row(add_card):
    garbage = {"gpu_busy_percent": 65535, "mem_info_vram_used": "-1", f"{HWMON}/temp1_input": "N/A"}
    device = add_card("card0", "03", "1002:744C", RADEON | garbage)
    with MachineGpus() as machine:
        (gpu,) = machine.read()
        assert (gpu.busy_pct, gpu.free_bytes, gpu.temperature_c, gpu.power_w) == (None, None, None, 301)
        write(device, {"power/runtime_status": "suspended"})
        assert machine.read()[0].power_w is None
        (device / "uevent").unlink()
        assert machine.read()[0].fault.startswith("lost")


@pytest.mark.parametrize(
    ("driver", "counter", "clock", "throttle"),
    [
        ("xe", "energy2_input", "tile0/gt0/freq0/act_freq", "tile0/gt0/freq0/throttle/reason_pl1"),
        ("i915", "energy1_input", "../gt_act_freq_mhz", "../gt/gt0/throttle_reason_pl1"),
    ],
)
def test_intel_watts_come_from_energy(add_card, monkeypatch, driver, counter, clock, throttle):
    device = add_card("card0", "09", "8086:E20B", {f"{HWMON}/energy1_input": 0}, driver=driver)
    write(device, {clock: 2850, throttle: 1})
    seen = []
    with MachineGpus() as machine:
        for second, joules in ((10, 1000), (12, 1300), (14, 5)):
            monkeypatch.setattr(intel, "time", SimpleNamespace(monotonic=lambda second=second: second))
            write(device, {f"{HWMON}/{counter}": joules * 10**6})
            seen += machine.read()
    assert [gpu.power_w for gpu in seen] == [None, 150, None]
    gpu = seen[0]
    assert (gpu.sm_clock_mhz, gpu.throttle, gpu.busy_pct, gpu.free_bytes) == (
        2850,
        ("power cap",),
        None,
        None,
    )


def test_processes_come_from_fdinfo_and_from_rocm(add_card, tmp_path, monkeypatch):
    add_card("card0", "03", "1002:744C", RADEON)
    vulkan, rocm = os.getpid(), 2**22 + 1
    folder = tmp_path / f"proc/{vulkan}"
    (folder / "fd").mkdir(parents=True)
    for descriptor in "45":
        (folder / "fd" / descriptor).symlink_to("/dev/dri/renderD128")
    node = {"topology/nodes/1/gpu_id": 77, "topology/nodes/1/properties": f"location_id {3 * 256}\ndomain 0"}
    write(tmp_path / "class/kfd/kfd", node | {f"proc/{rocm}/vram_77": 2 * GIB, "proc/9/vram_77": 0})
    with MachineGpus() as machine:
        for second, busy_ns in ((100, 0), (102, 1_500_000_000)):
            monkeypatch.setattr(clients, "time", SimpleNamespace(monotonic=lambda second=second: second))
            text = "drm-pdev:\t0000:03:00.0\ndrm-client-id:\t8\ndrm-memory-vram:\t1048576 KiB\n"
            write(folder, dict.fromkeys(("fdinfo/4", "fdinfo/5"), f"{text}drm-engine-compute:\t{busy_ns} ns"))
            found = machine.read()[0].processes
    assert [(each.pid, each.memory_bytes, each.gpu_pct) for each in found] == [
        (vulkan, GIB, 75),
        (rocm, 2 * GIB, None),
    ]
    assert "py" in found[0].command


def test_a_wrong_root_is_named(add_card, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUTOP_LLM_SYSFS", str(tmp_path / "absent"))
    assert "GPUTOP_LLM_SYSFS names no folder" in gputop_llm.gpus().no_gpu_reason


def test_every_pci_row_is_reachable_and_has_a_source():
    with Path(catalogue.__file__).with_name("pci_ids.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) > 30
    for row in rows:
        assert catalogue.find_pci_model(row["pci_id"], row["revision"]).name == row["name"]
        assert row["source"] and (not row["card"] or catalogue.card_named(row["card"]))


@pytest.fixture
def mac(monkeypatch, tmp_path):
    def with_program(name, script):
        write(tmp_path, {name: f"#!/bin/sh\n{script}"})
        (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(machine_gpus, "SOURCES", [AppleIoreg])
    yield with_program
    host._mac_setting.cache_clear()


def test_an_apple_gpu_is_read_through_ioreg(mac):
    statistics = {"Device Utilization %": 84, "In use system memory": 5 * GIB}
    entry = {"model": "Apple M3 Max", "gpu-core-count": 40, "PerformanceStatistics": statistics}
    mac("ioreg", f"cat <<'END'\n{plistlib.dumps([entry]).decode()}END")
    (gpu,) = read()
    assert (gpu.name, gpu.busy_pct, gpu.memory_used_bytes) == ("Apple M3 Max 40-core", 84, 5 * GIB)
    assert (gpu.unified_memory, gpu.nominal.bandwidth, gpu.power_w, gpu.processes) == (
        True,
        400e9,
        None,
        None,
    )
    mac("ioreg", "echo '<?xml broken'")
    assert gputop_llm.gpus().no_gpu_reason == "ioreg lists no Apple GPU"


def test_a_mac_names_its_cpu_and_counts_only_its_fast_cores(mac, monkeypatch):
    mac("sysctl", 'case $2 in *brand_string) echo "Apple M3 Max";; hw.perflevel0.physicalcpu) echo 12;; esac')
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(host, "read_text", lambda path: "")
    host._mac_setting.cache_clear()
    assert (host.cpu_name(), host.default_threads()) == ("Apple M3 Max", 11)
