"""The user's own devices and prices: a CSV file, as a spreadsheet may have saved it."""

import csv
import math
import re
from collections.abc import Iterator
from difflib import get_close_matches
from typing import Any

from msgspec.structs import replace

from gputop_llm.core.errors import BadInput
from gputop_llm.core.fit.cards import Card, find_by_name, name_key
from gputop_llm.core.text import one_line
from gputop_llm.sensors.catalogue import NUMBER_COLUMNS
from gputop_llm.store.text_files import read_text_file

VERSION = 1
MOST_DEVICES = 2000
_WORDS = {
    "vendor": ("NVIDIA", "AMD", "Apple", "Intel", "other"),
    "memory": ("GDDR", "GDDR+ECC", "HBM", "unified"),
}
_COLUMNS = ("name", *NUMBER_COLUMNS, *_WORDS, "nvml_name", "format_version")
_BLANKS = ("", "-", "n/a", "na", "none", "null")
_MAY_BE_ZERO = ("nvlink_gb_s", "mig_slices", "price_usd", "launch_price_usd", "hourly_usd")


def _number(text: str, decimal_comma: bool) -> float | None:
    """None if it is no number, or could be two: 1.008 is 1008 in half of the world's spreadsheets."""
    text = re.sub(r"^\$|^USD|USD$|\$$|[\s']", "", text)
    if decimal_comma and re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text):
        return None
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?", text):
        text = text.replace(",", "")
    elif re.fullmatch(r"(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+", text):
        text = text.replace(".", "").replace(",", ".")
    try:
        return value if math.isfinite(value := float(text)) else None
    except ValueError:
        return None


def _column(heading: str) -> str:
    return re.sub(r"\W+", "_", heading.strip().lower()).strip("_")


def _is_misspelt(heading: str) -> bool:
    """Other columns, such as remarks, are the user's own business."""
    near = any(column.startswith(heading) for column in _COLUMNS) or get_close_matches(
        heading, _COLUMNS, cutoff=0.75
    )
    return heading not in _COLUMNS and bool(near)


def _records(text: str, name: str) -> Iterator[tuple[int, dict[str, str], bool]]:
    """Each line's number and fields. Whatever stands above the line of headings is a title."""
    lines = text.split("\n")
    for start, line in enumerate(lines[:50]):
        for delimiter in ",;\t|":
            headings = [_column(heading) for heading in next(csv.reader([line], delimiter=delimiter), [])]
            if "name" not in headings or len(headings) < 2:
                continue
            named = list(filter(None, headings))
            if odd := [each for each in named if _is_misspelt(each) or named.count(each) > 1]:
                raise BadInput(
                    f"{name} has an unknown or repeated column, '{odd[0]}'. Use: {', '.join(_COLUMNS)}."
                )
            reader = csv.reader(
                (f"{each}\n" for each in lines[start + 1 :]),
                delimiter=delimiter,
                skipinitialspace=True,
                strict=True,
            )
            for fields in reader:
                number, cells = start + 1 + reader.line_num, [field.strip() for field in fields]
                if any(cells[len(headings) :]):
                    raise BadInput(
                        f"{name}, line {number}, has more fields than headings. Quote any with a "
                        f"'{delimiter}'."
                    )
                if any(cells) and not cells[0].startswith("#") and list(map(_column, cells)) != headings:
                    yield number, dict(zip(headings, cells, strict=False)), delimiter != ","
            return
    raise BadInput(f"{name} has no line of headings. Start it with: name,vram_gb,bandwidth_gb_s,price_usd")


def _changes(record: dict[str, str], where: str, decimal_comma: bool) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for column, text in record.items():
        if text.lower() in _BLANKS:
            continue
        if column == "format_version" and _number(text, False) != VERSION:
            raise BadInput(
                f"{where} is of format version {text}, and this release reads {VERSION}. Upgrade gputop-llm."
            )
        if column in _WORDS:
            changes[column] = next((word for word in _WORDS[column] if word.lower() == text.lower()), None)
            if changes[column] is None:
                raise BadInput(f"{where}: {column} is '{text}'. Write one of {', '.join(_WORDS[column])}.")
        elif column in NUMBER_COLUMNS:
            value, (field, unit) = _number(text, decimal_comma), NUMBER_COLUMNS[column]
            if value is None or not (0 if column in _MAY_BE_ZERO else 1e-3) <= value <= 1e7:
                raise BadInput(
                    f"{where}: {column} is '{text}'. Write a plain positive number, such as 1008 or 0.5."
                )
            changes[field] = value * unit if unit else round(value)
    return {"price_year": None} | changes if "price_usd" in changes else changes


def with_devices(cards: list[Card], name: str) -> list[Card]:
    """A line that names a known card changes only the figures that it gives."""
    cards, seen = list(cards), set[str]()
    try:
        for number, record, decimal_comma in _records(read_text_file(name, "--devices"), name):
            where, typed = f"{name}, line {number}", one_line(record.get("name", ""))
            changes = _changes(record, where, decimal_comma)
            if not name_key(typed) or name_key(typed) in seen or len(seen) >= MOST_DEVICES:
                raise BadInput(f"{where}: give each of at most {MOST_DEVICES:,} devices a name of its own.")
            seen.add(name_key(typed))
            known = next((card for card in cards if name_key(card.name) == name_key(typed)), None)
            if known is None and {"memory_bytes", "bandwidth"} <= changes.keys():
                cards.append(Card(typed, **changes))
                continue
            try:
                known = known or find_by_name(typed, cards)
            except BadInput as error:
                raise BadInput(f"{where}: a new device needs vram_gb and bandwidth_gb_s. {error}") from None
            cards[cards.index(known)] = replace(known, **changes)
    except csv.Error as error:
        raise BadInput(f"{name} is not valid CSV ({error}). Close its quotes.") from None
    return cards
