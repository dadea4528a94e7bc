"""Checking today's names against the frozen lists in tests/fixtures/released.

A line is `module:name` or `module:Class.member`, then its parameters if it is callable; `=` marks a default.
Run as a script, it prints each line of a list that no longer holds.
"""

import importlib
import inspect
import sys
import warnings
from pathlib import Path

_STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def parameters(value):
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return None
    return [
        _STARS.get(each.kind, "") + each.name + ("" if each.default is each.empty else "=")
        for each in signature.parameters.values()
    ]


def still_takes(old, new):
    """Whether every call that `old` allowed is allowed by `new`, by position and by keyword."""
    kept = all(now in (was, f"{was}=") for was, now in zip(old, new, strict=False))
    return (
        kept and len(new) >= len(old) and all(each.endswith("=") or "*" in each for each in new[len(old) :])
    )


def fault_of(line):
    name, _, listed = line.partition(" ")
    module, _, path = name.partition(":")
    try:
        value = importlib.import_module(f"gputop_llm.{module}")
        for step in filter(None, path.split(".")):
            fields = getattr(value, "__annotations__", {}) if inspect.isclass(value) else {}
            value = None if step in fields and not hasattr(value, step) else getattr(value, step)
    except (ImportError, AttributeError) as error:
        return str(error)
    if listed:
        now = parameters(value)
        if now is None or not still_takes(listed.strip("()").split(), now):
            return f"now takes {now}"
    return None


if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    for line in Path(sys.argv[1]).read_text().splitlines():
        fault = fault_of(line)
        if fault:
            print(f"{line}: {fault}")
