"""The real pynvml, over the stand-in driver."""

import os
import queue
import subprocess
import sys
from types import SimpleNamespace

import pynvml
import pytest

from gputop_llm.core.model import Rates
from gputop_llm.core.readings import Gpu
from gputop_llm.engines.local.roofs import find_gpu
from gputop_llm.sensors.catalogue import cards, find_card
from gputop_llm.sensors.host import HostSensor, PackagePower
from gputop_llm.sensors.nvidia import calls as nvml_calls
from gputop_llm.sensors.sampler import Sampler
from tests.support import cli, cli_json

MIB = 2**20


def ticks(code):
    """Runs `code` with `nvml` open, in a process that has the stand-in driver."""
    opening = "import os, pathlib; from gputop_llm.sensors.nvidia.nvml import Nvml; nvml = Nvml()\n"
    return subprocess.run(
        [sys.executable, "-c", opening + code], capture_output=True, text=True, check=True
    ).stdout.split()


def test_a_geforce_is_busy_but_has_no_sm_reading(gpus):
    (card,) = gpus("rtx4090", OTHER_PID=os.getpid())
    expected = {
        "index": 0,
        "name": "NVIDIA GeForce RTX 4090",
        "uuid": "GPU-00000000-aaaa-bbbb-cccc-000000000000",
        "memory_used_bytes": 1024 * MIB,
        "memory_total_bytes": 24564 * MIB,
        "busy_pct": 97,
        "sm_pct": None,
        "power_w": 318,
        "power_averaged": False,
        "power_limit_w": 450,
        "temperature_c": 61,
        "sm_clock_mhz": 1500,
        "throttle": [],
        "bound": "unknown",
        "nominal_bandwidth_bytes_s": 1008e9,
        "nvlink_tx_bytes_s": None,
    }
    assert {key: card[key] for key in expected} == expected
    assert card["processes"][0]["pid"] == os.getpid() and card["processes"][0]["name"].startswith("py")


def test_gpm_gives_activity_and_a_verdict_and_drops_failed_metrics(gpus):
    (card,) = gpus("h100")
    assert [card[key] for key in ("sm_pct", "tensor_pct", "fp_pct", "dram_pct")] == [62, 3, 5, 58]
    assert (card["bound"], card["pcie_tx_bytes_s"], card["nvlink_tx_bytes_s"]) == ("memory", 100 * MIB, None)


def test_traffic_comes_from_running_totals_over_all_links(gpus):
    (card,) = gpus("a100")
    assert card["nvlink_tx_bytes_s"] / card["pcie_tx_bytes_s"] == pytest.approx(12.288, rel=0.3)
    assert card["pcie_rx_bytes_s"] / card["pcie_tx_bytes_s"] == pytest.approx(2, rel=0.3)


def test_mig_slices_are_rows_with_their_share_of_the_roofs(gpus):
    card, large, small = gpus("h100-mig")
    assert (card["mig_enabled"], card["busy_pct"], card["memory_total_bytes"], card["power_w"]) == (
        True,
        None,
        None,
        150,
    )
    assert (large["mig_slice"], large["bound"], small["mig_slice"], small["bound"]) == (
        0,
        "compute",
        2,
        "unknown",
    )
    assert (large["nominal_bandwidth_bytes_s"], small["nominal_bandwidth_bytes_s"]) == (
        3352e9 / 2,
        3352e9 / 8,
    )
    assert large["nominal_flops_s"] == pytest.approx(989.4e12 * 60 / 132)


def test_eight_odd_gpus_each_keep_their_row(gpus):
    unified, laptop, garbled, sister, lost, denied, markup, healthy = gpus(
        "gb10,laptop,garbled,rtx3080-12,lost,denied,markup,a100"
    )
    assert (
        unified["unified_memory"]
        and unified["memory_total_bytes"]
        and unified["nominal_bandwidth_bytes_s"] == 273e9
    )
    assert laptop["power_w"] is None and laptop["nominal_flops_s"] is None
    assert garbled["name"] is None and garbled["busy_pct"] == 97
    assert sister["nominal_bandwidth_bytes_s"] == pytest.approx(912e9, rel=0.001)
    assert lost["fault"].startswith("lost") and lost["memory_used_bytes"] is None
    assert "permission" in denied["fault"] and healthy["power_w"] == 250
    assert markup["name"] == "[/bold]\x1b[31m evil"
    assert "\x1b" not in cli("gpus").stdout


def test_an_old_driver_is_read_through_the_older_calls(gpus, drivers, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(drivers["old"]))
    (card,) = gpus("rtx4090", OTHER_PID=2**32 - 2, THROTTLE=0x45)
    assert (card["memory_used_bytes"], card["temperature_c"], card["throttle"]) == (
        1524 * MIB,
        61,
        ["heat", "power cap"],
    )
    assert (card["power_w"], card["power_averaged"], card["processes"][0]["name"]) == (311, True, None)


