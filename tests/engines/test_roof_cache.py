"""When roofs and the short probe are measured, kept and measured again."""

import hashlib
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load
from gputop_llm.core.model import CPU, Rates, RoofConditions, Roofs
from gputop_llm.engines.local import roof_measuring, short_probe
from gputop_llm.engines.local.roof_measuring import CpuBench, measured_roofs
from gputop_llm.engines.local.watching import watched_run
from gputop_llm.sensors.core_wait import CoreWait
from gputop_llm.sensors.timing import TimedRates
from tests.scenes import model
from tests.support import run


def silent(*_):
    pass


class Machine:
    """A CPU whose bandwidth and load a test sets."""

    def __init__(self, monkeypatch):
        self.bandwidth, self.other_cores, self.measurements = 30e9, 0.0, 0
        monkeypatch.setattr("gputop_llm.sensors.cpu_roofs.measure_cpu_roofs", self._measure)
        monkeypatch.setattr(roof_measuring.OtherLoad, "cores", lambda _: self.other_cores)
        monkeypatch.setattr(roof_measuring, "busy_from", lambda: 0.5)
        monkeypatch.setattr(roof_measuring, "_LOOK_S", 0)

    def _measure(self, threads):
        self.measurements += 1
        return TimedRates(self.bandwidth, 1e12, Rates(0.9 * self.bandwidth, 9e11)), self.other_cores < 1

    def roofs(self, measure="auto"):
        return measured_roofs(CpuBench("a CPU", "a CPU", False, 1), Load("m", measure=measure), silent)


@pytest.fixture
def machine(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return Machine(monkeypatch)


def on(device, roofs):
    info = model()
    return replace(info, placements=(replace(info.placements[0], device=device, roofs=roofs),), threads=1)


def decode_at(bytes_s, roofs):
    tokens = [ev.Token(step * 4.62e9 / bytes_s, "x") for step in range(5)]
    list(watched_run(on(CPU, roofs), [ev.Prefilled(0, 1, 0, 9.0), *tokens, ev.RunEnded(9, "length")]))


def test_a_roof_keeps_its_spread_and_conditions(machine):
    first = machine.roofs()
    assert (first.measured, first.conditions.usual) == (Rates(30e9, 1e12), Rates(27e9, 9e11))
    assert (first.conditions.other_cores, first.conditions.disturbed, first.note) == (0, False, None)
    assert machine.roofs() == first and machine.measurements == 1


@pytest.mark.parametrize("other_cores", [0.8, 1.5], ids=["on other cores", "on ours"])
def test_a_disturbed_roof_stays_marked_until_the_machine_is_quieter(machine, other_cores):
    machine.bandwidth, machine.other_cores = 20e9, other_cores
    assert machine.roofs().conditions.disturbed
    assert "other work" in machine.roofs().note and machine.measurements == 1
    machine.bandwidth, machine.other_cores = 30e9, 0.1
    roofs = machine.roofs()
    assert (roofs.measured.bandwidth, roofs.conditions.disturbed, roofs.note) == (30e9, False, None)


def test_a_disturbed_measurement_never_replaces_a_quiet_one(machine):
    quiet = machine.roofs()
    machine.bandwidth, machine.other_cores = 20e9, 1.5
    assert machine.roofs("always").conditions.disturbed
    assert machine.roofs() == quiet


def test_a_run_above_the_roof_has_it_measured_again_but_only_once(machine):
    decode_at(29e9, machine.roofs())
    decode_at(40e9, machine.roofs())
    assert machine.measurements == 1
    machine.bandwidth = 34e9
    decode_at(40e9, machine.roofs())
    assert (machine.roofs().measured.bandwidth, machine.measurements) == (34e9, 2)


def test_the_first_releases_cache_opens_and_is_measured_again_when_a_run_passes_it(machine, tmp_path):
    file = tmp_path / f"gputop-llm/roofs/{hashlib.sha256(b'a CPU').hexdigest()[:16]}.json"
    file.parent.mkdir(parents=True)
    file.write_text(
        json.dumps({"version": 1, "device": "a CPU", "rates": {"bandwidth": 9e9, "compute": 1e12}})
    )
    assert (machine.roofs().measured, machine.measurements) == (Rates(9e9, 1e12), 0)
    decode_at(20e9, machine.roofs())
    assert machine.roofs().measured.bandwidth == 30e9


class PacedEngine:
    """Its steps report a made-up time."""

    def __init__(self, step_s):
        self.step_s, self.steps = step_s, 0

    def time_step(self, tokens):
        self.steps += 1
        return self.step_s * (1 + tokens / 10)


def probed(engine, shared=False, **options):
    roofs = Roofs(measured=Rates(1e12, 1e14), conditions=RoofConditions("a GPU"))
    return short_probe.short_probe(engine, on("GPU-0", roofs), Load("m", **options), shared, silent)


def test_a_gpu_is_probed_only_if_counting_cannot_decide_and_then_once(machine):
    assert probed(PacedEngine(0.006)) is None
    slow = PacedEngine(0.02)
    assert probed(slow, shared=True) is probed(slow, roofs=Rates(1e12)) is None and not slow.steps
    probe, steps = probed(slow), slow.steps
    assert (probe.one_s, probe.two_s, probe.four_s) == pytest.approx((0.022, 0.024, 0.028))
    assert probed(slow) == probe and slow.steps == steps


def test_a_pass_that_waited_for_a_core_does_not_count(monkeypatch):
    waits, times = itertools.cycle([0.5, 0.0]), itertools.cycle([1.0, 2.0])
    monkeypatch.setattr(CoreWait, "lost", lambda *_: next(waits))
    monkeypatch.setattr(short_probe, "_ENOUGH_S", 1e9)
    assert short_probe.best_times([lambda: next(times)], 1) == [2.0]
    waits = itertools.repeat(0.5)
    assert short_probe.best_times([lambda: 1.0], 1) is None


def test_four_bit_kernels_replace_only_the_matrices_time():
    shape, weights, head = model().shape, 6_979_321_856, 128_256 * 4096
    step_s = short_probe.four_bit_step_s(shape, 1.0, 1e-10, 4e-11, 6e-11)
    assert step_s == pytest.approx(1.0 - 6e-11 * weights - 4e-11 * head)


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="the kernel does not count waits")
def test_a_rival_on_our_core_is_seen_as_waiting():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    spin = "print(flush=True)\nwhile True: pass"
    with subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE) as rival:
        try:
            rival.stdout.readline()
            wait, end = CoreWait(), time.perf_counter() + 0.3
            while time.perf_counter() < end:
                pass
            assert wait.share() > 0.25
        finally:
            rival.kill()
            os.sched_setaffinity(0, allowed)


