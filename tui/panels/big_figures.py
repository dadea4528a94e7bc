"""Figures five rows high, made of full blocks, which every font has."""

ROWS = 5
_GLYPHS = {
    "0": "###/# #/# #/# #/###",
    "1": " # /## / # / # /###",
    "2": "###/  #/###/#  /###",
    "3": "###/  #/###/  #/###",
    "4": "# #/# #/###/  #/  #",
    "5": "###/#  /###/  #/###",
    "6": "###/#  /###/# #/###",
    "7": "###/  #/  #/  #/  #",
    "8": "###/# #/###/# #/###",
    "9": "###/# #/###/  #/###",
    ".": " / / / /#",
    "-": "   /   /###/   /   ",
}


def big_figure(figure: str) -> list[str]:
    """A dot is two columns wide, which makes it square. Other characters, such as commas, are left out."""
    glyphs = [_GLYPHS[mark].split("/") for mark in figure if mark in _GLYPHS]
    rows = (" ".join(glyph[row] for glyph in glyphs) for row in range(ROWS))
    return [row.replace(" ", "  ").replace("#", "██") for row in rows]
