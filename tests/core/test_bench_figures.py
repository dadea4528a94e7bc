"""A bench's arithmetic, exports and comparison, on made-up events."""

import csv
import io
import json

import pytest

from gputop_llm.core import events as ev
from gputop_llm.core.readings import GpuProcess
from gputop_llm.core.roofline.work import Part
from gputop_llm.core.sweep import LONG_BASE, SHORT_BASE, Cell, Limits, Pace, default_cells
from gputop_llm.core.trial import Percentiles, Stream, Trial
from gputop_llm.reports.bench import bench_file, bench_json
from gputop_llm.reports.words.bench import conclusion, remarks
from tests.scenes import GIB, LLAMA_8B, PID, BenchScene, gpu, model
from tests.support import cli, cli_json

BATCHES = [Cell(128, 21, batch=batch) for batch in (1, 8, 32, 256)]


def test_a_cells_figures():
    row = bench_json(BenchScene([Cell(400, 201, batch=4)]).cell((1, 1, 1)).finish().snapshot())["rows"][0]
    assert (row["prefill"]["tok_s"], row["prefill"]["tok_s_per_stream"]) == pytest.approx((8000, 2000))
    assert (row["decode"]["tok_s"], row["decode"]["tok_s_per_stream"]) == pytest.approx((500, 125))
    assert (row["ttft_s"], row["time_per_token"]["p99_s"]) == pytest.approx((0.2, 0.008))
    assert row["requests_per_s"] == pytest.approx(4 / 1.8)
    assert (row["decode"]["power_w"], row["decode"]["joules_per_token"]) == pytest.approx((300, 0.6))
    step_bytes = 4_617_396_224 + 4 * 131_072 * 500.5
    assert row["decode"]["memory_fraction"] == pytest.approx(step_bytes / 0.008 / 1008e9)
    assert (row["peak_memory_bytes"], row["warnings"]) == (6 * GIB, [])


def test_a_batched_prefill_reads_the_weights_once_per_chunk_and_computes_every_stream():
    one, four = Part(LLAMA_8B).prefill(100), Part(LLAMA_8B).prefill(100, batch=4)
    assert (four.weight_bytes, four.flops, four.kv_bytes) == (
        one.weight_bytes,
        4 * one.flops,
        4 * one.kv_bytes,
    )


def test_streams_that_overlap_fail_or_come_in_chunks():
    streams = [
        Stream(0, 10, 0, 8, (1, 2, 3), first_count=2),
        Stream(0, 30, 0, 5, (2, 5)),
        Stream(0, 10, 0, 1, (9,), error="cut"),
    ]
    trial = Trial(streams)
    assert (trial.prefill_tok_s, trial.decode_tok_s, trial.requests_per_s) == (20, 10 / 4, 2 / 5)
    assert streams[0].gaps == pytest.approx([1 / 3, 1 / 3])
    assert (trial.goodput(Limits(max_ttft_s=1.5)), trial.goodput(Limits(min_tok_s=99))) == (1 / 5, 0)
    assert Percentiles.of(range(1, 201)) == Percentiles(100.5, 190, 198, 200)


def test_one_token_has_no_decode_rate_and_one_repeat_no_spread():
    row = bench_json(BenchScene([Cell(8, 1)], repeats=1).cell((1,)).finish().snapshot())["rows"][0]
    assert (row["decode"]["tok_s"], row["prefill"]["tok_s_stdev"], row["error"]) == (None, None, None)


@pytest.mark.parametrize(
    ("limits", "largest"), [(Limits(0.2), 8), (Limits(None, 100), 32), (Limits(0.001), None)]
)
def test_the_turning_point_and_the_largest_batch_within_limits(limits, largest):
    bench = BenchScene(BATCHES, limits).finish().snapshot()
    (curve,) = bench_json(bench)["curves"]
    assert (curve["compute_bound_from_batch"], curve["largest_batch"]) == (256, largest)
    assert (f"is batch {largest}." if largest else "not even batch 1") in conclusion(bench)[0]


def test_disturbed_and_short_cells_are_flagged():
    scene = BenchScene([Cell(8, 201, depth=n) for n in range(4)])
    scene.gpus = (gpu(throttle=("heat",)),)
    scene.cell()
    scene.gpus = (gpu(processes=(GpuProcess(PID, "a", "u", 1), GpuProcess(7, "b", "u", 1))),)
    scene.cell()
    scene.gpus = (gpu(),)
    scene.cell((1, 1.5, 1))
    scene.begin_cell()
    scene.emit(ev.Measured, (Stream(scene.t, 8, 3, 2, (scene.t + 1, scene.t + 2)),))
    scene.emit(ev.BenchEnded, True)
    starts = [
        "#1: The GPU was throttled (heat)",
        "#2: The GPU is shared",
        "#3: The repeats vary",
        "#4: Short replies",
        "#4: Stopped after 1 of 3",
    ]
    assert [
        line[: len(start)] for line, start in zip(remarks(scene.snapshot()), starts, strict=True)
    ] == starts


