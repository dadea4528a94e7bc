import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from benchmarks import published_verdicts
from gputop_llm.core import events as ev
from gputop_llm.core.folds.memory import memory_use
from gputop_llm.core.model import CPU, Placement, Rates, Roofs
from gputop_llm.core.readings import GpuProcess
from gputop_llm.core.roofline.verdict import Roofline, from_counting
from gputop_llm.core.shape import Attention, Layer, ModelShape, Weights
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.formats.folder_shape import folder_shape
from gputop_llm.reports.run_json import run_json
from gputop_llm.reports.words.advice import above_roof, advice, causes
from gputop_llm.reports.words.explain import explain
from gputop_llm.reports.words.probe import read_probe
from gputop_llm.tui.look import spans
from gputop_llm.tui.panels import draw_analysis, draw_charts, draw_devices, draw_runs, draw_verdict
from tests.scenes import GIB, HOST, PID, Scene, gpu, model


def with_roofs(roofs):
    info = model()
    return replace(info, placements=(replace(info.placements[0], roofs=roofs),))


def split(second_device="GPU-1", second_roofs=None, **changes):
    whole = model().placements[0]
    first = replace(whole, layers=tuple(range(24)), head=False)
    second = replace(
        whole, device=second_device, layers=tuple(range(24, 32)), roofs=second_roofs or whole.roofs
    )
    return model(placements=(first, second), **changes)


def kinds(run):
    return [cause.kind for cause in causes(run, run.decode)]


def test_decode_is_memory_bound_and_a_long_prefill_compute_bound():
    run = Scene(model()).run(400, 128.0, tokens=1024, seconds=0.12)
    step_bytes = 4_617_396_224 + 131_072 * (1024 + 401 / 2)
    assert (run.decode.verdict.bound, run.prefill.verdict.bound) == ("memory", "compute")
    assert run.decode.verdict.ceiling_fraction == pytest.approx(step_bytes * 128 / 1008e9)
    assert run.decode.ceiling_tok_s == pytest.approx(1008e9 / step_bytes)
    assert kinds(run) == []


def test_a_short_prefill_on_an_rtx_4090_is_memory_bound():
    assert Scene(model()).run(tokens=12, seconds=0.009).prefill.verdict.bound == "memory"


def test_a_batch_of_512_is_compute_bound_at_short_context_but_not_at_long():
    roofline = Roofline(model())
    assert from_counting(roofline.decode(32, batch=512), 0.06).bound == "compute"
    assert from_counting(roofline.decode(4096, batch=512), 0.4).bound == "memory"


def test_a_135m_model_at_500_tokens_a_second_on_an_h100_is_overhead_bound(smol):
    run = Scene(model("H100 SXM", folder_shape(ModelFolder(smol)))).run(400, 500.0, tokens=30)
    assert run.decode.verdict.bound == "overhead"
    assert "a batch of 4 (up to ~4.0x in total)" in advice(run, run.decode)


def test_a_fraction_above_one_is_kept_and_explained():
    run = Scene(model()).run(100, 400.0)
    assert run.decode.verdict.ceiling_fraction > 1.8
    assert "cache" in above_roof(run, run.decode)


def test_a_layer_split_has_one_gpus_roof_and_tensor_parallelism_has_both():
    assert Roofline(split()).decode(10).bandwidth_roof == pytest.approx(1008e9)
    half = replace(model().placements[0], share=0.5)
    parallel = model(placements=(half, replace(half, device="GPU-1")), tensor_parallel=True)
    assert Roofline(parallel).decode(10).bandwidth_roof == pytest.approx(2016e9)


def test_a_given_roof_beats_a_measured_one_which_beats_the_nominal():
    demand = Roofline(with_roofs(Roofs(Rates(1e12, 1e14), Rates(9e11, 9e13), Rates(None, 5e13)))).decode(10)
    assert (demand.bandwidth_roof, demand.compute_roof) == pytest.approx((9e11, 5e13))
    assert demand.roofs == "given+measured"


def test_with_only_a_bandwidth_decode_is_judged_and_prefill_is_not():
    run = Scene(with_roofs(Roofs(Rates(1008e9)))).run()
    assert (run.decode.verdict.bound, run.prefill.verdict.bound) == ("memory", "unknown")
    assert run.prefill.verdict.ceiling_fraction is None


def test_without_roofs_counters_decide_and_busy_never_does():
    assert Scene(with_roofs(Roofs()), [gpu(busy_pct=100)]).run().decode.verdict.bound == "unknown"
    verdict = Scene(with_roofs(Roofs()), [gpu(sm_pct=80, dram_pct=70, tensor_pct=2)]).run().decode.verdict
    assert (verdict.bound, verdict.evidence, verdict.ceiling_fraction) == ("memory", "counters", 0.7)


def test_counters_that_disagree_with_counting_are_shown():
    run = Scene(model(), [gpu(sm_pct=90, dram_pct=10, tensor_pct=80)]).run()
    assert run.decode.verdict.bound == "memory"
    assert "compute-bound, DISAGREES" in dict(explain(run)[0][1])["counters"]