@pytest.mark.slow
def test_llama_cpp_is_probed_with_its_real_kernels(toy, machine, monkeypatch):
    from gputop_llm.engines.llamacpp import log
    from gputop_llm.engines.local.loading import load_model

    monkeypatch.setattr(CoreWait, "lost", lambda *_: 0.0)
    with log.capture(echo=False):
        first, second = (
            load_model(Load(str(toy()), threads=1, context=64), silent, silent) for _ in range(2)
        )
    assert first.info.probe.four_bit_s > 0 and second.info.probe == first.info.probe
    assert first.info.probe.arithmetic_s > 0


@pytest.mark.parametrize(
    ("file_format", "width", "kind"),
    [
        ("F16", 100, "F16"),
        ("Q4_K_M", 4096, "Q4_K"),
        ("Q4_K_M", 960, "Q5_0"),
        ("MXFP4_MOE", 2880, "MXFP4"),
        ("IQ3_M", 4096, None),
        ("Q6_K", 100, None),
    ],
)
def test_the_kernel_that_is_timed_is_that_of_most_matrices(file_format, width, kind):
    from gputop_llm.engines.llamacpp.kernels import main_type

    assert main_type(file_format, width) == kind


@pytest.mark.slow
def test_the_kernel_of_every_format_runs():
    import llama_cpp

    from gputop_llm.engines.llamacpp.kernels import main_type, weight_kernels
    from gputop_llm.models.formats.ggml_types import FILE_TYPES

    llama_cpp.llama_backend_init()
    info = model()
    on_cpu = replace(info, placements=(replace(info.placements[0], device="cpu"),), threads=1)
    for name in filter(lambda name: main_type(name, 4096), FILE_TYPES.values()):
        with weight_kernels(replace(on_cpu, format=name), 128_256) as kernels:
            assert kernels.cached() > 0, name


@pytest.mark.slow
def test_more_threads_than_cores_are_named_as_the_cause(toy):
    threads = len(os.sched_getaffinity(0)) + 1
    decode = run(toy(), "--threads", threads, "--ignore-eos", "--max-tokens", 3)["decode"]
    assert decode["advice"].startswith(f"{threads} threads share") and 0 <= decode["core_wait"] <= 1
