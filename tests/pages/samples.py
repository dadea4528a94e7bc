"""A page of every kind, from real recordings and from scenes, optionally with hostile text in every name."""

import json
from pathlib import Path

import gputop_llm
from gputop_llm.calls.export_files import bench_export, page_file, race_page_file, tune_export
from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load
from gputop_llm.core.folds.tune import TuneState
from gputop_llm.core.speculation import Speculation
from gputop_llm.core.step_times import StepTimes
from gputop_llm.core.sweep import Cell, Limits
from gputop_llm.core.trial import Stream
from gputop_llm.core.tuning.goal import Goal
from gputop_llm.reports.html.run import run_page
from gputop_llm.reports.words.demo import Programme
from tests.scenes import PID, BenchScene, RaceScene, Scene, model, quality

V1 = Path(__file__).parents[1] / "fixtures" / "v1"
HOSTILE = (
    "\"'></title></style></svg><script>document.title='owned'</script><img src=owned.png onerror=owned=1>"
    "&lt;{{7*7}}\x1b[31m\x00\u202e\u2066" + "W" * 150
)
_FREE_TEXT = {
    "name",
    "text",
    "prompt",
    "model",
    "engine_reason",
    "engine_version",
    "format",
    "labels",
    "date",
}


def _with_suffix(value, suffix, key=None):
    if isinstance(value, dict):
        return {name: _with_suffix(each, suffix, name) for name, each in value.items()}
    if isinstance(value, list):
        return [_with_suffix(each, suffix, key) for each in value]
    return value + suffix if isinstance(value, str) and key in {*_FREE_TEXT, "reference", "lane"} else value


def recording(folder, kind, suffix="", **header):
    first, *events = map(json.loads, (V1 / f"{kind}.jsonl").read_text().splitlines())
    lines = [
        first | {"date": first["date"] + suffix} | header,
        *(_with_suffix(each, suffix) for each in events),
    ]
    path = folder / f"{kind}.jsonl"
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def exported(folder, call, *arguments, **keywords):
    path = folder / f"page-{len(list(folder.iterdir()))}.html"
    call(*arguments, export=path, **keywords)
    return path.read_text()


def full_run(suffix=""):
    """On a GPU, with drafts, a breakdown and a probe."""
    scene = Scene(model(name="Llama-3-8B" + suffix))
    scene.start("Explain the roofline model" + suffix)
    for _ in range(40):
        scene.decode(6, 128)
        scene.emit(ev.Token, " drafted", same_pass=True)
    scene.emit(ev.Speculated, Speculation(passes=240, drafted=80, accepted=40))
    scene.emit(ev.RunEnded, "length")
    scene.emit(ev.BreakdownStarted)
    parts = {
        "attention": 12e-4,
        "cache": 6e-4,
        "feed_forward": 48e-4,
        "head": 6e-4,
        "sampling": 1e-4,
        "host": 4e-4,
    }
    scene.emit(ev.BreakdownEnded, StepTimes(tuple(parts.items()), 0.0078, 10))
    scene.emit(ev.ProbeStarted)
    for power in range(9):
        scene.emit(ev.ProbeStep, 2**power, max(0.008, 2**power * 2e-4))
    scene.emit(ev.ProbeEnded)
    return scene


def full_race(suffix=""):
    scene = RaceScene([label + suffix for label in ("F16", "Q8_0", "Q4_K_M", "Q2_K")])
    scene.lane("F16", 55, quality(0, 1)).lane("Q8_0", 90, quality(0.002, 0.98), 60)
    scene.lane("Q4_K_M", 130, quality(0.03, 0.92), 12).begin_lane()
    scene.emit(ev.Failed, "Out of memory." + suffix)
    return scene.end()


def full_bench(suffix=""):
    cells = [*(Cell(batch=batch) for batch in (1, 4, 16, 64)), Cell(depth=8192)]
    return BenchScene(cells, Limits(min_tok_s=100), info=model(name="Llama-3-8B" + suffix)).finish()


def full_tune(suffix=""):
    scene, name = Scene(), "model.gguf" + suffix
    scene.state = TuneState()
    scene.emit(ev.TuneStarted, Load(name), Goal(), "0.1.0", "2026-01-01T00:00:00Z")
    scene.emit(ev.JobSized, Cell(16, 9))
    scene.emit(ev.Entered, Load(name))
    scene.emit(ev.Entered, Load(name, threads=4), "threads", "decode", 0)
    for purpose in ("search", "proof"):
        for turn in range(5):
            for index, step in enumerate((0.02, 0.016)):
                scene.emit(ev.TurnStarted, index, purpose)
                scene.emit(ev.Loaded, model(name=name), PID)
                arrivals = tuple(scene.t + 0.1 + step * (1 + turn / 100) * n for n in range(9))
                scene.emit(ev.Measured, (Stream(scene.t, 16, 0, 9, arrivals),))
                scene.t += 1
        scene.emit(ev.Judged, 1, "won", 1.25)
    scene.emit(ev.TuneEnded, False)
    return scene


def _compared(folder, suffix):
    old = json.loads((V1 / "bench.json").read_text())
    new = _with_suffix(old, suffix)
    for row in new["rows"]:
        row["decode"] = row["decode"] | {"tok_s": row["decode"]["tok_s"] / 4}
    (folder / "new.json").write_text(json.dumps(new))
    return exported(folder, gputop_llm.compare, V1 / "bench.json", folder / "new.json", fail_below=0.9)


def _replayed(kind, **header):
    return lambda folder, suffix: exported(
        folder, gputop_llm.replay, recording(folder, kind, suffix, **header)
    )


def _fit(*arguments, **keywords):
    return lambda folder, suffix: exported(
        folder, gputop_llm.fit, *arguments, no_calibration=True, **keywords
    )


PAGES = {
    "run": lambda folder, suffix: page_file(run_page(full_run(suffix).snapshot())),
    "race": lambda folder, suffix: race_page_file(full_race(suffix).snapshot(), True, None),
    "demo": lambda folder, suffix: race_page_file(full_race(suffix).snapshot(), True, Programme("m", ())),
    "bench": lambda folder, suffix: bench_export(full_bench(suffix).snapshot(), ".html"),
    "tune": lambda folder, suffix: tune_export(full_tune(suffix).snapshot(), ".html"),
    "compare": _compared,
    "recorded-run": _replayed("run"),
    "recorded-race": _replayed("race"),
    "recorded-bench": _replayed("bench"),
    "recorded-dashboard": _replayed("run", command="dashboard"),
    "fit": _fit("llama-3-70b", quant="Q4_K_M", gpu=["RTX 3090", "2x RTX 4090", "A100 PCIe 80GB"], ram="64G"),
    "fit-pair": _fit("llama-3-8b", quant="Q4_K_M", gpu=["RTX 3090", "RTX 4090"]),
    "fit-serving": _fit("qwen3-32b", quant="FP8", gpu=["A100 PCIe 80GB"], users=50, min_tok_s=20),
}
"""Each takes an empty folder, and text to add to every name, prompt and token."""