def test_counters_judge_other_peoples_work_but_not_an_idle_gpu():
    scene = Scene(
        None, [gpu(sm_pct=90, dram_pct=10, tensor_pct=80), gpu(1, sm_pct=0, dram_pct=0, tensor_pct=0)]
    )
    assert scene.snapshot().gpu_bounds == {"0": "compute", "1": "unknown"}


def test_the_live_label_does_not_flicker_at_a_threshold():
    scene, labels, raw = Scene(model()), [], set()
    scene.start(tokens=8)
    for turn in range(30):
        scene.decode(*((15, 55.5) if turn == 0 else (30, 53.5) if turn % 2 else (30, 55.5)))
        decode = scene.snapshot().run.decode
        labels.append(decode.verdict.bound)
        raw.add(from_counting(decode.demand, decode.seconds).bound)
    assert raw == {"memory", "overhead"}
    assert len(set(labels) - {"unknown"}) == 1
    scene.decode(200, 20)
    assert scene.snapshot().run.decode.verdict.bound == "overhead"


def test_throttling_is_named_only_when_it_lasts():
    run = Scene(model(), [gpu(throttle=("heat",))]).run()
    assert advice(run, run.decode).startswith("The GPU is throttled to 75% of its clock (heat)")
    scene = Scene(model(), [gpu(throttle=("heat",))])
    scene.start()
    scene.decode(130, 128)
    scene.gpus = (gpu(),)
    scene.decode(400, 128)
    assert kinds(scene.snapshot().run) == []


def test_a_power_cap_leads_only_where_the_clock_matters():
    run = Scene(model(), [gpu(throttle=("power cap",))]).run(tokens=8000, seconds=1.2)
    assert kinds(run) == ["throttle"] and advice(run, run.decode).startswith("Each token reads")
    assert advice(run, run.prefill).endswith("a higher power limit could give ~1.3x.")


def test_layers_on_the_cpu():
    run = Scene(split(CPU, Roofs(measured=Rates(50e9, 1e12)))).run(100, 25.0)
    assert run.decode.verdict.bound == "memory"
    assert advice(run, run.decode).startswith(
        "8 of 32 layers are on the CPU: fitting all on the GPU would give ~"
    )


@pytest.mark.parametrize(
    ("pids", "expected"),
    [([PID], []), ([PID, 7], ["other_process"]), ([999_999], []), ([999_999, 7], ["other_process"])],
    ids=["alone", "shared", "alone in a container", "shared in a container"],
)
def test_another_process(pids, expected):
    processes = (
        *(GpuProcess(pid, None, None, GIB) for pid in pids),
        GpuProcess(1, "Xorg", None, 1, graphics=True),
    )
    assert kinds(Scene(model(), [gpu(processes=processes)]).run()) == expected


def test_a_saturated_host_thread_needs_an_idle_gpu_too():
    assert kinds(Scene(model(), [gpu(busy_pct=40)]).run(200, 40.0)) == ["host_thread"]
    assert kinds(Scene(model(), [gpu(busy_pct=98)]).run(200, 40.0)) == []


def test_kv_reads_outgrowing_the_weights():
    run = Scene(model(context=131_072)).run(100, 60.0, tokens=60_000, seconds=20)
    assert advice(run, run.decode).startswith(
        "Each token reads more KV cache (7.87 GB) than weights (4.62 GB)"
    )


def test_a_layer_split_leaves_gpus_waiting():
    run = Scene(split(), [gpu(busy_pct=70), gpu(1, busy_pct=27)]).run()
    assert kinds(run) == ["layer_split"]
    assert run.decode.conditions.power_w == 600


def test_energy_covers_generation_only_and_is_missing_without_a_sensor():
    scene = Scene(model(), [gpu(power_w=20.0)])
    scene.wait(10)
    scene.gpus = (gpu(power_w=320.0),)
    decode = scene.run().decode
    assert (decode.joules_per_token, decode.tok_s_per_watt) == pytest.approx((2.5, 0.4))
    assert decode.conditions.power_source == "power samples"
    assert Scene(model(), [gpu(power_w=None)]).run().decode.joules_per_token is None


def test_the_energy_counter_is_preferred_and_a_reset_is_dropped():
    scene = Scene(model())
    scene.start(seconds=0.001)
    for joules in (1000, 1100, 1200, 5, 105, 205):
        scene.gpus = (gpu(energy_j=joules),)
        scene.decode(64, 128)
    conditions = scene.snapshot().run.decode.conditions
    assert (conditions.power_w, conditions.power_source) == (pytest.approx(200), "energy counter")


def test_memory_is_split_into_parts_that_add_up():
    scene = Scene(model())
    scene.run(99, tokens=900)
    (use,) = memory_use(scene.snapshot())
    assert (use.weights, use.kv_used, use.kv_reserved) == (4_617_396_224, 1000 * 131_072, 7192 * 131_072)
    assert (use.ours_other, use.others, use.free) == (6 * GIB - use.weights - 8192 * 131_072, GIB, 17 * GIB)


