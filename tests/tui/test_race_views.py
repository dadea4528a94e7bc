"""The race's fold, sentences, exports and screens, over made-up events."""

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.folds.race import departure
from gputop_llm.reports.race import race_json, race_markdown, race_text
from gputop_llm.reports.words.race import conclusion
from gputop_llm.tui.app import GputopApp
from gputop_llm.tui.panels import draw_race
from gputop_llm.tui.screens.race import RaceScreen
from tests.scenes import RaceScene, Scene, model, quality
from tests.tui.test_dashboard import HOSTILE, dashboard, screen_text

PERFECT = quality(0, 1)


def finished():
    return RaceScene().lane("F16", 50, PERFECT).lane("Q4_K_M", 160, quality(0.03, 0.912), departs=14).end()


def six_lanes():
    scene = RaceScene([f"lane {n}" for n in range(6)]).lane("F16", 50, PERFECT)
    for n in range(4):
        scene.lane("Q4_K_M", 100 + 20 * n, quality(0.01 * 3**n, 0.95 - 0.05 * n), departs=40 - 9 * n)
    scene.emit(ev.LaneStarted, 5)
    scene.emit(ev.Failed, "Out of GPU memory.", fatal=True)
    return scene.end()


class RoundedScene(RaceScene):
    """Every quantized lane was made here, and the GPU is idle."""

    def emit(self, kind, *fields, **named):
        if kind is ev.Loaded:
            rounding = None if fields[0].format == "F16" else "round-to-nearest"
            fields = (replace(fields[0], rounding=rounding, unused_gpu="The GPU is idle."), *fields[1:])
        return super().emit(kind, *fields, **named)


def rounded():
    scene = RoundedScene(("F16", "8.0bpw", "4.0bpw")).lane("F16", 50, PERFECT)
    scene.emit(ev.Scored, quality(0.0004, 0.999))
    return (
        scene.lane("Q8_0", 90, quality(0.0004, 0.99)).lane("Q4_K_M", 160, quality(0.2, 0.8), departs=14).end()
    )


def app(scene):
    return GputopApp(RaceScreen(scene, replays=False))


@pytest.mark.parametrize(
    ("tok_s", "jitter", "speed", "ending"),
    [
        (160, 0, "3.2x faster than F16", " The gain matches the bytes saved."),
        (100, 0, "2.0x faster than F16", " That is short of the 3.2x that its bytes allow."),
        (40, 0, "1.2x slower than F16", " Fewer bits are slower here."),
        (51, 0, "tied in speed with F16", " Reading 3.2x fewer bytes gave no clear gain."),
        (57, 0.3, "tied in speed with F16", " Reading 3.2x fewer bytes gave no clear gain."),
        (57, 0, "1.14x faster than F16", " That is short of the 3.2x that its bytes allow."),
    ],
)
def test_the_sentence_follows_the_measurements(tok_s, jitter, speed, ending):
    race = (
        RaceScene()
        .lane("F16", 50, PERFECT)
        .lane("Q4_K_M", tok_s, quality(0.03, 0.912), jitter=jitter)
        .end()
        .snapshot()
    )
    (sentence,) = conclusion(race)
    assert (
        sentence.replace("1.25x", "1.2x")
        == f"Q4_K_M is {speed} and 3.3x smaller, and changes 8.8% of top tokens.{ending}"
    )


def test_a_quantized_reference_a_tie_in_damage_and_missing_quality_are_said():
    scene = RaceScene("ABCD").lane("Q4_K_M", 50, PERFECT).lane("Q4_K_M", 50, quality(0.030, 0.9))
    sentences = conclusion(
        scene.lane("Q4_K_M", 50, quality(0.031, 0.9)).lane("F16", 20, missing="No logits.").end().snapshot()
    )
    assert sentences[2] == "D is 2.5x slower than A and 3.3x larger."
    assert (sentences[3], sentences[5]) == ("B and C tie in damage.", "No quality for D. No logits.")
    assert sentences[4].startswith("The reference, A, is itself quantized")


def test_exports_name_the_rounding_the_floor_and_an_idle_gpu():
    race = rounded().snapshot()
    sentences, lanes = conclusion(race), race_json(race)["lanes"]
    assert sentences[1].startswith("4.0bpw (round-to-nearest) is")
    assert sentences[2:] == [
        "Scored twice, F16 differs from itself by a KL of 0.00040: that is the floor.",
        "The damage of 8.0bpw (round-to-nearest) cannot be told from that floor.",
        "The GPU is idle.",
    ]
    assert [lane["rounding"] for lane in lanes] == [None, "round-to-nearest", "round-to-nearest"]
    assert (lanes[0]["quality"]["kl_mean"], lanes[0]["quality"]["kl_floor"]) == (0, 0.0004)
    assert "4.0bpw*" in race_text(race) and "* round-to-nearest, not calibrated" in race_text(race)
    assert "| 4.0bpw\\* |" in race_markdown(race) and "KL floor: 0.00040" in race_markdown(race)


