"""dcgm-exporter's series under their old and new names, directly and through the real Prometheus."""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

import gputop_llm
from benchmarks.gpu_check.bench import wait_until
from gputop_llm.sensors.credentials import AUTH_VARIABLE
from gputop_llm.sensors.fleets.dcgm import FIELDS, fleet_gpus
from gputop_llm.sensors.metrics_text import read_series
from tests.engines.servers.test_real_servers import INSTALLED, free_address
from tests.standins.servers import Server, exporter_text
from tests.support import cli_json

PAGES = Path(__file__).parents[1] / "fixtures/fleets"
NEW_NAMES, MIG = (PAGES / "dcgm-4.9.prom").read_text(), (PAGES / "dcgm-mig.prom").read_text()


def from_exporter(page):
    with Server() as exporter:
        exporter.pages["/metrics"] = page
        return gputop_llm.gpus(dcgm=exporter.address)


def one_gpu(**series):
    page = "".join(f'DCGM_FI_{name}{{gpu="0"}} {value}\n' for name, value in series.items())
    (row,) = fleet_gpus(read_series(page, FIELDS), "node", 0)
    return row.gpu


def test_the_names_and_units_of_4_9():
    working, idle = from_exporter(NEW_NAMES).gpus
    assert (working.host, working.busy_pct, working.tensor_pct, working.dram_pct) == ("node1", 97, 18, 71)
    assert (working.memory_used_bytes, working.memory_total_bytes) == (72_000 << 20, 81_559 << 20)
    assert (working.power_w, working.energy_j) == (512.5, 8_100_000)
    assert (working.temperature_c, working.sm_clock_mhz, working.fault) == (64, 1980, None)
    assert (idle.busy_pct, idle.fault) == (1, "last XID 79")


def test_a_mig_slice_is_as_busy_as_its_engine():
    assert [(gpu.mig_slice, gpu.busy_pct) for gpu in from_exporter(MIG).gpus] == [(1, 88), (2, 5)]


def test_old_and_new_names_give_the_same_readings_also_side_by_side():
    old = {
        "DEV_GPU_UTIL": 7, "DEV_FB_USED": 3, "DEV_FB_FREE": 4, "DEV_FB_RESERVED": 1, "DEV_SM_CLOCK": 1410,
        "DEV_POWER_MGMT_LIMIT": 300, "DEV_TOTAL_ENERGY_CONSUMPTION": 5000, "PROF_SM_ACTIVE": 0.5,
        "PROF_PIPE_FP16_ACTIVE": 0.1, "PROF_PIPE_FP32_ACTIVE": 0.2,
    }  # fmt: skip
    new = {
        "DEV_GPU_UTIL_RATIO": 0.07, "DEV_FB_USED_BYTES": 3 << 20, "DEV_FB_FREE_BYTES": 4 << 20,
        "DEV_FB_RESERVED_BYTES": 1 << 20, "DEV_SM_CLOCK_HERTZ": 1.41e9, "DEV_GPU_ENERGY_JOULES_TOTAL": 5,
        "DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS": 300, "PROF_SM_UTIL_RATIO": 0.5, "PROF_FP16_UTIL_RATIO": 0.1,
        "PROF_FP32_UTIL_RATIO": 0.2,
    }  # fmt: skip
    gpu = one_gpu(**old)
    assert gpu == one_gpu(**new) == one_gpu(**old, **new)
    assert (gpu.memory_total_bytes, gpu.power_limit_w, gpu.sm_pct, gpu.fp_pct) == (8 << 20, 300, 50, 20)


def test_the_enforced_power_limit_wins_and_an_idle_gpu_stays_idle():
    limits = {"DEV_BOARD_POWER_LIMIT_REQUESTED_WATTS": 700, "DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS": 500}
    gpu = one_gpu(DEV_GPU_UTIL=0, PROF_GR_ENGINE_ACTIVE=0.4, **limits)
    assert (gpu.power_limit_w, gpu.busy_pct) == (500, 0)


@pytest.mark.parametrize("blank", [2**47, 2**63 - 16])
def test_dcgm_s_marks_for_no_value_are_missing_readings(blank):
    names = [name.removeprefix("DCGM_FI_") for name in FIELDS if "ENERGY_CONSUMPTION" not in name]
    assert one_gpu(**dict.fromkeys(names, blank)) == one_gpu(DEV_GPU_TEMP=-1)


# Prometheus wants a bcrypt hash of the password.
PASSWORD, HASHED = "correct horse", "$2b$04$1LNyHARgnMEp7ppsJJU.Bu6/zYgoX.3BAluCKFGgrIIbCofHxSnJW"


@contextmanager
def prometheus_with_a_password(folder, exporter):
    address = free_address()
    job = {"job_name": "dcgm", "static_configs": [{"targets": [exporter.address]}]}
    (folder / "p.yml").write_text(json.dumps({"global": {"scrape_interval": "2s"}, "scrape_configs": [job]}))
    (folder / "web.yml").write_text(json.dumps({"basic_auth_users": {"alice": HASHED}}))
    flags = ["--config.file=p.yml", "--web.config.file=web.yml", f"--web.listen-address={address}"]
    with subprocess.Popen([INSTALLED / "prometheus/bin/prometheus", *flags], cwd=folder) as process:
        try:
            yield address
        finally:
            process.kill()


@pytest.mark.servers
def test_the_real_prometheus_takes_a_password_and_gives_every_kind_of_gpu_an_age(tmp_path, monkeypatch):
    def read(password):
        monkeypatch.setenv(AUTH_VARIABLE, f'"{address}" = {{user = "alice", password = "{password}"}}')
        return gputop_llm.gpus(prometheus=f"http://{address}/query")

    with Server() as exporter, prometheus_with_a_password(tmp_path, exporter) as address:
        exporter.pages["/metrics"] = page = NEW_NAMES + MIG + exporter_text(1)
        assert wait_until(
            lambda: "needs a user and a password" in gputop_llm.gpus(prometheus=address).error, 60
        )
        assert "refused its credentials (HTTP 401)" in read("wrong horse").error
        assert wait_until(lambda: read(PASSWORD).gpus, 60)
        (tmp_path / "auth.toml").write_text(os.environ[AUTH_VARIABLE])
        monkeypatch.delenv(AUTH_VARIABLE)
        through = cli_json("gpus", "--prometheus", address, "--auth-file", tmp_path / "auth.toml")["gpus"]
    assert len(through) == 12 and all(0 < gpu["age_s"] < 20 for gpu in through)
    direct = from_exporter(page).to_dict()["gpus"]
    assert [gpu | {"age_s": 0} for gpu in through] == [gpu | {"age_s": 0} for gpu in direct]
