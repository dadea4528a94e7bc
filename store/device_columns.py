"""The headings of a device list: which of our columns each one is."""

import re
import warnings
from difflib import get_close_matches

from gputop_llm.core.errors import BadInput, InputNote
from gputop_llm.sensors.catalogue import NUMBER_COLUMNS

WORD_COLUMNS = {
    "vendor": ("NVIDIA", "AMD", "Apple", "Intel", "other"),
    "memory": ("GDDR", "GDDR+ECC", "HBM", "unified"),
}
COLUMNS = ("name", *NUMBER_COLUMNS, *WORD_COLUMNS, "nvml_name", "format_version")
# Each states its unit, so none can be misread.
_OTHER_HEADINGS = {
    "name": r"(gpu|card|device|model)(_name|_model)?",
    "vram_gb": r"(gpu_)?(vram|memory|mem)(_size)?(_in)?_gi?b",
    "bandwidth_gb_s": r"((memory|mem|vram)_)?(bandwidth|bw)(_in)?_gb_(s|sec)",
    "fp16_tflops": r"fp16_tflop_s|tflops_fp16",
    "fp32_tflops": r"fp32_tflop_s|tflops_fp32",
    "tdp_w": r"(tdp|power)(_in)?_(w|watts)",
    "price_usd": r"price_(in_|us_)?usd",
    "hourly_usd": r"(hourly_price|price_per_hour)_usd|((price|rent)_)?usd_(per_)?(h|hr|hour)",
}


def heading_key(heading: str) -> str:
    """`Price ($)` gives `price_usd`."""
    return re.sub(r"\W+", "_", heading.lower().replace("$", " usd ")).strip("_")


def columns_of(headings: list[str]) -> list[str]:
    """Our name for each heading that has one. Our own spelling wins if both are there."""
    columns = [heading_key(heading) for heading in headings]
    for column, pattern in _OTHER_HEADINGS.items():
        places = [place for place, key in enumerate(columns) if re.fullmatch(pattern, key)]
        if len(places) == 1 and column not in columns:
            columns[places[0]] = column
    return columns


def _is_misspelt(key: str) -> bool:
    is_cut_short = any(column.startswith(key) for column in COLUMNS)
    return key not in COLUMNS and (is_cut_short or bool(get_close_matches(key, COLUMNS, cutoff=0.75)))


def check_columns(headings: list[str], file_name: str) -> None:
    """Refuse a misspelt or repeated heading, and name the others that are not read."""
    columns, choices = columns_of(headings), ", ".join(COLUMNS)
    for column in filter(None, columns):
        if _is_misspelt(column) or columns.count(column) > 1:
            raise BadInput(f"{file_name} has an unknown or repeated column, '{column}'. Use: {choices}.")
    unread = [
        f"'{heading.strip()}'"
        for heading, column in zip(headings, columns, strict=True)
        if heading.strip() and column not in COLUMNS
    ]
    if unread:
        which = f"the column {unread[0]} was" if len(unread) == 1 else f"the columns {', '.join(unread)} were"
        note = f"{file_name}: {which} not read. To use one, give it one of these headings: {choices}."
        warnings.warn(note, InputNote, stacklevel=2)
