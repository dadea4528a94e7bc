"""The demo's captions and screen, over made-up events."""

import pytest

from gputop_llm.core.folds.race import Lane
from gputop_llm.reports.words.demo import Programme, captions
from gputop_llm.tui.app import GputopApp
from gputop_llm.tui.panels.big_figures import big_figure
from gputop_llm.tui.screens.demo import DemoScreen
from tests.scenes import RaceScene, quality
from tests.tui.test_dashboard import screen_text

QUANTS = ("F16", "Q8_0", "Q4_K_M")
PROGRAMME = Programme("acme/model", QUANTS, 724_000_000)


def finished(q8=90, q4=160):
    scene = RaceScene(QUANTS).lane("F16", 50, quality(0, 1)).lane("Q8_0", q8, quality(0.002, 0.98))
    return scene.lane("Q4_K_M", q4, quality(0.21, 0.76), departs=14).end()


def test_the_captions_hold_the_races_own_figures():
    size, speed, cost = (" ".join(each.sentences) for each in captions(finished().snapshot(), PROGRAMME))
    assert "16.1 GB becomes 4.91 GB: 3.3x smaller" in size
    assert "F16 writes 50.0 tokens a second, and Q4_K_M 160: 3.2x as fast" in speed
    assert "changes 24 tokens in 100: severe damage" in cost and "Pick Q8_0" in cost


def test_no_gain_is_claimed_where_there_was_none_or_other_work_ran(monkeypatch):
    assert captions(finished(45, 50.5).snapshot(), PROGRAMME)[1].title == "No more tokens a second"
    monkeypatch.setattr(Lane, "disturbed", True)
    _, speed, cost = captions(finished().snapshot(), PROGRAMME)
    assert "proves nothing" in speed.sentences[-1] and cost.sentences[-1].startswith("No pick")


async def test_each_key_shows_its_caption_whole_with_large_figures():
    scene = finished()
    async with GputopApp(DemoScreen(scene, PROGRAMME)).run_test(size=(100, 30)) as pilot:
        for key, figure, caption in zip(
            "123", ("4.9", "160", "24"), captions(scene.snapshot(), PROGRAMME), strict=True
        ):
            await pilot.press(key)
            text = await screen_text(pilot)
            assert all(row.strip() in text for row in big_figure(figure)) and caption.title.upper() in text
            assert " ".join(caption.sentences) in " ".join(text.split())
        await pilot.press("d", "escape", "enter")
    assert scene.calls == [("race", "Explain the roofline model")]


@pytest.mark.parametrize("size", [(100, 30), (40, 12)])
async def test_it_says_what_it_downloads_and_no_caption_comes_before_its_figures(size):
    async with GputopApp(DemoScreen(RaceScene(QUANTS), PROGRAMME)).run_test(size=size) as pilot:
        assert "724 MB" in " ".join((await screen_text(pilot)).split())
        for _ in range(3):
            await pilot.press("space")
            assert "This needs the first lane" in await screen_text(pilot)
