"""`--export` for the commands that save only JSON and a page."""

from pathlib import Path

from gputop_llm.requests.common import FileNames, export_flag, name_list
from gputop_llm.requests.defaults import checked
from gputop_llm.store.exports import export_paths

SUFFIXES = (".json", ".html")
EXPORT = export_flag(SUFFIXES)


def checked_exports(names: FileNames | None) -> list[Path]:
    """Where to write. It raises BadInput for a name that cannot work, so call it before the work."""
    if names is None:
        return []
    return export_paths(name_list(checked("export", _read, names)), SUFFIXES)


def _read(names: object) -> list[str]:
    read = EXPORT.check(names)
    assert isinstance(read, list)
    return read
