"""`gputop-llm race`: speed, memory and damage of several models, side by side."""

import argparse
import sys
from functools import partial

from gputop_llm.cli import options
from gputop_llm.cli.display import add_display
from gputop_llm.cli.export import export_paths, write_new
from gputop_llm.cli.job_command import Events, JobCommand
from gputop_llm.cli.journal import Journal
from gputop_llm.cli.output import EXIT_FAILED, EXIT_INTERRUPTED, EXIT_USAGE, print_json, say
from gputop_llm.cli.prompt import read_prompt
from gputop_llm.cli.race_export import SUFFIXES, race_file, race_json, race_text
from gputop_llm.cli.race_plan import DEFAULT_PROMPT, add_lane_options, plan_race, race_settings
from gputop_llm.cli.race_session import RaceSession
from gputop_llm.cli.server_options import add_server
from gputop_llm.core import events as ev
from gputop_llm.core.display import Display
from gputop_llm.core.folds.race import RaceSnapshot

_EPILOG = """\
In a race, sampling is greedy unless --temperature is given, and --max-tokens is 128.

examples:
  gputop-llm race HuggingFaceTB/SmolLM2-360M-Instruct --quants F16,Q8_0,Q4_0
  gputop-llm race HuggingFaceTB/SmolLM2-360M-Instruct --quants F16,8.0bpw,4.0bpw
  gputop-llm race turboderp/Llama-3.1-8B-Instruct-exl2 --quants 8bpw,4bpw,3bpw
  gputop-llm race model.gguf --kv f16,q8,q4 --text essay.txt --export result.md
"""


def arguments() -> options.Parser:
    parser = options.Parser(
        "gputop-llm race", "Race two to six models on one prompt: speed, memory and damage.", _EPILOG
    )
    add_lane_options(parser)
    options.add_prompt(parser)
    options.add_results(parser, SUFFIXES)
    options.add_recording(parser)
    add_server(parser, one_model=False)
    options.add_loading(parser, kv=False)
    options.add_generation(parser)
    add_display(parser)
    return parser


def _show(session: RaceSession, prompt: str, display: Display) -> str:
    from gputop_llm.tui.terminal import show_race

    return show_race(session, prompt, display)


def _follow(labels: tuple[str, ...], events: Events) -> None:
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


def print_race(race: RaceSnapshot, as_json: bool) -> None:
    if as_json:
        print_json(race_json(race))
    elif any(lane.run or lane.error for lane in race.lanes):
        # Also after the screen closes, so that the result stays in the scrollback.
        say(race_text(race), sys.stdout)


def _status(race: RaceSnapshot) -> int:
    failures = [lane.snapshot.failure for lane in race.lanes if lane.snapshot.failure]
    if len(failures) == len(race.lanes) and all(failure.bad_input for failure in failures):
        return EXIT_USAGE
    return EXIT_FAILED if failures else 0


def main(args: argparse.Namespace) -> int:
    plan = plan_race(args, options.load_request(args), race_settings(args))
    prompt, paths = read_prompt(args) or DEFAULT_PROMPT, export_paths(args.export, SUFFIXES)
    command = JobCommand(args)
    with Journal("race", args, saves=command.on_screen) as journal:
        session = RaceSession(plan, listener=command.listener, journal=journal)
        status = command.see_through(
            session,
            partial(session.race, prompt),
            partial(_show, session, prompt),
            partial(_follow, plan.labels),
        )
        race = session.snapshot()
        try:
            # First, since the terminal may be gone.
            for path in paths if status != EXIT_INTERRUPTED else ():
                write_new(path, race_file(race, path.suffix.lower()))
        finally:
            print_race(race, args.json)
    return status or _status(race)
