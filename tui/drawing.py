"""What a panel's pure function returns. It needs no Textual, so a first frame can be drawn without it."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.text import Text

from gputop_llm.tui.look import Spans


class Drawing(NamedTuple):
    lines: Sequence[Text | Spans]
    title: Text | str = ""
    subtitle: Text | str = ""
