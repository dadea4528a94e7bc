"""The screen as a self-contained SVG."""

import re

from textual.app import App


def screen_svg(app: App[None]) -> str:
    # Rich links to a web font, which would make whoever opens the file contact a server.
    return re.sub(r"\s*@font-face \{.*?\}", "", app.export_screenshot(title="gputop-llm"), flags=re.DOTALL)
