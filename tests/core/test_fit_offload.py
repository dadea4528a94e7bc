"""Models that are partly in RAM. The measured figures are rows of the sources that docs/fit.md cites."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load
from gputop_llm.core.errors import NoRoom
from gputop_llm.core.fit.footprint import Job, Sizer
from gputop_llm.core.fit.offload import Host, Layouts
from gputop_llm.core.fit.prediction import Predictor
from gputop_llm.core.model import CPU, Placement, Rates, Roofs
from gputop_llm.core.ram_layout import RamLayout
from gputop_llm.engines.choice import Choice
from gputop_llm.engines.llamacpp.plugin import LlamaPlugin
from gputop_llm.engines.local import fit_check, host_memory
from gputop_llm.models.outline import read_outline
from gputop_llm.reports.words.advice import advice
from gputop_llm.sensors.catalogue import card_named as card
from gputop_llm.sensors.ram_speed import measure_ram_bandwidth
from tests.scenes import GIB, Scene, gpu, model
from tests.tui.test_dashboard import dashboard, screen_text

HOST = Host(256 * GIB, 57.6e9)


@cache
def shape_of(name):
    return read_outline(name).shape


def predicted(name, device="RTX 3090", count=1, host=HOST, **job):
    return Predictor(shape_of(name), "", Job(**job)).predict(card(device), count, host=host)


def test_experts_go_to_ram_before_layers_do():
    row = predicted("gpt-oss-120b:MXFP4")
    offload = row.offload
    assert (row.fits, row.decode, offload.binds) == (False, None, "ram")
    # Published, with larger attention weights: 26 layers' experts in RAM, 32.3 tok/s, and 380 in prefill.
    assert offload.layout.flags == f"-ngl 37 --n-cpu-moe {offload.cpu_moe}" and 22 <= offload.cpu_moe <= 26
    assert (offload.decode.tok_s, offload.prefill.tok_s) == pytest.approx((32.3, 380), rel=0.15)
    larger_chunks = predicted("gpt-oss-120b:MXFP4", chunk=4096).offload
    assert larger_chunks.prefill.tok_s == pytest.approx(1682, rel=0.2)


def test_a_dense_model_is_divided_by_layers_and_follows_the_rams_speed():
    slow, fast = (predicted("llama-3-70b:Q4_K_M", host=Host(64 * GIB, rate)).offload for rate in (30e9, 60e9))
    assert slow.layout == fast.layout and slow.cpu_moe == 0 and 40 < slow.gpu_layers < 48
    assert 1.8 < fast.decode.tok_s / slow.decode.tok_s < 2


def test_where_there_is_no_placement():
    short = predicted("gpt-oss-120b:MXFP4", host=Host(32 * GIB, 50e9))
    assert short.offload is None and short.ram_needed > 32 * GIB
    assert predicted("llama-3-8b:Q4_K_M").offload is None
    assert predicted("llama-3-70b:4.0bpw", engine="exllamav2").offload is None
    assert predicted("llama-3-70b:F16", "GB10").offload is None


@settings(max_examples=40)
@given(
    st.sampled_from(["llama-3-70b:Q8_0", "gpt-oss-120b:MXFP4", "qwen3-235b-a22b:Q4_K_M"]),
    st.lists(st.integers(4 * GIB, 16 * GIB), min_size=1, max_size=3),
    st.integers(1, 32768),
)
def test_a_layout_fits_every_card_and_loses_no_byte(name, rooms, context):
    shape, job = shape_of(name), Job(context)
    layouts, whole = Layouts(shape, job), Sizer(shape).footprint(job, 1)
    found = layouts.candidates(rooms)
    assert found
    for layout in found:
        sizes = layouts.gpu_sizes(layouts.cpu_layers(layout), layout.cpu_moe)
        in_ram = layouts.in_ram(layout).stored_bytes - shape.lookup.bytes
        assert sum(sizes) + in_ram == whole.weights + whole.kv
        for room, count in zip(rooms, layout.split or [layout.gpu_layers], strict=True):
            assert sum(sizes[:count]) + whole.buffers <= room
            del sizes[:count]
        assert not sizes


def test_this_machines_ram_is_measured_once(monkeypatch, tmp_path):
    assert 1e7 < measure_ram_bandwidth(2) < 2e12
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    rates = [41e9]
    monkeypatch.setattr(host_memory, "measure_ram_bandwidth", lambda threads: rates.pop())
    assert host_memory.this_host(GIB, 5e9) == Host(GIB, 5e9) and rates
    assert host_memory.this_host(GIB) == host_memory.this_host(GIB) == Host(GIB, 41e9)


def test_the_warning_before_a_load_offers_the_placement(monkeypatch):
    monkeypatch.setattr(LlamaPlugin, "runs_on_cpu", lambda *_: False)
    monkeypatch.setattr(fit_check, "this_host", lambda _: HOST)

    def check(**settings):
        load = Load("gpt-oss-120b:MXFP4", **settings)
        fit_check.check_room(load, None, (gpu(),), lambda *_: Choice("llamacpp", ""))

    with pytest.raises(
        NoRoom, match=r"in RAM it would run at ~\d+ tok/s: --gpu-layers 37 --cpu-moe"
    ) as caught:
        check()
    # 7 of the card's 24 GiB are in use.
    assert caught.value.layout.cpu_moe > predicted("gpt-oss-120b:MXFP4", "RTX 4090").offload.cpu_moe
    check(cpu_moe=caught.value.layout.cpu_moe)


def test_the_warning_before_a_load_counts_the_draft_model(monkeypatch):
    monkeypatch.setattr(LlamaPlugin, "runs_on_cpu", lambda *_: False)

    def check(draft):
        load = Load("llama-3-8b:Q8_0", draft=draft)
        fit_check.check_room(load, None, (gpu(),), lambda *_: Choice("llamacpp", ""))

    check("ngram")
    check("llama-3-8b:Q4_0")
    with pytest.raises(NoRoom, match=r"its draft model it takes .*weights 21\.4.*would fit without --draft"):
        check("llama-3-8b:F16")


async def test_the_dialog_loads_with_the_placement():
    scene, layout = Scene(), RamLayout(37, 24)
    scene.emit(ev.Failed, "It will not fit.", True, True, no_room=True, fitting_layout=layout)
    async with dashboard(scene).run_test() as pilot:
        assert "part of it in RAM" in await screen_text(pilot)
        await pilot.press("enter")
    assert scene.calls == [("load_unchecked", None, layout)]


@pytest.mark.parametrize(("layers", "side"), [(30, "RAM's bandwidth binds"), (1, "The GPU binds")])
def test_the_verdict_names_the_side_that_binds(layers, side):
    whole, moved = model(shape=shape_of("gpt-oss-120b:MXFP4")), tuple(range(layers))
    cpu = Placement(CPU, "CPU", (), False, Roofs(measured=Rates(50e9, 1e12)), only_experts=moved)
    info = replace(whole, placements=(cpu, replace(whole.placements[0], without_experts=moved)))
    run = Scene(info).run(100, 25.0)
    assert f"The experts of {layers} of 36 layers are on the CPU" in advice(run, run.decode)
    assert side in advice(run, run.decode)
