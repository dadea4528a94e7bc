"""The Prometheus text format, for the few series that are wanted."""

import contextlib
import math
from collections.abc import Container, Iterator
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families


class Series(NamedTuple):
    name: str
    labels: dict[str, str]
    value: float


def read_series(text: str, wanted: Container[str]) -> Iterator[Series]:
    """Line by line: the parser is slow, and one bad line would otherwise cost them all."""
    for line in text.split("\n"):
        if line.partition("{")[0].partition(" ")[0] in wanted:
            with contextlib.suppress(ValueError, IndexError, OverflowError):
                for family in text_string_to_metric_families(line):
                    for sample in family.samples:
                        if math.isfinite(sample.value):
                            yield Series(sample.name, sample.labels, float(sample.value))
