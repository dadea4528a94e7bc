"""Exported pages in Chromium: `make test-browser`. With PAGE_PICTURES=FOLDER, it saves screenshots there."""

import os
from pathlib import Path

import pytest

from tests.pages.browser import Browser, find_chromium
from tests.pages.samples import HOSTILE, PAGES

pytestmark = pytest.mark.browser
VIEWS = [
    (1200, "light", "screen"),
    (1200, "dark", "screen"),
    (320, "light", "screen"),
    (700, "dark", "print"),
]

# On screen, a wide table scrolls inside its own box. On paper nothing can.
STICKING_OUT = """[...document.querySelectorAll('body *')].filter(element => {
    const scrolls = element.closest('.scroll table') && matchMedia('screen').matches;
    const box = element.getBoundingClientRect();
    return !scrolls && !element.closest('.passage span') && (box.right > innerWidth + 1 || box.left < -1);
}).map(element => element.outerHTML.slice(0, 80))"""
NARROWEST_CHART = """Math.min(...[...document.querySelectorAll('.bar > svg, .plot > svg')]
    .map(chart => chart.getBoundingClientRect().width))"""
TEXT_COLOURS = """[...new Set([...document.querySelectorAll('h1, p, dt, dd, th, figcaption')]
    .map(element => getComputedStyle(element).color))]"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    program = find_chromium()
    assert program, "Install Chromium, such as with `apt-get install chromium`."
    opened = Browser(program, tmp_path_factory.mktemp("profile"))
    yield opened
    opened.close()


def luminance(colour):
    channels = [int(part) / 255 for part in colour.removeprefix("rgb(").removesuffix(")").split(",")]
    linear = [value / 12.92 if value <= 0.04045 else ((value + 0.055) / 1.055) ** 2.4 for value in channels]
    return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]


@pytest.mark.parametrize("suffix", ["", HOSTILE], ids=["plain", "hostile"])
@pytest.mark.parametrize("kind", PAGES)
def test_a_page_fits_reads_and_runs_nothing(browser, kind, suffix, tmp_path):
    path = tmp_path / "sent.html"
    path.write_text(PAGES[kind](tmp_path, suffix))
    for width, scheme, media in VIEWS:
        browser.open(path, width, scheme, media)
        if folder := os.environ.get("PAGE_PICTURES"):
            name = f"{kind}{'-hostile' * bool(suffix)}-{width}-{scheme}.png"
            Path(folder, name).write_bytes(browser.screenshot())
        assert [each["request"]["url"] for each in browser.heard("Network.requestWillBeSent")] == [
            path.as_uri()
        ]
        assert not browser.heard("Log.entryAdded")  # What the page's policy blocks is logged.
        assert browser.value("document.querySelectorAll('script, img, a, iframe').length") == 0
        assert browser.value(STICKING_OUT) == [], width
        assert browser.value("document.documentElement.scrollWidth") <= width
        assert browser.value(NARROWEST_CHART) >= 60
        paper = luminance(browser.value("getComputedStyle(document.querySelector('body')).backgroundColor"))
        assert (paper < 0.5) == (scheme == "dark" and media == "screen")
        for ink in map(luminance, browser.value(TEXT_COLOURS)):
            assert (max(ink, paper) + 0.05) / (min(ink, paper) + 0.05) >= 4.5
    if suffix and not kind.startswith("fit"):
        assert "<script>document.title='owned'</script>" in browser.value("document.body.innerText")
