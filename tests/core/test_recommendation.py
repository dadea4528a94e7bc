"""The scale of damage, a race's pick, and the place where a lane chose another word."""

import pytest
from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.folds.race import Lane
from gputop_llm.core.quality import TokenDiff
from gputop_llm.core.recommendation import grade, other_word
from gputop_llm.reports.race import race_json, race_markdown, race_text
from gputop_llm.reports.words.pick import recommendation
from tests.scenes import RaceScene, quality


def race(q8=(90, 0.002), q4=(160, 0.21), max_kl=None):
    """Each lane is its speed and its KL, which is None if it was not scored."""
    scene = RaceScene(("F16", "Q8_0", "Q4_K_M")).lane("F16", 50, quality(0, 1))
    for name, (tok_s, kl) in {"Q8_0": q8, "Q4_K_M": q4}.items():
        scene.lane(name, tok_s, None if kl is None else quality(kl, 0.8), departs=14)
    return replace(scene.end().snapshot(), max_kl=max_kl)


def test_the_scale_sorts_llama_cpps_scoreboard_as_the_docs_say():
    published = {0.001355: "negligible", 0.005452: "negligible", 0.010762: "slight", 0.031273: "slight"}
    published |= {0.043136: "noticeable", 0.101913: "noticeable", 0.228217: "severe", 0: "none"}
    assert {kl: grade(kl) for kl in published} == published


@pytest.mark.parametrize(
    ("lanes", "label", "words"),
    [
        (
            {},
            "Q8_0",
            "1.8x the speed of F16, with negligible damage (KL 0.0020). Q4_K_M is faster, but with sev",
        ),
        ({"q4": (160, 0.03)}, "Q4_K_M", "with slight damage (KL 0.030)."),
        ({"max_kl": 0.3}, "Q4_K_M", "within --max-kl 0.3"),
        ({"max_kl": 0}, "F16", "No lane within --max-kl 0 is faster"),
        ({"q4": (70, 0.03)}, "Q8_0", "It is the fastest"),
        ({"q4": (91, 0.03)}, "Q8_0", "It ties with Q4_K_M"),
        ({"q8": (51, 0.002)}, "F16", "It ties with Q8_0"),
        ({"q4": (160, 0.039)}, "Q4_K_M", "within noise of the limit, 0.04"),
        ({"q4": (160, None)}, "Q8_0", "possibly better: Q4_K_M"),
        ({"q8": (90, None), "q4": (160, None)}, None, "needs a speed and a score"),
    ],
)
def test_the_pick_is_the_fastest_lane_within_the_limit(lanes, label, words):
    pick = race_json(race(**lanes))["recommendation"]
    assert pick["label"] == label and words in pick["reason"]


def test_a_disturbed_running_or_brief_race_has_no_pick(monkeypatch):
    finished = race()
    brief = tuple(replace(lane, tokens=lane.tokens[:2]) for lane in finished.lanes)
    assert recommendation(replace(finished, lanes=brief)).text.startswith(
        "No pick. The answers were too brief"
    )
    assert recommendation(replace(finished, running=True)).label is None
    monkeypatch.setattr(Lane, "disturbed", property(lambda lane: lane.label == "Q4_K_M"))
    assert recommendation(finished).text.startswith("No pick. Other work")


def test_the_limit_comes_from_the_events_so_that_a_replay_picks_alike():
    scene = RaceScene()
    scene.emit(ev.RaceStarted, "Hi", ("F16", "Q4_K_M"), 100, 0.5)
    scene.lane("F16", 50, quality(0, 1)).lane("Q4_K_M", 160, quality(0.3, 0.7)).end()
    assert recommendation(scene.snapshot()).label == "Q4_K_M"


def test_the_other_word_is_where_the_top_tokens_differ_and_words_beat_marks():
    reference, lane, _ = race().lanes
    reference = replace(reference, tokens=tuple((0, text) for text in ("The", " sky", " is", " blue")))

    def diff(kl, ours, theirs):
        return TokenDiff(kl, ours == theirs, ((ours, 0.6),), ((theirs, 0.5),))

    diffs = (diff(9, "The", "The"), diff(5, " sky", ","), diff(1, " is", " was"), diff(2, " blue", " red"))
    assert other_word(reference, replace(lane, diffs=diffs)) == (
        3,
        "The sky is",
        (" blue", 0.6),
        (" red", 0.5),
    )
    own = tuple((0, text) for text in ("The", " sky", " was", "hes", " out"))
    parted = other_word(reference, replace(lane, diffs=diffs, tokens=own, departs_at=2))
    assert parted == (2, "The sky", (" is", 0.6), (" washes", 0.5))
    assert other_word(reference, replace(lane, diffs=diffs[:1])) is None
    assert other_word(reference, replace(lane, diffs=(TokenDiff(1, False, (), ()),))) is None


def test_every_report_ends_with_the_pick():
    finished = race()
    assert race_text(finished).splitlines()[-1].startswith("Pick Q8_0.")
    assert 'F16 chose "model" and Q4_K_M chose "instead".' in race_text(finished)
    assert "- Pick Q8" in race_markdown(finished)
    assert [lane["damage"] for lane in race_json(finished)["lanes"]] == ["none", "negligible", "severe"]
