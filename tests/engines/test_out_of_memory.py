"""Running out of memory: the sizes, what would fit, and torch's peak beside the sampled one."""

import csv
import json
import resource
import signal
import sys

import pytest
from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load
from gputop_llm.core.fit.footprint import Job, Sizer
from gputop_llm.core.model import CPU
from gputop_llm.core.sweep import Cell
from gputop_llm.engines.free_memory import free_slice_memory
from gputop_llm.engines.process import out_of_memory
from gputop_llm.engines.process.failures import (
    KILLED,
    OUT_OF_RAM,
    OUT_OF_VRAM,
    explain_exception,
    explain_exit,
)
from gputop_llm.reports.bench import bench_file, bench_json, bench_text
from gputop_llm.reports.run_json import run_json
from gputop_llm.reports.run_text import run_text
from tests.scenes import GIB, LLAMA_8B, BenchScene, Scene, gpu, model
from tests.support import answer, cli, cli_json, loaded, run, variant

NO_VRAM = ev.Failed(0, OUT_OF_VRAM, fatal=True, out_of_vram=True)
ON_CPU = model(placements=(replace(model().placements[0], device=CPU),), context=8192)


@pytest.fixture
def explained(monkeypatch):
    def explain(free_gib, failure=NO_VRAM, info=None, cell=None, log="", **load):
        monkeypatch.setattr(out_of_memory, "_free_memory", lambda *_: [int(n * GIB) for n in free_gib])
        return out_of_memory.with_sizes(failure, Load("llama-3-8b", **load), info, cell, log)

    return explain


def test_a_cell_is_sized_with_its_batch_and_what_is_named_is_the_most_that_fits(explained):
    failure = explained([12], info=model(), cell=Cell(4000, 96, batch=32))
    assert (
        "a context of 4,096 and a batch of 32 it takes ~21.3 GiB (weights 4.3, KV cache 16.0)"
        in failure.message
    )
    assert failure.message.endswith(
        "12.0 GiB of VRAM is free. A context of 1,536 should fit, or a batch of 13."
    )

    def fits(context, batch):
        return Sizer(LLAMA_8B).footprint(Job(context, batch), 1).total <= 12 * GIB

    assert [fits(1536, 32), fits(1792, 32), fits(4096, 13), fits(4096, 14)] == [True, False, True, False]
    assert failure.fitting_context == 1536 and not failure.no_room and not failure.bad_input


@pytest.mark.parametrize(
    ("free_gib", "options", "ending"),
    [
        ([80], {}, "the estimate is low or another process took memory meanwhile."),
        ([8], {}, "No context would fit. `gputop-llm fit` shows what does."),
        ([], {}, "KV cache 0.5) in all."),
        ([8], {"gpu_layers": 20, "log": "llama_model_load: using device CUDA0"}, "KV cache 0.5) in all."),
    ],
)
def test_no_context_is_named_unless_the_estimate_supports_it(explained, free_gib, options, ending):
    failure = explained(free_gib, **options)
    assert failure.message.endswith(ending) and failure.fitting_context is None


def test_a_draft_model_adds_its_weights_and_a_cache_at_16_bits(explained):
    failure = explained([10], info=model(context=8192), kv="q8", draft="llama-3-8b:Q4_K_M")
    assert "8,192 and its draft model it takes" in failure.message
    assert "(weights 8.6, KV cache 1.5)" in failure.message and failure.fitting_context < 8192


def test_ram_is_sized_only_for_a_model_on_the_cpu_and_a_kill_only_if_it_did_not_fit(explained):
    no_ram, killed = ev.Failed(0, OUT_OF_RAM), ev.Failed(0, KILLED)
    assert explained([5.5], no_ram, model()) == no_ram and explained([64], killed, ON_CPU) == killed
    assert "5.5 GiB of RAM is free. A context of" in explained([5.5], killed, ON_CPU).message
    assert "GiB of RAM is free" in explained([5.5], no_ram, log="llama_model_loader: loaded").message


def test_what_counts_as_running_out_of_memory():
    under_mig = 'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":995, please report'
    assert explain_exception(RuntimeError(under_mig)) == OUT_OF_VRAM
    assert explain_exit(-signal.SIGABRT, "terminate called ... 'std::bad_alloc'") == OUT_OF_RAM


def test_under_mig_the_room_is_that_of_the_slice_in_use(monkeypatch):
    slices = (gpu(uuid=f"MIG-{n}", mig_slice=n, memory_total_bytes=(10 + n) * GIB) for n in range(2))
    gpus = (gpu(mig_enabled=True), *slices)
    assert free_slice_memory(gpus) == [] and free_slice_memory(gpus[:2]) == [3 * GIB]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1")
    assert free_slice_memory(gpus) == [4 * GIB]


