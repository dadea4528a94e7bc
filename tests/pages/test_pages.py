"""Exported pages, read with Python's HTML parser."""

import json
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from msgspec.structs import replace

import gputop_llm
from gputop_llm.calls.export_files import bench_export, page_file, race_page_file
from gputop_llm.cli.main import main
from gputop_llm.core import events as ev
from gputop_llm.core.folds.replay import ReplayState
from gputop_llm.core.recording import Header
from gputop_llm.core.sweep import Cell
from gputop_llm.reports.html import charts
from gputop_llm.reports.html.replay import replay_page
from gputop_llm.reports.html.run import run_page
from gputop_llm.reports.words.demo import Programme
from gputop_llm.reports.words.explain import explain
from gputop_llm.reports.words.pick import recommendation
from tests.pages.samples import HOSTILE, PAGES, V1, exported, full_race, full_run, recording
from tests.scenes import BenchScene, Scene, model

TAGS = {
    "html", "head", "meta", "title", "style", "body", "header", "main", "footer", "section", "h1", "h2", "h3",
    "p", "b", "i", "span", "div", "dl", "dt", "dd", "figure", "figcaption", "table", "thead", "tbody", "tr",
    "th", "td", "svg", "g", "rect", "line", "text", "circle", "polyline", "path",
}  # fmt: skip


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text, self._tag = [], "", None
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._tag = tag

    def handle_data(self, data):
        self.text += "" if self._tag == "style" else data

    def classes(self, name):
        return [fields for _, fields in self.tags if name in fields.get("class", "").split()]


@pytest.mark.parametrize("kind", PAGES)
def test_a_page_has_charts_fetches_nothing_and_keeps_text_as_text(kind, tmp_path):
    html = PAGES[kind](tmp_path, HOSTILE)
    page = Parsed(html)
    assert {tag for tag, _ in page.tags} <= TAGS and page.classes("fill")
    assert not [name for _, fields in page.tags for name in fields if re.match("on|src|href|style", name)]
    assert not re.search(r"url\(|@import|[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]", html)
    assert not re.search(r"\b(None|nan|inf)\b", html)
    assert kind.startswith("fit") or HOSTILE.partition("\x1b")[0] in page.text


def test_a_run_has_all_of_its_arithmetic_and_its_experiments():
    snapshot = full_run().snapshot()
    page = Parsed(page_file(run_page(snapshot)))
    assert all(text in page.text for _, rows in explain(snapshot.run) for _, text in rows)
    expected = ("Furthest from its roof", "40 of 80 drafted tokens accepted", "One token takes", "RTX 4090")
    assert all(text in page.text for text in expected)
    assert len(page.classes("drafted")) == 40 + 1  # One is the legend.
    memory = page.classes("fill")[0]["width"]
    assert float(memory[:-1]) == pytest.approx(100 * snapshot.run.decode.verdict.memory_fraction, abs=0.01)


def test_an_estimate_keeps_its_mark_and_an_unknown_limit_gets_no_bar():
    scene = Scene(replace(model(), shape=None, placements=()))
    run = scene.run(20)
    run = replace(run, decode=replace(run.decode, estimated=True))
    page = Parsed(page_file(run_page(replace(scene.snapshot(), run=run))))
    assert "Decode runs at ~128 tok/s: its limit is unknown." in page.text and not page.classes("fill")


def test_a_race_opens_with_its_pick_and_marks_each_token():
    race = full_race().snapshot()
    page = Parsed(race_page_file(race, True, None))
    assert f"Pick Q4_K_M.{recommendation(race).reason}" in page.text
    assert "Q2_K failed. Out of memory." in page.text
    hints = [fields["title"] for fields in page.classes("other") if "title" in fields]
    assert [hint.partition(",")[0] for hint in hints] == ["Token 61", "Token 13"]
    assert len([fields for _, fields in page.tags if "title" in fields]) == 200
    assert len(page.classes("track")) - len(page.classes("fill")) == 3  # The failed lane has no bars.


@pytest.mark.parametrize("kind", ["run", "race", "dashboard"])
def test_no_text_leaves_out_every_word_of_a_recording(kind, tmp_path, monkeypatch):
    path = recording(tmp_path, "race" if kind == "race" else "run", command=kind)
    texts = r'("(?:text|prompt)": "|\[\["|\], \[")'
    path.write_text(re.sub(texts, r"\1SECRET", path.read_text()))
    assert "SECRET" in exported(tmp_path, gputop_llm.replay, path)
    hidden = exported(tmp_path, gputop_llm.replay, path, no_text=True)
    assert "SECRET" not in hidden and "left out (--no-text)" in hidden
    assert (kind == "race") == ("Divergence at each token" in hidden)
    monkeypatch.setenv("GPUTOP_LLM_NO_TEXT", "1")
    assert exported(tmp_path, gputop_llm.replay, path) == hidden


