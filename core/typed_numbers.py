"""Reading a number as people type it, or as a spreadsheet saves it."""

import math
import re

_COMMA_GROUPS = re.compile(r"[1-9]\d{0,2}(,\d{3})+(\.\d*)?")
_DECIMAL_COMMA = re.compile(r"(\d+|[1-9]\d{0,2}(\.\d{3})+),\d+")
_SPACED_GROUPS = re.compile(r"[1-9]\d{0,2}([\s'\u2019]\d{3})+([.,]\d*)?")


def without_currency(text: str) -> str:
    return re.sub(r"^(US)?\$|^USD|USD$|\$$", "", text.strip()).strip()


def may_be_thousands(text: str, marks: str = ".") -> bool:
    """Whether one of the marks stands where half of the world groups thousands: 1.500 is 1500 there."""
    return bool(re.fullmatch(rf"[1-9]\d{{0,2}}[{marks}]\d{{3}}", text.strip()))


def both_readings(text: str) -> str:
    """How to write each thing that a number such as 1.500 may mean."""
    whole = int(re.sub("[.,]", "", text))
    return f"Write {whole}, or {whole / 1000:.4f}."


def plain_digits(text: str) -> str:
    """The number as Python spells it: `8,192` and `8 192` give `8192`, and `0,7` gives `0.7`."""
    text = text.strip()
    if _SPACED_GROUPS.fullmatch(text):
        text = re.sub(r"[\s'\u2019]", "", text)
    if _COMMA_GROUPS.fullmatch(text):
        return text.replace(",", "")
    if _DECIMAL_COMMA.fullmatch(text):
        return text.replace(".", "").replace(",", ".")
    return text


def read_number(text: str) -> float | None:
    """None if the text is no finite number."""
    try:
        number = float(plain_digits(text))
    except ValueError:
        return None
    return number if math.isfinite(number) else None
