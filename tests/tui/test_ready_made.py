"""Picking one of the hub's ready-made quantizations in the dashboard."""

from tests.scenes import Scene
from tests.tui.test_dashboard import dashboard, screen_text


async def test_an_offer_is_loaded_only_once_it_is_picked():
    scene = Scene()
    async with dashboard(scene).run_test() as pilot:
        await pilot.press("ctrl+o", *"a/b", "f2")
        for _ in range(100):
            if "Enter picks one" in (text := await screen_text(pilot)):
                break
        assert "a/b-exl2@4.0bpw EXL2, 30 downloads" in text and not scene.calls
        await pilot.press("down", "enter")
        await pilot.pause()
        await pilot.press("enter")
    assert scene.calls == [("load", "a/b-exl2@4.0bpw")]
