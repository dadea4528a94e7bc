"""The GPUs of other machines, as JSON and as text."""

from gputop_llm.core.fleet import Fleet
from gputop_llm.core.text import printable
from gputop_llm.reports.formats import Json, aligned
from gputop_llm.reports.gpus import gpu_json
from gputop_llm.reports.words.fleet import COLUMNS, age_text, lacking, summary


def fleet_json(fleet: Fleet, now: float) -> Json:
    return {
        "gpus": [gpu_json(row.gpu) | {"host": row.host, "age_s": row.age_s(now)} for row in fleet.gpus],
        "error": " ".join(fleet.errors) or None,
    }


def fleet_text(fleet: Fleet, now: float) -> str:
    if not fleet.gpus:
        return ""
    rows = [
        [*(text(row) for text in COLUMNS.values()), age_text(row.age_s(now)), row.gpu.fault or ""]
        for row in fleet.gpus
    ]
    lines = aligned([[*COLUMNS, "age", ""], *rows], 3)
    return printable("\n".join([*lines, f"{summary(fleet)}. {lacking(fleet) or ''}".rstrip()]))