def probe(times, bound):
    return read_probe(
        tuple(ev.ProbeStep(0, 2**power, seconds) for power, seconds in enumerate(times)), model(), bound
    )


def test_the_probe_finds_the_bend_and_says_when_it_contradicts():
    flat = [0.008] * 6 + [0.012, 0.020, 0.040]
    result = probe(flat, "memory")
    assert (result.bend, result.contradicts) == (pytest.approx(96), False)
    assert result.predicted_bend == pytest.approx(2 * 4.62e9 / 1008e9 * 330.3e12 / 13.96e9, rel=0.05)
    assert probe(flat, "compute").contradicts
    rising = probe([0.008, 0.016, 0.032], "memory")
    assert rising.contradicts and "CONTRADICTS the label memory-bound" in rising.conclusion
    assert probe([0.008, 0.016, 0.032], "compute").contradicts is False
    assert probe(flat, "unknown").contradicts is None


def test_one_slow_probe_step_is_not_a_bend():
    assert probe([0.008, 0.008, 0.03, 0.008, 0.008], "memory").bend is None


def test_the_published_rows_script_lists_each_exception(tmp_path, capsys):
    table = tmp_path / "made-up.csv"
    rows = [
        "RTX 4090,1,Llama 3 8B,Q4_K_M,tg,512,130",
        "RTX 4090,1,Llama 3 8B,F16,pp,512,500",
        "M1,1,Llama 3 8B,F16,tg,512,oom",
    ]
    table.write_text("\n".join(["gpu,count,model,quant,test,tokens,tok_s", *rows]))
    published_verdicts.main(table)
    assert capsys.readouterr().out.splitlines() == [
        "decode: 1 rows, 1 memory",
        "prefill: 1 rows, 1 overhead",
        "  RTX 4090, Llama 3 8B F16, 512 tokens: overhead (memory 1%, compute 2%)",
    ]


count = st.sampled_from([0, 1, 7, 10**6, 2**48])
rate = st.sampled_from([None, 0.0, -1.0, 1.0, 1e12, 1e18, float("nan"), float("inf")])
reading = st.sampled_from([None, 0, 0.001, 50, 100, 1e9])
weights = st.builds(Weights, count, count, count)
layers = st.builds(
    Layer, weights, weights, st.none() | st.builds(Attention, count, count, st.none() | st.just(5))
)
shapes = st.none() | st.builds(
    ModelShape, st.just("odd"), st.tuples(layers, layers), weights, weights, st.sampled_from([0.0, 0.1, 1.0])
)
rates = st.builds(Rates, rate, rate)
FIELDS = (
    "busy_pct",
    "sm_pct",
    "dram_pct",
    "tensor_pct",
    "power_w",
    "energy_j",
    "memory_total_bytes",
    "sm_clock_mhz",
)
DRAWINGS = (
    draw_verdict.header,
    draw_verdict.decode,
    draw_verdict.prefill,
    draw_charts.speed,
    draw_charts.use,
    draw_charts.memory,
    draw_charts.power,
    draw_devices.devices,
    draw_devices.memory,
    draw_devices.device_details,
    draw_runs.runs,
    draw_analysis.roofline,
    draw_analysis.timeline,
    draw_analysis.probe,
    draw_analysis.explanation,
)


@given(
    shapes,
    st.builds(Roofs, rates, rates),
    st.sampled_from([CPU, "GPU-0", "GPU-9"]),
    st.fixed_dictionaries(dict.fromkeys(FIELDS, reading)),
    st.sampled_from([0, 1e-9, 0.3, 3]),
    st.integers(0, 4),
    st.sampled_from([(1, 1), (20, 4), (78, 8)]),
)
def test_nothing_odd_gives_nan_a_crash_or_a_verdict_without_evidence(
    shape, roofs, device, readings, seconds, tokens, size
):
    info = replace(model(), shape=shape, placements=(Placement(device, "odd", (0, 1), True, roofs),))
    scene = Scene(info, [gpu(**readings)])
    scene.host = replace(HOST, cpu_pct=readings["busy_pct"], power_w=readings["power_w"])
    scene.start(seconds=seconds)
    for _ in range(tokens):
        scene.wait(seconds)
        scene.emit(ev.Token, "x")
    scene.emit(ev.RunEnded, "length")
    for power in range(3):
        scene.emit(ev.ProbeStep, 2**power, seconds)
    snapshot = scene.snapshot()
    result = run_json(snapshot, snapshot.run, False, True)
    for device_json in result["devices"]:
        del device_json["roofs"]  # echoed as given
    text = json.dumps(result, allow_nan=False)
    assert " nan" not in text and " inf" not in text
    for phase in (result["prefill"], result["decode"]):
        assert (
            (phase["bound"] == "unknown")
            == (phase["evidence"] is None)
            == (phase["ceiling_fraction"] is None)
        )
    for draw in DRAWINGS:
        assert not any(
            "nan" in text.split() for line in draw(snapshot, *size).lines for text, _ in spans(line)
        )