@pytest.mark.parametrize(
    ("pace", "base"), [(Pace(1 / 150, 1 / 35), SHORT_BASE), (Pace(1 / 9000, 1 / 140), LONG_BASE)]
)
def test_the_default_sweep_covers_every_axis_in_about_a_minute(pace, base):
    cells = default_cells(pace, 3, 8192)
    assert cells[0] == base and 40 < sum(pace.seconds(cell, 3) for cell in cells) <= 60
    for axis in ("prompt_tokens", "gen_tokens", "depth", "batch"):
        assert len({getattr(cell, axis) for cell in cells}) > 1, axis
    assert max(cell.length for cell in cells) <= 8192


def test_time_left_follows_the_pace():
    scene = BenchScene([Cell(128, 201, depth=n) for n in range(5)]).cell()
    scene.begin_cell()
    assert scene.snapshot().left_s == pytest.approx(4 * scene.t, rel=0.05)


@pytest.mark.parametrize(
    "name", ["=cmd|'/c calc'!A0", "\t+1", "-2", "@SUM(A1)", "a;=1+1", "<img src=x>|[a](b)\n# c"]
)
def test_outside_text_stays_text(name):
    bench = BenchScene([Cell()], info=model(name=name)).finish().snapshot()
    (line,) = csv.DictReader(io.StringIO(bench_file(bench, ".csv")))
    assert not any(part.strip().startswith(tuple("=+-@")) for part in line["model"].split(";"))
    (row,) = (row for row in bench_file(bench, ".md").splitlines() if row.startswith("| model"))
    bare = row.replace("\\|", "").replace("\\<", "").replace("\\[", "")
    assert bare.count("|") == 3 and not set("<[") & set(bare)


@pytest.fixture
def saved(tmp_path):
    def save(name, slowdowns, encoding="utf-8", fails=False, **changes):
        scene = BenchScene([Cell(), Cell(batch=2)], repeats=len(slowdowns), info=model(**changes))
        scene.cell(slowdowns).cell(slowdowns)
        if fails:
            scene.emit(ev.Failed, "Out of GPU memory.")
        (tmp_path / name).write_text(bench_file(scene.finish().snapshot(), ".json"), encoding, newline="\r\n")
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("slowdowns", "change", "status"),
    [
        ((1.25, 1.26, 1.24), "slower", 1),
        ((1.01, 1.02, 1.0), "within noise", 0),
        ((0.9, 1.5, 1.1), "within noise", 1),
        ((0.5, 0.5, 0.5), "faster", 0),
        ((1.25,), "noise unknown", 1),
    ],
)
def test_compare_marks_what_noise_cannot_explain_and_gates_any_fall(saved, slowdowns, change, status):
    files = (
        saved("old.json", (1, 1.01, 0.99), "utf-16"),
        saved("new.json", slowdowns, "utf-8-sig", driver="999"),
    )
    result = cli_json("compare", *files, "--fail-below", 0.95, status=status)
    assert [row["change"] for row in result["rows"] if row["phase"] == "decode"] == [change] * 2
    assert result["setup_changes"]["driver"] == {"old": None, "new": "999"}
    plain = cli("compare", *files)
    assert (
        plain.returncode == 0 and ("SLOWER" in plain.stdout) == (change == "slower") and "999" in plain.stdout
    )


def test_a_cell_that_now_fails_fails_the_gate(saved):
    done = cli(
        "compare", saved("old.json", (1, 1)), saved("new.json", (1, 1), fails=True), "--fail-below", 0.5
    )
    assert done.returncode == 1 and "Out of GPU memory" in done.stdout


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("a,b\n1,2", "not a JSON result"),
        ("[" * 100_000, "not a JSON result"),
        ({"rows": []}, "not a gputop-llm result"),
        ({"schema": 2}, "schema 2"),
        ({"schema": 1, "gpus": []}, "no measured speeds"),
        ({"schema": 1, "rows": [{"decode": {"tok_s": "fast"}}]}, "decode.tok_s"),
        ({"schema": 1, "rows": [{"batch": 7}]}, "--like"),
    ],
    ids=range(7),
)
def test_what_compare_refuses(saved, tmp_path, content, words):
    (tmp_path / "bad.json").write_text(content if isinstance(content, str) else json.dumps(content))
    assert words in cli_json("compare", saved("old.json", (1, 1)), tmp_path / "bad.json", status=2)["error"]
