"""Saving results without harming any file, and keeping outside text inert in Markdown and CSV."""

import csv
import io
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from gputop_llm.cli.journal import Journal
from gputop_llm.cli.text_files import user_path
from gputop_llm.core.errors import BadInput, LateProblem
from gputop_llm.core.text import one_line, printable

_MARKDOWN_SIGNS = re.compile(r"([\\`*_\[\]<>|~#&$!])")
# A spreadsheet set to split on semicolons starts a cell after one too.
_FORMULA = re.compile(r"(^|;)(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def markdown_inline(text: str) -> str:
    return _MARKDOWN_SIGNS.sub(r"\\\1", one_line(text))


def markdown_fenced(text: str) -> str:
    fence = "`" * max(3, 1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence}text\n{printable(text)}\n{fence}"


def markdown_table(rows: Sequence[Sequence[str]], left: int = 1) -> str:
    """The first row is the header. Columns after the first `left` hold figures."""
    header, *body = (f"| {' | '.join(map(markdown_inline, row))} |" for row in rows)
    return "\n".join([header, "|" + "---|" * left + "--:|" * (len(rows[0]) - left), *body])


def csv_text(rows: Sequence[Mapping[str, object]]) -> str:
    def inert(value: object) -> object:
        return _FORMULA.sub(r"\1'", one_line(value)) if isinstance(value, str) else value

    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]) if rows else [])
    writer.writeheader()
    writer.writerows({name: inert(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def export_paths(names: Iterable[str], suffixes: Sequence[str]) -> list[Path]:
    """Checked before the work, so that its minutes are not spent for nothing."""
    paths = {user_path(name).absolute(): name for name in names}
    for path, name in paths.items():
        if path.suffix.lower() not in suffixes:
            raise BadInput(f"Cannot tell the format of {name}. End the name in {', '.join(suffixes)}.")
        if os.path.lexists(path):
            raise BadInput(f"{name} exists already. Choose another name, or remove it.")
        if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise BadInput(f"Cannot write in {path.parent}. Create that folder, or choose another.")
    return list(paths)


def write_new(path: Path, content: str) -> None:
    try:
        with path.open("x", encoding="utf-8", errors="replace", newline="") as file:
            file.write(content)
    except OSError as error:
        if not isinstance(error, FileExistsError) and os.path.lexists(path):
            path.unlink()
        raise LateProblem(f"Cannot write {path}: {error.strerror}. Choose another name or folder.") from error


def save_here(kind: str, contents: Mapping[str, str], journal: Journal | None) -> str:
    """A file per suffix, and the recording so far, all named after the time."""
    stem, suffixes = time.strftime(f"{kind}-%Y%m%d-%H%M%S"), list(contents)
    for suffix, content in contents.items():
        write_new(Path(stem + suffix), content)
    if journal:
        journal.save(Path(f"{stem}.jsonl"))
        suffixes.append(".jsonl")
    return f"Saved {stem}{', '.join(suffixes)} in {Path.cwd()}"
