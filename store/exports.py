"""Saving results without harming any file."""

import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from gputop_llm.core.errors import BadInput, LateProblem
from gputop_llm.store.recorder import Recorder
from gputop_llm.store.text_files import user_path

_WRITE_FIX = " Choose another name or folder."


def export_paths(names: Iterable[str], suffixes: Sequence[str]) -> list[Path]:
    """Check the names before the work, so that its minutes are not spent for nothing."""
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
        raise LateProblem(f"Cannot write {path}: {error.strerror}.{_WRITE_FIX}") from error


def save_elsewhere(path: Path, content: str) -> Path | None:
    """Save under a name like the one wanted, in the first of a few folders that takes it."""
    name = f"{path.stem[:100]}-{time.strftime('%Y%m%d-%H%M%S')}{path.suffix}"
    for folder in (path.parent, Path(), user_path("~"), Path(os.environ.get("TMPDIR", "/tmp"))):
        try:
            write_new(folder / name, content)
        except LateProblem:
            continue
        return (folder / name).absolute()
    return None


def _export(path: Path, content_for: Callable[[str], str]) -> str | None:
    try:
        content = content_for(path.suffix.lower())
    except Exception as error:  # A fault in one format must not cost the others.
        return f"Cannot make {path}: {type(error).__name__}: {error}. Please report this."
    try:
        write_new(path, content)
    except LateProblem as problem:
        other = save_elsewhere(path, content)
        cause = str(problem).removesuffix(_WRITE_FIX)
        return f"{cause} It is saved as {other} instead." if other else str(problem)
    return None


def write_exports(paths: Iterable[Path], content_for: Callable[[str], str]) -> str | None:
    """Write each file in the format of its suffix. Returns what could not be written as asked, and why."""
    failures = [_export(path, content_for) for path in paths]
    return " ".join(filter(None, failures)) or None


def save_here(kind: str, contents: Mapping[str, str], journal: Recorder | None) -> str:
    """Save a file per suffix, and the recording so far, all named after the time. Returns what to tell."""
    stem, suffixes = time.strftime(f"{kind}-%Y%m%d-%H%M%S"), list(contents)
    for suffix, content in contents.items():
        write_new(Path(stem + suffix), content)
    if journal:
        journal.save(Path(f"{stem}.jsonl"))
        suffixes.append(".jsonl")
    return f"Saved {stem}{', '.join(suffixes)} in {Path.cwd()}"
