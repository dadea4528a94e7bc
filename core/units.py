"""Figures as people read them. A missing figure is a dash, never a zero."""

import math

MISSING = "-"
GIB = 2**30


def number(value: float | None) -> str:
    """Three significant digits or more; two below 0.1."""
    if value is None or not math.isfinite(value):
        return MISSING
    if value == 0 or abs(value) >= 99.95:
        return f"{value:,.0f}"
    if abs(value) < 0.1:
        return f"{value:.2g}"
    return f"{value:.1f}" if abs(value) >= 9.995 else f"{value:.2f}"


def rough(value: float | None) -> str:
    """Two digits: a third would claim more than is known."""
    if value is None:
        return MISSING
    return f"{float(f'{value:.2g}'):,.0f}" if value >= 9.95 else f"{value:.2g}"


def whole(value: float | None, unit: str = "") -> str:
    return MISSING if value is None else f"{value:,.0f}{unit}"


def counted(count: int, noun: str) -> str:
    plural = "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{'' if count == 1 else plural}"


def percent(fraction: float | None) -> str:
    if fraction is None:
        return MISSING
    return "<1%" if 0 < fraction < 0.005 else f"{fraction:.0%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return MISSING
    return f"{number(seconds * 1000)} ms" if seconds < 0.9995 else f"{number(seconds)} s"


def _prefix(value: float) -> tuple[float, str]:
    for scale, prefix in ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k")):
        if value >= scale:
            return scale, prefix
    return 1, ""


def decimal(value: float | None, unit: str) -> str:
    """With a decimal prefix, as bandwidths and FLOP rates are published."""
    if value is None or not math.isfinite(value):
        return MISSING
    scale, prefix = _prefix(value)
    return f"{number(value / scale)} {prefix}{unit}"


def out_of(value: float | None, limit: float | None, unit: str) -> str:
    """`645 of 936 GB/s`: both figures in the limit's unit, unless the first would vanish in it."""
    if value is None or limit is None:
        return decimal(value, unit)
    scale, prefix = _prefix(limit)
    if 0 < value < scale / 10:
        return f"{decimal(value, unit)} of {decimal(limit, unit)}"
    return f"{number(value / scale)} of {number(limit / scale)} {prefix}{unit}"


def gib(size: float | None) -> str:
    return MISSING if size is None else f"{size / GIB:.1f}"


def binary(size: float | None) -> str:
    """Memory in use, in the units of nvidia-smi."""
    if size is None:
        return MISSING
    if 0 < size < 2**20:
        return "<1 MiB"
    return f"{size / 2**20:,.0f} MiB" if size < GIB else f"{size / GIB:.1f} GiB"


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"
