"""Undoing what copying from a README, a chat or a web page does to a file of data."""

import re


def without_fence(text: str) -> str:
    """Data without the code fence that came along from a README or a chat. Its lines keep their numbers."""
    fenced = re.fullmatch(r"(\s*)```[\w+-]*[ \t]*(\n.*\n)[ \t]*```\s*", text, re.DOTALL)
    return fenced[1] + fenced[2] if fenced else text


def plain_toml(text: str) -> str:
    """Without a fence, and without a web page's no-break spaces round its keys. Values stay as they are."""
    key_and_equals = r"""(?m)^[^\S\n]*(?:(?:[\w-]+|"[^"\n]*")[^\S\n]*=[^\S\n]*)?"""
    return re.sub(key_and_equals, lambda found: found[0].replace("\xa0", " "), without_fence(text))