def test_a_failed_load_gives_both_peaks_of_the_gpu_that_filled():
    scene = Scene(gpus=[gpu(0), gpu(1)])
    scene.emit(ev.LoadStarted, "large")
    for used in (7, 23, 7):
        scene.gpus = (gpu(0), gpu(1, memory_used_bytes=used * GIB))
        scene.sample()
    scene.emit(ev.Failed, "Out. Log: /a/b", fatal=True, out_of_vram=True, torch_peak_bytes=15 * GIB)
    assert scene.snapshot().failure.message == (
        "Out. Peak VRAM: 23.0 GiB of 24.0 GiB sampled, for all processes; "
        "at least 15.0 GiB held by torch, by its own count. Log: /a/b"
    )


@pytest.mark.parametrize("peak", [5 * GIB, None])
def test_torchs_peak_stands_beside_the_sampled_one_and_is_never_zero(capsys, peak):
    scene = Scene(model())
    scene.start()
    scene.decode(100, 100)
    scene.emit(ev.RunEnded, "length", torch_peak_bytes=peak)
    snapshot = scene.snapshot()
    result = run_json(snapshot, snapshot.run, False, False)
    assert (result["peak_memory_bytes"], result["torch_peak_bytes"]) == (6 * GIB, peak)
    print(run_text(snapshot.run, False, (), 200), file=sys.stderr)
    assert (
        "6.0 GiB sampled; 5.0 GiB held by torch" if peak else "6.0 GiB sampled\n"
    ) in capsys.readouterr().err

    bench = BenchScene([Cell()]).cell()
    bench.emit(ev.CellEnded, peak)
    finished = bench.finish().snapshot()
    assert bench_json(finished)["rows"][0]["torch_peak_bytes"] == peak
    assert ("5.37 GB" in bench_text(finished)) == bool(peak)
    (row,) = csv.DictReader(bench_file(finished, ".csv").splitlines())
    assert row["torch_peak_bytes"] == str(peak or "")


@pytest.mark.slow
def test_a_load_that_fails_names_a_context_that_fits(toy, cuda, tmp_path):
    cuda.setenv("STANDIN_GPUS", "garbled")  # a card of 8 GiB
    vast = variant(toy(), tmp_path / "vast", max_position_embeddings=2**24)
    error = run(vast, "--context", 2**24, status=1)["error"]
    assert (
        error.startswith(OUT_OF_VRAM) and "(weights 0.0, KV cache 8.0), and 7.0 GiB of VRAM is free" in error
    )
    assert "A context of 13,0" in error and "of 8.0 GiB sampled" in error


@pytest.mark.slow
def test_a_worker_that_cpp_exits_is_explained_too(toy, cuda, tmp_path):
    cuda.setenv("STANDIN_FAULT", str(tmp_path / "fault"))
    with loaded(toy()) as session:
        (tmp_path / "fault").write_text("exit")
        message = answer(session, "Hello").failure.message
    assert "With a context of 512 it takes" in message and "held by torch" in message


@pytest.mark.slow
def test_a_bench_cell_that_fails_counts_its_batch(toy, cuda):
    cuda.setenv("STANDIN_GPUS", "garbled")
    cuda.setenv("STANDIN_GPU_MIB", "100")
    cells = ["--prompt-tokens", 1000, "--gen-tokens", 2, "--batch", 256, "--gpu-split", 1]
    (row,) = cli_json("bench", toy(), *cells, "--measure-roofs", "never", status=1)["rows"]
    assert "a context of 1,002 and a batch of 256" in row["error"] and "held by torch" in row["error"]


@pytest.mark.slow
def test_llama_cpp_is_explained_too_and_has_no_torch_peak(smol):
    def refuse_vast_allocations():
        resource.setrlimit(resource.RLIMIT_AS, (32 * GIB, 32 * GIB))

    cells = ["--prompt-tokens", 8000, "--gen-tokens", 2, "--batch", 256, "--measure-roofs", "never"]
    done = cli("bench", smol, *cells, "--json", preexec_fn=refuse_vast_allocations)
    (row,) = json.loads(done.stdout)["rows"]
    assert row["error"].startswith(OUT_OF_RAM) and row["torch_peak_bytes"] is None
    assert "a batch of 256 it takes" in row["error"] and "KV cache 45.0" in row["error"]
