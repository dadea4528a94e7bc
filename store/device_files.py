"""The user's own devices and prices: a CSV file, as a spreadsheet may have saved it."""

import csv
import re
import unicodedata
import warnings
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from gputop_llm.core.errors import BadInput, InputNote
from gputop_llm.core.fit.cards import Card, find_by_name, name_key
from gputop_llm.core.pasted import without_fence
from gputop_llm.core.text import one_line
from gputop_llm.core.typed_numbers import both_readings, may_be_thousands, read_number, without_currency
from gputop_llm.sensors.catalogue import NUMBER_COLUMNS
from gputop_llm.store.device_columns import WORD_COLUMNS, check_columns, columns_of, heading_key
from gputop_llm.store.text_files import read_text_file

VERSION = 1
MOST_DEVICES = 2000
_MOST_TITLE_LINES = 50
_BLANKS = ("", "-", "n/a", "na", "none", "null")
_MAY_BE_ZERO = ("nvlink_gb_s", "mig_slices", "price_usd", "launch_price_usd", "hourly_usd")
_OFTEN_THOUSANDS = ("price_usd", "launch_price_usd")
_SUMMARY = re.compile(
    r"(grand_|sub_?)?(totals?|sum|summe|gesamt|average|avg|mean|median)(_(cost|price|usd|of_\w+|all\w*))?"
)


def _find_headings(lines: list[str], name: str) -> tuple[int, str, list[str]]:
    """The index, delimiter and cells of the line of headings. Whatever stands above it is a title."""
    candidates = [
        (start, delimiter, next(csv.reader([line], delimiter=delimiter), []))
        for start, line in enumerate(lines[:_MOST_TITLE_LINES])
        for delimiter in ",;\t|"
    ]
    for start, delimiter, headings in candidates:
        columns = columns_of(headings)
        # A title may say "GPU" too, so another word for "name" counts only beside a column of figures.
        says_name = "name" in map(heading_key, headings) and len(headings) > 1
        if says_name or ("name" in columns and NUMBER_COLUMNS.keys() & columns):
            return start, delimiter, headings
    raise BadInput(f"{name} has no line of headings. Start it with: name,vram_gb,bandwidth_gb_s,price_usd")


def _records(text: str, name: str) -> Iterator[tuple[int, dict[str, str], bool]]:
    """Each line's number, its fields, and whether the file may use decimal commas."""
    lines = text.split("\n")
    start, delimiter, headings = _find_headings(lines, name)
    check_columns(headings, name)
    columns, keys = columns_of(headings), list(map(heading_key, headings))
    body = (f"{line}\n" for line in lines[start + 1 :])
    reader = csv.reader(body, delimiter=delimiter, skipinitialspace=True, strict=True)
    for fields in reader:
        number, cells = start + 1 + reader.line_num, [field.strip() for field in fields]
        if any(cells[len(columns) :]):
            raise BadInput(
                f"{name}, line {number}, has more fields than headings. Quote any with a '{delimiter}'."
            )
        if any(cells) and not cells[0].startswith("#") and list(map(heading_key, cells)) != keys:
            yield number, dict(zip(columns, cells, strict=False)), delimiter != ","


def _figure(text: str, column: str, where: str, decimal_comma: bool) -> float:
    digits = without_currency(text)
    if decimal_comma and may_be_thousands(digits, ".,"):
        raise BadInput(f"{where}: {column} is '{text}', which is ambiguous. {both_readings(digits)}")
    if column in _OFTEN_THOUSANDS and may_be_thousands(digits):
        note = f"{where}: {column} '{text}' was read as {float(digits):g}. {both_readings(digits)}"
        warnings.warn(note, InputNote, stacklevel=2)
    value = read_number(digits)
    if value is None or not (0 if column in _MAY_BE_ZERO else 1e-3) <= value <= 1e7:
        raise BadInput(f"{where}: {column} is '{text}'. Write a plain positive number, such as 1008 or 0.5.")
    return value


def _changes(record: dict[str, str], where: str, decimal_comma: bool) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for column, text in record.items():
        if text.lower() in _BLANKS:
            continue
        if column == "format_version" and read_number(text) != VERSION:
            raise BadInput(
                f"{where} is of format version {text}, and this release reads {VERSION}. Upgrade gputop-llm."
            )
        if column in WORD_COLUMNS:
            words = WORD_COLUMNS[column]
            changes[column] = next((word for word in words if word.lower() == text.lower()), None)
            if changes[column] is None:
                raise BadInput(f"{where}: {column} is '{text}'. Write one of {', '.join(words)}.")
        elif column in NUMBER_COLUMNS:
            field, unit = NUMBER_COLUMNS[column]
            value = _figure(text, column, where, decimal_comma)
            changes[field] = value * unit if unit else round(value)
    return {"price_year": None} | changes if "price_usd" in changes else changes


def _device_lines(name: str) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Where each device stands, its name, and the figures given for it."""
    seen: set[str] = set()
    # macOS may save an accent as a character of its own, which a typed name would not match.
    text = unicodedata.normalize("NFC", without_fence(read_text_file(name, "--devices")))
    for number, record, decimal_comma in _records(text, name):
        where, typed = f"{name}, line {number}", one_line(record.get("name", ""))
        label = typed or next(filter(None, record.values()), "")
        if _SUMMARY.fullmatch(heading_key(label)):
            warnings.warn(f"{where}: '{label}' is no device, so it was skipped.", InputNote, stacklevel=2)
            continue
        changes, key = _changes(record, where, decimal_comma), name_key(typed)
        if not key or key in seen:
            fault = f"'{typed}' is listed twice" if key else "the device has no name"
            raise BadInput(f"{where}: {fault}. Give each device a name of its own.")
        if len(seen) >= MOST_DEVICES:
            raise BadInput(f"{where}: a list holds at most {MOST_DEVICES:,} devices. Shorten it.")
        seen.add(key)
        yield where, typed, changes


def with_devices(cards: list[Card], name: str) -> list[Card]:
    """A line that names a known card changes only the figures that it gives."""
    cards = list(cards)
    places = {name_key(card.name): place for place, card in reversed(list(enumerate(cards)))}
    try:
        for where, typed, changes in _device_lines(name):
            place = places.get(name_key(typed))
            if place is None and {"memory_bytes", "bandwidth"} <= changes.keys():
                cards.append(Card(typed, **changes))
                continue
            if place is None:
                place = cards.index(_loosely_named(typed, cards, where))
            cards[place] = replace(cards[place], **changes)
    except csv.Error as error:
        raise BadInput(f"{name} is not valid CSV ({error}). Close its quotes.") from None
    return cards


def _loosely_named(typed: str, cards: list[Card], where: str) -> Card:
    try:
        return find_by_name(typed, cards)
    except BadInput as error:
        raise BadInput(f"{where}: a new device needs vram_gb and bandwidth_gb_s. {error}") from None
