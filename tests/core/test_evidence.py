"""The ranking of evidence, ties, gains and the causes of a starved CPU. No figure here is a measurement."""

import pytest
from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.folds.gains import batch_gain, fewer_bits_gain, half_context_gain
from gputop_llm.core.model import CPU, Rates, RoofConditions, Roofs, StepProbe
from gputop_llm.core.roofline.evidence import best_verdict
from gputop_llm.core.roofline.verdict import Roofline, from_counting, from_fractions
from gputop_llm.reports.run_json import run_json
from gputop_llm.reports.run_text import run_text
from gputop_llm.reports.words.advice import above_roof, advice, causes
from gputop_llm.tui.panels import draw_verdict
from tests.scenes import HOST, Scene, gpu, model, shape_of

QUIET = Roofs(measured=Rates(100e9, 2e12), conditions=RoofConditions("test"))
DISTURBED = replace(QUIET, conditions=RoofConditions("test", disturbed=True))
FLAT = StepProbe(0.2, 0.24, 0.32, 0.1)
STEEP = StepProbe(0.2, 0.4, 0.7, 0.19)


def on_cpu(probe=None, roofs=QUIET, **changes):
    """A step reads 15 GB, so 5 tok/s is 75% of the bandwidth."""
    info = model(shape=shape_of("Llama 3 8B", "F16"))
    place = replace(info.placements[0], device=CPU, roofs=roofs)
    return replace(info, **{"placements": (place,), "probe": probe, "threads": 1, "cores": 2} | changes)


def on_gpu(roofs):
    info = model()
    return replace(info, placements=(replace(info.placements[0], roofs=roofs),))


def finished(info, tok_s=5.0, core_wait=None, gpus=(), host=HOST, count=20, tokens=8):
    scene = Scene(info, gpus)
    scene.host = host
    scene.start(tokens=tokens)
    scene.decode(count, tok_s)
    scene.emit(ev.RunEnded, "length", core_wait=core_wait)
    return scene


def run_of(*arguments, **options):
    return finished(*arguments, **options).snapshot().run


def text(run):
    return " ".join(run_text(run, True, (), 200).split())


def test_the_probe_outranks_counting_and_the_label_says_so():
    assert "MEMORY-BOUND (counted, measured roofs)" in text(run_of(on_cpu()))
    assert "MEMORY-BOUND (probed, measured roofs)" in text(run_of(on_cpu(FLAT)))
    run = run_of(on_cpu(STEEP))
    assert "COMPUTE-BOUND (probed" in text(run) and "counting alone says memory" in text(run)
    assert run.decode.verdict.ceiling_fraction == pytest.approx(0.75, abs=0.01)


def test_a_probe_that_is_asked_for_sets_the_label_of_that_run_and_of_later_ones():
    def probed(core_wait):
        scene = finished(on_cpu(), core_wait=core_wait)
        scene.emit(ev.ProbeStarted)
        for tokens in (1, 2, 4):
            scene.emit(ev.ProbeStep, tokens, 0.2 * tokens)
        scene.emit(ev.ProbeEnded)
        return scene

    scene = probed(0.0)
    snapshot = scene.snapshot()
    result = run_json(snapshot, snapshot.run, False, False)
    assert (result["decode"]["bound"], result["decode"]["overruled"]) == ("compute", "memory")
    assert result["probe"]["contradicts"] is False and snapshot.runs[-1] == snapshot.run
    assert scene.run(20, 5.0, tokens=8).decode.verdict.bound == "compute"
    assert probed(0.5).snapshot().run.decode.verdict.evidence == "counted"


@pytest.mark.parametrize(
    ("arithmetic_s", "two_s", "bound", "tied_with", "words"),
    [
        (0.07, 0.40, "memory", None, "supports the label memory-bound. A pass of several tokens may run"),
        (0.12, 0.24, "memory", None, "takes 120 ms and its reads 150 ms, which supports the label memory"),
        (0.12, 0.40, "compute", "memory", "too close to call"),
        (0.18, 0.24, "memory", "compute", "too close to call"),
        (0.18, 0.40, "compute", None, "supports the label compute-bound."),
        (0.24, 0.24, "compute", None, "supports the label compute-bound. A pass of several tokens may run"),
    ],
)
def test_the_kernels_own_pace_decides_and_the_second_token_only_when_it_is_close(
    arithmetic_s, two_s, bound, tied_with, words
):
    scene = finished(on_cpu(replace(FLAT, arithmetic_s=arithmetic_s)))
    scene.emit(ev.ProbeStarted)
    scene.emit(ev.ProbeStep, 1, 0.2)
    scene.emit(ev.ProbeStep, 2, two_s)
    scene.emit(ev.ProbeEnded)
    snapshot = scene.snapshot()
    result = run_json(snapshot, snapshot.run, False, False)
    assert (result["decode"]["bound"], result["decode"]["tied_with"]) == (bound, tied_with)
    assert result["probe"]["contradicts"] is False and words in result["probe"]["conclusion"]
    assert f"arithmetic is {arithmetic_s / 0.2:.0%} of a step" in text(snapshot.run)


