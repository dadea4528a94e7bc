"""The arithmetic of `watch`."""

import pytest

from gputop_llm.core.events import Sample
from gputop_llm.core.folds.usage import UsageState
from gputop_llm.core.readings import Gpu, Host


def usage_of(*readings):
    state = UsageState()
    for t, fields in readings:
        state.apply(Sample(t, (Gpu(0, **fields),), Host("cpu", 1)))
    return state.snapshot().gpus[0]


def test_means_are_weighted_by_time_and_peaks_include_the_first_reading():
    gpu = usage_of(
        (10, {"power_w": 400, "memory_used_bytes": 1}),
        (11, {"power_w": 100, "sm_pct": 20, "memory_used_bytes": 9}),
        (14, {"power_w": 300, "sm_pct": 60, "memory_used_bytes": 5}),
    )
    assert (gpu.energy_j, gpu.mean_power_w, gpu.power_source) == (1000, 250, "power samples")
    assert (gpu.peak_power_w, gpu.peak_memory_bytes, gpu.mean_sm_pct) == (400, 9, 50)


def test_the_counter_beats_the_samples_and_survives_a_reset():
    gpu = usage_of(
        *((t, {"power_w": 50, "energy_j": joules}) for t, joules in enumerate((900, 1100, 30, 230)))
    )
    assert (gpu.energy_j, gpu.power_source) == (600, "energy counter")


def test_a_short_block_uses_the_samples():
    gpu = usage_of((0, {"power_w": 200, "energy_j": 0}), (0.05, {"power_w": 200, "energy_j": 20}))
    assert (gpu.energy_j, gpu.power_source) == (pytest.approx(10), "power samples")


def test_one_reading_gives_no_energy():
    assert usage_of((0, {"power_w": 200})).energy_j is None
