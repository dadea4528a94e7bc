"""Laying text out as JSON, aligned columns, Markdown and CSV, with outside text kept inert."""

import io
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from gputop_llm.core.text import one_line, printable

SCHEMA = 1
UNLIMITED_WIDTH = 10_000
Json = dict[str, object]

_NAME_WIDTH = 12
_NARROWEST = 40
_MARKDOWN_SIGNS = re.compile(r"([\\`*_\[\]<>|~#&$!])")
# A spreadsheet set to split on semicolons starts a cell after one too.
_FORMULA = r"(^|;)(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])"


def json_text(fields: Mapping[str, object]) -> str:
    import json  # A table of the GPUs comes sooner without it.

    # ASCII only: no control character of a model's reaches a terminal unescaped.
    return json.dumps({"schema": SCHEMA, **fields}, indent=2, allow_nan=False).replace("\x7f", "\\u007f")


def aligned(rows: Sequence[Sequence[str]], left: int = 1) -> list[str]:
    """A table whose columns after the first `left` hold figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join((text.ljust if n < left else text.rjust)(widths[n]) for n, text in enumerate(row)).rstrip()
        for row in rows
    ]


def labelled(
    rows: Iterable[tuple[str, str]], width: int, indent: str = "", longest_name: int = 0
) -> list[str]:
    """Each name beside its text, which wraps under itself."""
    name_width = max(_NAME_WIDTH, longest_name + 1)
    wrapper = textwrap.TextWrapper(
        max(width, _NARROWEST),
        subsequent_indent=" " * name_width,
        break_long_words=False,
        break_on_hyphens=False,
    )
    lines = []
    for name, text in rows:
        wrapper.initial_indent = f"{indent}{name:<{name_width - len(indent) - 1}} "
        lines.append(printable(wrapper.fill(text)))
    return lines


def markdown_inline(text: str) -> str:
    return _MARKDOWN_SIGNS.sub(r"\\\1", one_line(text))


def markdown_fenced(text: str) -> str:
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}text\n{printable(text)}\n{fence}"


def markdown_table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """The first row is the header. Columns after the first `left` hold figures."""
    header, *body = (f"| {' | '.join(map(markdown_inline, row))} |" for row in rows)
    return "\n".join([header, "|" + "---|" * left + "--:|" * (len(rows[0]) - left), *body])


def csv_text(rows: Sequence[Mapping[str, object]]) -> str:
    import csv

    def inert(value: object) -> object:
        return re.sub(_FORMULA, r"\1'", one_line(value)) if isinstance(value, str) else value

    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]) if rows else [])
    writer.writeheader()
    writer.writerows({name: inert(value) for name, value in row.items()} for row in rows)
    return text.getvalue()
