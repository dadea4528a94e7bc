"""The same screens on a light background: each colour keeps its hue, and turns its lightness over."""

import colorsys
from functools import lru_cache

from rich.color import Color as RichColor
from rich.segment import Segment
from rich.style import Style
from textual.color import Color
from textual.filter import LineFilter

# Yellow and cyan are too pale on white at any lightness above this.
_LIGHTEST_VIVID = 0.3


def _turned(colour: RichColor | None) -> RichColor | None:
    if colour is None:
        return None
    hue, lightness, saturation = colorsys.rgb_to_hls(*colour.get_truecolor().normalized)
    lightness = min(1 - lightness, _LIGHTEST_VIVID if saturation > 0.5 and lightness > 0.3 else 1)
    return RichColor.from_rgb(*(255 * part for part in colorsys.hls_to_rgb(hue, lightness, saturation)))


@lru_cache(maxsize=1024)
def _light(style: Style) -> Style:
    return style + Style.from_color(_turned(style.color), _turned(style.bgcolor))


class LightColours(LineFilter):
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [Segment(text, style and _light(style), control) for text, style, control in segments]
