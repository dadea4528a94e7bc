"""`gputop_llm.compare`."""

import os
from functools import partial

from gputop_llm.calls.export_files import compare_export
from gputop_llm.calls.outcome import conclude
from gputop_llm.core.comparison import Result as Measured
from gputop_llm.core.comparison import differences
from gputop_llm.core.errors import BadInput
from gputop_llm.reports.compare import compare_json, compare_text
from gputop_llm.requests.common import FileNames
from gputop_llm.requests.defaults import checked
from gputop_llm.requests.exports import checked_exports
from gputop_llm.requests.values import file_name, within
from gputop_llm.results.base import Result
from gputop_llm.results.bench import CompareResult
from gputop_llm.store.exports import write_exports
from gputop_llm.store.saved_results import comparable, read_result

read_ratio = within(float, 0.01, 10)


def _read(source: str | os.PathLike[str] | Result, role: str) -> tuple[Measured, str]:
    """The figures, and what to call them in a message."""
    if isinstance(source, Result):
        return comparable(source.to_dict(), role.upper()), role.upper()
    name = checked(role, file_name, source)
    return read_result(name), name


def compare(
    old: str | os.PathLike[str] | Result,
    new: str | os.PathLike[str] | Result,
    *,
    fail_below: float | None = None,
    export: FileNames = (),
) -> CompareResult:
    """Set two results side by side: saved JSON, recordings, or what `run`, `race` and `bench` returned.

    With `fail_below`, `passed` says whether every rate kept that ratio. If one did not, `outcome` is
    `failed`, or `inconclusive` where noise may explain it; `repeats_needed` would then decide.
    """
    least = None if fail_below is None else checked("fail_below", read_ratio, fail_below)
    paths = checked_exports(export)
    (before, old_name), (after, new_name) = _read(old, "old"), _read(new, "new")
    if not any(difference.old_tok_s for difference in differences(before, after)):
        raise BadInput(
            f"{new_name} has no cell that {old_name} measured. Measure the same ones with "
            f"`bench MODEL --like {old_name}`."
        )
    result = CompareResult(
        compare_json(before, after, least), lambda width: compare_text(before, after, least)
    )
    content = partial(compare_export, result, (before, after), (old_name, new_name), least)
    return conclude(result, None, False, write_exports(paths, content))