def test_a_step_far_longer_than_its_reads_and_its_arithmetic_is_overhead_bound():
    assert run_of(on_cpu(replace(STEEP, arithmetic_s=0.2)), 1.0).decode.verdict.bound == "overhead"


def test_a_probe_of_an_empty_context_does_not_judge_a_long_one():
    run = run_of(on_cpu(STEEP, context=131_072), 2.0, tokens=100_000)
    assert (run.decode.verdict.bound, run.decode.verdict.evidence) == ("memory", "counted")


def test_gains_come_from_the_probe():
    run = run_of(on_cpu(FLAT))
    assert (fewer_bits_gain(run, run.decode), batch_gain(run)) == pytest.approx((2, 2.5), rel=0.01)
    assert "Q4_0 weights (~2.0x), --draft or a batch of 4 (~2.5x in total)" in advice(run, run.decode)
    run = run_of(on_cpu(STEEP))
    assert "~" not in advice(run, run.decode)


def test_the_context_costs_what_the_probe_leaves_unexplained():
    run = run_of(on_cpu(FLAT, context=65_536), 1 / 0.36, tokens=20_000)
    assert half_context_gain(run) == pytest.approx(0.36 / 0.28, rel=0.01)
    assert batch_gain(run) == pytest.approx(4 * 0.36 / (0.32 + 4 * 0.16), rel=0.01)
    assert advice(run, run.decode).startswith("Attending to the context takes 44% of each step")
    # A slow run with next to no context is not blamed on it.
    assert half_context_gain(run_of(on_cpu(FLAT), 1 / 0.36)) < 1.01


@pytest.mark.parametrize(("probe", "core_wait"), [(None, 0.0), (FLAT, 0.5)], ids=["no probe", "starved"])
def test_a_cpu_gets_no_figure_for_a_gain_without_evidence(probe, core_wait):
    snapshot = finished(on_cpu(probe), core_wait=core_wait).snapshot()
    assert set(run_json(snapshot, snapshot.run, False, False)["gains"].values()) == {None}


@pytest.mark.parametrize(
    ("memory", "compute", "bound", "tie"),
    [
        (0.18, 0.17, "memory", ("memory", "compute")),
        (0.17, 0.18, "compute", ("memory", "compute")),
        (0.17, 0.25, "compute", None),
        (0.30, 0.17, "memory", None),
        (0.24, 0.01, "overhead", ("memory", "overhead")),
        (0.26, 0.01, "memory", ("memory", "overhead")),
        (0.20, 0.01, "overhead", None),
    ],
)
def test_a_near_tie_does_not_flip(memory, compute, bound, tie):
    verdict = from_fractions("counted", memory, compute)
    assert (verdict.bound, verdict.tie, verdict.ceiling_fraction) == (bound, tie, max(memory, compute))


def test_a_tie_is_shown_as_one():
    counted = [on_cpu(roofs=Roofs(measured=Rates(420e9, compute))) for compute in (440e9, 400e9)]
    behind = []
    for info in (*counted, on_cpu(StepProbe(0.2, 0.365, 0.5))):
        snapshot = finished(info).snapshot()
        assert "MEMORY/COMPUTE TIE" in text(snapshot.run) and "too close to call" in text(snapshot.run)
        assert "MEMORY/COMPUTE TIE" in draw_verdict.decode(snapshot, 76, 6).title.plain
        behind.append(run_json(snapshot, snapshot.run, False, False)["decode"]["tied_with"])
    assert behind == ["compute", "memory", "compute"]


def test_disturbed_roofs_are_marked_and_rank_below_counters():
    run = run_of(on_cpu(roofs=DISTURBED), 8.0)
    assert "(counted, disturbed roofs)" in text(run) and run.decode.verdict.ceiling_fraction > 1.19
    assert "other work lowered it" in above_roof(run, run.decode)
    counters = [gpu(sm_pct=90, dram_pct=10, tensor_pct=80)]
    evidence = [
        run_of(on_gpu(roofs), 15, gpus=counters).decode.verdict.evidence for roofs in (QUIET, DISTURBED)
    ]
    assert evidence == ["counted", "counters"]


