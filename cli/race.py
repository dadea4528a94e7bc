"""`gputop-llm race`: speed, memory and damage of several models, side by side."""

import argparse
import queue
import sys
from pathlib import Path

from gputop_llm.cli import options
from gputop_llm.cli.output import (
    EXIT_FAILED,
    EXIT_INTERRUPTED,
    EXIT_USAGE,
    EXITS,
    has_terminal,
    print_json,
    say,
)
from gputop_llm.cli.prompt import read_prompt
from gputop_llm.cli.race_export import export, export_path, race_json, race_text
from gputop_llm.cli.race_plan import DEFAULT_PROMPT, add_lane_options, plan_race, race_settings
from gputop_llm.cli.race_session import RaceSession
from gputop_llm.core import events as ev
from gputop_llm.core.race import RaceSnapshot

_EPILOG = """\
In a race, sampling is greedy unless --temperature is given, and --max-tokens is 128.

examples:
  gputop-llm race HuggingFaceTB/SmolLM2-360M-Instruct --quants F16,Q8_0,Q4_0
  gputop-llm race turboderp/Llama-3.1-8B-Instruct-exl2 --quants 8bpw,4bpw,3bpw
  gputop-llm race model.gguf --kv f16,q8,q4 --text essay.txt --export result.md
"""


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = options.Parser(
        "gputop-llm race", "Race two to six models on one prompt: speed, memory and damage.", _EPILOG
    )
    add_lane_options(parser)
    options.add_prompt(parser)
    options.add_json(parser)
    parser.add_argument("--plain", action="store_true", help="print the result, even on a terminal")
    parser.add_argument(
        "--export",
        action="append",
        default=[],
        metavar="FILE",
        help="save the result as .json, .md or .svg; repeatable",
    )
    options.add_model_options(parser, kv=False)
    return parser.parse_intermixed_args(argv)


def _follow(events: "queue.SimpleQueue[ev.Event]", labels: tuple[str, ...]) -> None:
    """Say what each lane is doing, until the race ends."""
    label, said = "", None
    while not isinstance(event := events.get(), ev.RaceEnded):
        if isinstance(event, ev.LaneStarted):
            label = labels[event.index]
        elif isinstance(event, ev.Progress | ev.RunStarted):
            stage = event.stage if isinstance(event, ev.Progress) else "Answering"
            if (label, stage) != said:
                say(f"{label}: {stage}")
                said = label, stage


def _export(paths: list[Path], race: RaceSnapshot) -> None:
    for path in paths:
        if path.suffix.lower() == ".svg":
            from gputop_llm.tui.race_picture import race_svg

            export(path, race, race_svg(race))
        else:
            export(path, race)


def _status(race: RaceSnapshot) -> int:
    failures = [lane.snapshot.failure for lane in race.lanes if lane.snapshot.failure]
    if len(failures) == len(race.lanes) and all(failure.bad_input for failure in failures):
        return EXIT_USAGE
    return EXIT_FAILED if failures else 0


def main(argv: list[str]) -> int:
    args = _parse(argv)
    plan = plan_race(args, options.load_request(args), race_settings(args))
    prompt, paths = (
        read_prompt(args) or DEFAULT_PROMPT,
        [export_path(name) for name in dict.fromkeys(args.export)],
    )
    on_screen = has_terminal() and not args.json and not args.plain
    events: queue.SimpleQueue[ev.Event] = queue.SimpleQueue()
    session, status = RaceSession(plan, listener=None if on_screen else events.put), None
    try:
        session.race(prompt)
        if on_screen:
            from gputop_llm.tui.terminal import show_race

            status = EXITS[show_race(session, prompt)]
        else:
            _follow(events, plan.labels)
    except KeyboardInterrupt:
        status = EXIT_INTERRUPTED
    finally:
        session.close()
        session.wait()
    race = session.snapshot()
    if args.json:
        print_json(race_json(race))
    elif any(lane.run or lane.error for lane in race.lanes):
        # Also after the screen closes, so that the result stays in the scrollback.
        say(race_text(race), sys.stdout)
    if paths and status != EXIT_INTERRUPTED:
        _export(paths, race)
    return status or _status(race)