@pytest.mark.parametrize(("code", "words"), [(9, "not loaded"), (18, "reboot"), (999, "error 999")])
def test_no_gpu_is_one_line_with_the_reason(monkeypatch, code, words):
    monkeypatch.setenv("STANDIN_INIT_ERROR", str(code))
    result = cli_json("gpus")
    assert result["gpus"] == [] and words in result["no_gpu_reason"]
    assert words in cli().stdout.splitlines()[0]


def test_an_unsupported_reading_is_asked_for_once(monkeypatch, tmp_path):
    monkeypatch.setenv("STANDIN_GPUS", "gb10")
    monkeypatch.setenv("STANDIN_CALLS_FILE", str(tmp_path / "calls"))
    ticks("for _ in range(5): nvml.read()")
    calls = (tmp_path / "calls").read_text().splitlines()
    assert "field 138" in calls and len(calls) == len(set(calls))


def test_a_denied_reading_is_retried_slowly(monkeypatch):
    asked, now = [], 0

    def deny():
        asked.append(now)
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerUsage", deny)
    monkeypatch.setattr(nvml_calls, "time", SimpleNamespace(monotonic=lambda: now))
    call = nvml_calls.Calls()
    while now < 70:
        assert call("DeviceGetPowerUsage") is None
        now += 1
    assert asked == [0, 30, 60]


def test_gpm_waits_for_its_gap_and_no_tick_waits_for_pcie(monkeypatch):
    monkeypatch.setenv("STANDIN_GPUS", "h100,a100")
    code = "import pynvml, time; pynvml.nvmlDeviceGetPcieThroughput = lambda *_: print('blocking')\n"
    code += "for rest in (0, 0.2, 0, 0.2): time.sleep(rest); print(nvml.read()[0].sm_pct)"
    assert ticks(code) == ["None", "62.0", "62.0", "62.0"]


def test_a_gpu_lost_in_mid_run_spares_the_others_and_can_return(monkeypatch, tmp_path):
    monkeypatch.setenv("STANDIN_GPUS", "rtx4090,a100")
    monkeypatch.setenv("STANDIN_LOST_FILE", str(tmp_path / "lost"))
    code = "f = pathlib.Path(os.environ['STANDIN_LOST_FILE'])\nfor act in (int, f.touch, f.unlink):\n"
    assert ticks(code + " act(); print(*(g.busy_pct for g in nvml.read()))") == [
        "97",
        "97",
        "None",
        "97",
        "97",
        "97",
    ]


def test_unknown_errors_mean_lost_only_if_they_persist(monkeypatch):
    monkeypatch.setenv("STANDIN_GPUS", "dead")
    assert ticks("for _ in range(5): print(bool(nvml.read()[0].fault))") == ["False"] * 4 + ["True"]


def test_cards_match_by_exact_name_and_size():
    assert len(cards()) == 74
    assert find_card("NVIDIA L40S", 46068 * MIB).name == "L40S"
    assert find_card("NVIDIA H200", 143771 * MIB).name == "H200 SXM"
    assert find_card("NVIDIA L40G", 46068 * MIB) is None
    assert find_card("", None) is None


def test_an_engines_gpu_is_found_by_uuid_or_address_and_never_as_a_whole_mig_card(monkeypatch):
    whole = Gpu(0, "GPU-ab", pci="0000:1a:00", nominal=Rates(1, 1))
    parent = Gpu(1, "GPU-cd", pci="0000:1b:00", mig_enabled=True, nominal=Rates(8, 8))
    slices = [Gpu(1, f"MIG-{n}", pci="0000:1b:00", mig_slice=n, nominal=Rates(1, 1)) for n in range(2)]
    every = (whole, parent, *slices)
    assert find_gpu("ab", every) == find_gpu("0000:1a:00.0", every) == whole
    assert find_gpu("cd", every).nominal == Rates()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1")
    assert find_gpu("cd", every) == slices[1]


def test_the_first_cpu_share_is_missing_not_zero():
    sensor = HostSensor()
    first, second = sensor.read(os.getpid()), sensor.read(os.getpid())
    assert (first.cpu_pct, first.worker_cpu_pct) == (None, None)
    assert second.worker_cpu_pct is not None and second.memory_used_bytes > second.worker_memory_bytes > 0


def test_package_power_sums_packages_and_skips_a_wrap(tmp_path):
    for zone, name in (("0", "package-0"), ("1", "package-1"), ("0:0", "core")):
        (tmp_path / f"intel-rapl:{zone}").mkdir()
        (tmp_path / f"intel-rapl:{zone}/name").write_text(name)
        (tmp_path / f"intel-rapl:{zone}/energy_uj").write_text("0")
    power, watts = PackagePower(tmp_path), []
    for second, joules in enumerate((0, 40, 1)):
        for zone in tmp_path.iterdir():
            (zone / "energy_uj").write_text(str(joules * 10**6))
        watts.append(power.read(second))
    assert watts == [None, 80, None]


def test_the_sampler_keeps_its_own_clock():
    samples = queue.SimpleQueue()
    sampler = Sampler(samples.put, lambda: None, 0.05)
    sampler.start()
    first, second = samples.get(timeout=10), samples.get(timeout=10)
    sampler.stop()
    assert second.t - first.t >= 0.025
