"""The script behind the README's animation still drives the app's screens."""

import importlib.util
from pathlib import Path

import pytest
from PIL import Image

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_the_committed_recordings_give_moving_frames(tmp_path, monkeypatch):
    spec = importlib.util.spec_from_file_location("animate", ROOT / "scripts" / "animate.py")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    monkeypatch.setattr(script, "FRAME_S", 3)
    monkeypatch.setattr(script, "font", lambda bold: script.ImageFont.load_default())
    monkeypatch.setattr("sys.argv", ["animate.py", "--out", str(tmp_path)])
    script.main()
    with Image.open(tmp_path / "demo.gif") as animation:
        assert animation.n_frames >= 6  # Pillow merges frames that are alike.
    assert (tmp_path / "race.png").exists()


def test_the_committed_animation_is_small():
    assert (ROOT / "docs" / "demo.gif").stat().st_size < 1_000_000