async def test_every_screen_of_damage_names_the_rounding():
    async with app(rounded()).run_test() as pilot:
        text = await screen_text(pilot)
        assert "4.0bpw*" in text and "* round-to-nearest, not calibrated; KL floor: 0.00040" in text
        await pilot.press("f5")
        assert "as 4.0bpw (round-to-nearest) sees it" in await screen_text(pilot)
        await pilot.press("escape", "f9")
        text = await screen_text(pilot)
        assert "● 4.0bpw*" in text and "* round-to-nearest; tok/s by KL" in text


def test_a_lane_cut_short_gives_no_result():
    scene = RaceScene().lane("F16", 50, PERFECT)
    scene.begin_lane()
    scene.start()
    scene.decode(10, 100)
    scene.emit(ev.RaceEnded, True)
    race = scene.snapshot()
    assert ([lane.status for lane in race.lanes], conclusion(race)) == (["done", "stopped"], [])


@pytest.mark.parametrize(
    ("pieces", "stopped", "expected"),
    [
        (["ab", "", "cd"], True, None),
        (["a", "bc", "x"], False, 2),
        (["ab"], False, None),
        (["ab", ""], True, 1),
        (["abcd", "e"], False, 1),
    ],
)
def test_departure_is_found_by_text(pieces, stopped, expected):
    assert departure([(0, piece) for piece in pieces], "abcd", stopped) == expected


def test_a_replay_shows_each_lane_at_its_own_recorded_pace():
    view = draw_race.RaceView(finished().snapshot(), replay_s=0.51)
    text = "\n".join(line.plain for line in draw_race.lanes(view, 78, 8).lines)
    assert "25 tokens" in text and "at token 15" in text
    assert "REPLAY" in draw_race.header(view, 78, 1).lines[0].plain


def test_model_text_stays_text_in_markdown_and_on_the_terminal():
    hostile = f"a|b <script> ![x](y) ```\n````\n# {HOSTILE}"
    scene = RaceScene([hostile, "B"])
    scene.begin_lane()
    scene.start()
    scene.emit(ev.Token, hostile)
    scene.emit(ev.Failed, hostile)
    race = scene.end().snapshot()
    html = MarkdownIt("commonmark").enable("table").render(race_markdown(race))
    assert (
        not any(tag in html for tag in ("<script", "<img", "<a "))
        and html.count("<h1") == 1
        and html.count("<td") == 30
    )
    assert "\x1b" not in race_markdown(race) + race_text(race)


@pytest.mark.parametrize(
    ("scene", "size", "keys"),
    [(six_lanes, (80, 24), []), (finished, (160, 50), []), (finished, (80, 24), ["f5", "w"])],
    ids=["six", "large", "damage"],
)
def test_looks(snap_compare, scene, size, keys):
    async def settle(pilot):
        await pilot.press(*keys)
        await screen_text(pilot)

    assert snap_compare(app(scene()), terminal_size=size, run_before=settle)


async def test_selecting_a_token_shows_both_models_choices():
    async with app(six_lanes()).run_test() as pilot:
        await pilot.press("f5", "w")
        text = await screen_text(pilot)
        assert all(
            part in text
            for part in ("as lane 4 sees it", "token 14 of 100, KL 0.900", '" instead"', '"⏎"', "60%")
        )
        await pilot.press("up", "right")
        text = await screen_text(pilot)
        assert "as lane 3 sees it" in text and "token 15 of 100" in text


@pytest.mark.slow
async def test_a_new_prompt_races_again_and_any_size_is_survived():
    scene = six_lanes()
    async with app(scene).run_test() as pilot:
        await pilot.press(*"hi", "enter", "ctrl+r")
        for key in ("f9", "f5", "f1"):
            await pilot.press(key)
            await pilot.resize_terminal(9, 4)
            await screen_text(pilot)
            await pilot.press("escape")
            for size in ((40, 12), (300, 80)):
                await pilot.resize_terminal(*size)
                await screen_text(pilot)
    assert scene.calls == [("race", "hi")]


async def test_the_race_dialog_keeps_a_refused_line():
    scene = Scene(model())
    async with dashboard(scene).run_test() as pilot:
        await pilot.press("f2", "ctrl+u", "m", "enter")
        assert "too few lanes" in await screen_text(pilot)
        await pilot.press(*" --kv f16,q8", "enter")
        assert "LIVE" in await screen_text(pilot)
    assert scene.calls == [("open_race", "m --kv f16,q8")]
