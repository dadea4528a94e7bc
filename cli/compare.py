"""`gputop-llm compare`: two saved results side by side, and a regression gate."""

import argparse
import sys

import msgspec

from gputop_llm.cli import options
from gputop_llm.cli.output import EXIT_FAILED, aligned, print_json, say
from gputop_llm.cli.saved_results import read_result
from gputop_llm.core.comparison import Difference, Result, differences, setup_changes
from gputop_llm.core.errors import BadInput
from gputop_llm.core.text import one_line
from gputop_llm.core.units import MISSING, counted, number
from gputop_llm.reports.words.bench import setting_text

_EPILOG = """\
Each file is the JSON or the recording of a bench, a run or a race.
Only a bench has repeats to judge noise by.

example:
  gputop-llm bench model.gguf --like old.json --export new.json
  gputop-llm compare old.json new.json --fail-below 0.95
"""
_MARKS = {"faster": "FASTER", "slower": "SLOWER", "failed": "FAILED"}


def _row(difference: Difference) -> list[str]:
    return [
        one_line(difference.cell),
        number(difference.old_tok_s),
        number(difference.new_tok_s),
        MISSING if difference.ratio is None else f"{difference.ratio:.2f}x",
        MISSING if difference.noise is None else f"±{difference.noise:.0%}",
        _MARKS.get(difference.change, ""),
    ]


def _notes(old: Result, new: Result, found: list[Difference]) -> list[str]:
    notes = []
    if any(difference.change == "noise unknown" for difference in found):
        notes.append(
            "Noise is unknown without repeats, so those rows are not marked. Use `bench --repeat 3`."
        )
    for name, one, other in (("OLD", old, new), ("NEW", new, old)):
        notes += [f"Only in {name}: {cell}." for cell in one.entries if cell not in other.entries]
        notes += [f"{name} failed at {cell}. {e.error}" for cell, e in one.entries.items() if e.error]
        if disturbed := sum(entry.disturbed for entry in one.entries.values()):
            notes.append(f"{name} has warnings on {counted(disturbed, 'cell')}.")
    return notes


def _gate(found: list[Difference], least: float) -> tuple[bool, str]:
    if failing := sum(difference.falls_below(least) for difference in found):
        return False, f"FAIL: {counted(failing, 'figure')} below {least:g} of OLD."
    doubtful = sum(difference.ratio is not None and difference.ratio < least for difference in found)
    doubt = (
        f" Noise explains {counted(doubtful, 'drop')} past it; raise --repeat to settle that."
        if doubtful
        else ""
    )
    return True, f"PASS: nothing is clearly below {least:g} of OLD.{doubt}"


def arguments() -> options.Parser:
    parser = options.Parser("gputop-llm compare", "Set two saved results side by side.", _EPILOG)
    parser.add_argument("old", metavar="OLD")
    parser.add_argument("new", metavar="NEW")
    parser.add_argument(
        "--fail-below",
        type=options.within(float, 0.01, 10),
        metavar="RATIO",
        help="exit with 1 if NEW / OLD is below this by more than noise, or if a cell fails now",
    )
    options.add_json(parser)
    return parser


def main(args: argparse.Namespace) -> int:
    old, new = read_result(args.old), read_result(args.new)
    found, changes = differences(old, new), setup_changes(old, new)
    if not any(difference.old_tok_s for difference in found):
        raise BadInput(
            f"{args.new} has no cell that {args.old} measured. Measure the same ones with `bench MODEL "
            "--like "
            f"{args.old}`."
        )
    passed, outcome = _gate(found, args.fail_below) if args.fail_below else (None, "")
    notes = _notes(old, new, found)
    if args.json:
        print_json({
            "rows": msgspec.to_builtins(found),
            "setup_changes": {name: {"old": was, "new": now} for name, (was, now) in changes.items()},
            "notes": notes,
            "passed": passed,
        })  # fmt: skip
    else:
        lines = []
        for phase in ("decode", "prefill"):
            header = [f"{phase}, tok/s", "OLD", "NEW", "ratio", "noise", ""]
            lines += [*aligned([header, *(_row(each) for each in found if each.phase == phase)]), ""]
        rows = [
            [one_line(name), *(one_line(setting_text(v)) for v in pair)] for name, pair in changes.items()
        ]
        lines += aligned([["set-up", "OLD", "NEW"], *rows], 3) if rows else ["The set-up is the same."]
        say("\n".join([*lines, *map(one_line, notes), outcome]).rstrip(), sys.stdout)
    return EXIT_FAILED if passed is False else 0