def test_no_text_covers_captions_and_quoted_errors():
    race = full_race().snapshot()
    assert "instead" in race_page_file(race, True, Programme("m", ()))
    assert "instead" not in race_page_file(race, False, Programme("m", ()))
    scene = Scene(model())
    scene.start("SECRET")
    scene.emit(ev.Failed, "The server refused SECRET", quote="SECRET")
    html = page_file(run_page(scene.snapshot(), text=False))
    assert "The server refused" in html and "SECRET" not in html
    recorded = ReplayState()
    recorded.state = scene.state
    html = page_file(replay_page(Header("", 1), recorded, text=False))
    assert "The server refused" in html and "SECRET" not in html


@pytest.mark.parametrize("kind", ["run", "race", "bench"])
def test_a_recording_cut_anywhere_gives_a_page_that_says_so(kind, tmp_path):
    lines = (V1 / f"{kind}.jsonl").read_text().splitlines(keepends=True)
    for end in range(1, len(lines) - 1, len(lines) // 9):
        (tmp_path / "cut.jsonl").write_text("".join(lines[:end]))
        assert "was cut short" in exported(tmp_path, gputop_llm.replay, tmp_path / "cut.jsonl")


def test_a_stopped_bench_says_what_is_missing():
    scene = BenchScene([Cell(), Cell(batch=4)]).cell()
    scene.emit(ev.BenchEnded, True)
    assert "It was stopped, with 1 of 2 cells measured." in bench_export(scene.snapshot(), ".html")


COMMANDS = {
    "fit": ["llama-3-8b", "--gpu", "3090"],
    "compare": [str(V1 / "bench.json")] * 2,
    "replay": [str(V1 / "race.jsonl")],
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_saves_both_formats_and_overwrites_nothing(command, tmp_path, capsys):
    page, data = tmp_path / "a.HTML", tmp_path / "a.json"
    arguments = [command, *COMMANDS[command], "--json", "--export", str(page)]
    assert main([*arguments, "--export", str(data)]) == 0
    assert json.loads(data.read_text()) == json.loads(capsys.readouterr().out)
    assert page.read_text().startswith("<!DOCTYPE html>")
    page.write_text("mine")
    assert main(arguments) == 2 and page.read_text() == "mine"


@pytest.mark.parametrize("name", ["a.pdf", 7, "gone/a.html"])
def test_a_bad_name_is_refused_before_the_work(name):
    with pytest.raises(gputop_llm.BadInput, match=r"a\.pdf|export|gone"):
        gputop_llm.run("no-such-model.gguf", "Hello", export=name)


def test_a_page_that_fails_costs_neither_the_result_nor_the_json(tmp_path, monkeypatch):
    monkeypatch.setattr("gputop_llm.reports.html.render.render", lambda page: 1 / 0)
    with pytest.raises(gputop_llm.Problem, match="Cannot make") as raised:
        gputop_llm.fit("llama-3-8b", gpu="3090", export=[tmp_path / "a.html", tmp_path / "a.json"])
    assert json.loads((tmp_path / "a.json").read_text()) == raised.value.result.to_dict()


def test_the_pages_load_only_when_asked_for():
    code = (
        "import sys, gputop_llm as g; g.run, g.race, g.bench, g.tune, g.demo, g.fit, g.compare, g.replay; "
        "print([name for name in sys.modules if 'reports.html' in name])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_chart_places_figures_and_breaks_its_line_at_a_missing_one():
    series = charts.Series("", [(1, 10), (10, 5), (50, None), (60, float("nan")), (100, 0)])
    drawn = charts.plot("", charts.Axis("", log=True), charts.Axis(""), [series])
    assert drawn.traces[0].stretches == [[(0, 0), (50, 50)], [(100, 100)]]
    assert drawn.x_ticks == [(0, "1"), (50, "10"), (100, "100")]


def test_a_long_series_is_thinned_and_keeps_its_peak():
    series = charts.Series("", [(n, 10 if n == 7777 else 1) for n in range(20_000)])
    (stretch,) = charts.plot("", charts.Axis(""), charts.Axis(""), [series]).traces[0].stretches
    assert len(stretch) < 500 and min(y for _, y in stretch) == 0


@pytest.mark.slow
def test_a_real_run_saves_its_page(smol, tmp_path):
    paths = [tmp_path / "run.html", tmp_path / "run.json"]
    options = {"engine": "llamacpp", "threads": 1, "measure_roofs": "never", "max_tokens": 8}
    result = gputop_llm.run(smol, "Say SECRET", no_text=True, export=paths, **options)
    assert json.loads(paths[1].read_text()) == result.to_dict()
    assert "Decode runs at" in paths[0].read_text() and "SECRET" not in paths[0].read_text()