def test_the_memory_controller_gives_only_a_hint_and_only_when_nothing_else_does():
    def reading(**changes):
        return [
            gpu(**{"memory_busy_pct": 80, "memory_clock_mhz": 900, "memory_clock_max_mhz": 900} | changes)
        ]

    snapshot = finished(on_gpu(Roofs()), gpus=reading()).snapshot()
    decode = run_json(snapshot, snapshot.run, False, False)["decode"]
    assert (decode["bound"], decode["evidence"]) == ("memory", "hint")
    assert decode["ceiling_fraction"] is decode["memory_fraction"] is decode["counters"] is None
    assert "~MEMORY-BOUND (a hint" in text(snapshot.run)
    assert run_of(on_gpu(Roofs()), gpus=reading(memory_clock_mhz=100)).decode.verdict.bound == "unknown"
    assert run_of(on_gpu(QUIET), gpus=reading()).decode.verdict.evidence == "counted"


def test_a_batch_of_a_probed_model_is_compute_bound_once_its_step_has_doubled():
    def bound(probe, batch):
        demand = Roofline(on_cpu(probe)).decode(8, 1, batch)
        return best_verdict(demand, 0.4, from_counting(None, None), "unknown").bound

    doubling = StepProbe(0.2, 0.26, 0.42)
    assert [bound(doubling, 2), bound(doubling, 4), bound(FLAT, 4)] == ["memory", "compute", "memory"]


ALONE = replace(HOST, cores=2, cpu_pct=100.0, worker_cpu_pct=190.0)
CROWDED = replace(ALONE, worker_cpu_pct=60.0)


@pytest.mark.parametrize(
    ("threads", "host", "core_wait", "expected"),
    [
        (1, CROWDED, 0.6, ["other_process"]),
        (1, CROWDED, 0.02, []),
        (8, ALONE, 0.8, ["threads"]),
        (8, ALONE, None, ["threads"]),
        (8, CROWDED, 0.9, ["threads", "other_process"]),
        (2, ALONE, 0.2, ["threads"]),
        (2, ALONE, 0.02, []),
        (2, CROWDED, 0.6, ["other_process"]),
    ],
)
def test_a_starved_cpu_names_the_true_cause(threads, host, core_wait, expected):
    run = run_of(on_cpu(threads=threads), 0.5, core_wait, host=host, count=4)
    assert [cause.kind for cause in causes(run, run.decode)] == expected
    assert run.decode.verdict.bound == "overhead"
    assert ("Fixed costs per step" in text(run)) == (not expected)


def test_contention_is_seen_in_a_run_too_brief_for_the_sensors():
    run = run_of(on_cpu(), 50, 0.6, count=3)
    assert advice(run, run.decode).startswith("Other work left the model 40% of its CPU time")


def with_experts(share, probe):
    """Four fifths of a layer's bytes, in a step, are routed experts."""
    info = on_cpu(probe)
    layers = tuple(
        replace(layer, routed=replace(layer.dense, bytes=round(4 * layer.dense.bytes / share)))
        for layer in info.shape.layers
    )
    return replace(info, shape=replace(info.shape, layers=layers, expert_share=share))


def test_a_second_token_that_reads_other_experts_is_not_taken_for_arithmetic():
    def verdict(share, two_s):
        return run_of(with_experts(share, StepProbe(1, two_s)), tok_s=1).decode.verdict

    assert Roofline(with_experts(0.25, FLAT)).reads(2) == pytest.approx(1.59, abs=0.01)
    assert (verdict(0.25, 1.75).bound, verdict(0.25, 1.75).tie) == ("memory", None)
    assert verdict(0.25, 1.95).tie == ("memory", "compute")
    assert (verdict(0.25, 2.05).bound, verdict(0.25, 2.05).evidence) == ("compute", "probe")
    assert (verdict(0.01, 2.05).bound, verdict(0.01, 2.05).evidence) == ("memory", "counted")


def test_whole_layers_of_experts_in_ram_are_pointed_to_cpu_moe():
    info = with_experts(0.25, None)
    in_ram = replace(info.placements[0], layers=tuple(range(8)), head=False)
    placements = (in_ram, replace(model().placements[0], layers=tuple(range(8, 32))))
    for shape, is_advised in ((info.shape, True), (on_cpu().shape, False)):
        run = run_of(replace(info, shape=shape, placements=placements))
        assert ("--cpu-moe" in advice(run, run.decode)) == is_advised
