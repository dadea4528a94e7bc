"""A page as HTML. All text passes through here: jinja2 escapes it, and control characters are replaced."""

from functools import cache

import jinja2
from markupsafe import Markup

from gputop_llm.core.text import printable
from gputop_llm.reports.html.blocks import Block, Columns, Page

_ASSETS = jinja2.PackageLoader("gputop_llm.reports.html", "")


def _inert(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _shown(blocks: list[Block | None]) -> list[Block]:
    return [block for block in blocks if block and not (isinstance(block, Columns) and not any(block.blocks))]


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=_ASSETS,
        autoescape=True,
        finalize=_inert,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"shown": _shown, "kind": lambda block: type(block).__name__}
    return environment.get_template("page.html")


def render(page: Page) -> str:
    return _template().render(page=page)
