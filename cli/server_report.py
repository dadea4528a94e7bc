"""One report of a server's traffic, beside this machine's GPUs."""

import argparse
import queue
import sys

import msgspec
from msgspec.structs import replace

from gputop_llm.cli import options
from gputop_llm.cli.gpu_report import print_sample, sample_json
from gputop_llm.cli.output import print_json, print_rows
from gputop_llm.cli.run_json import Json, model_json
from gputop_llm.cli.session import Session
from gputop_llm.core import events as ev
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.folds.traffic import batch_text, figures
from gputop_llm.core.model import ENGINE_TITLES
from gputop_llm.core.roofline.verdict import Verdict, label
from gputop_llm.core.units import percent
from gputop_llm.reports.words.advice import no_verdict


def traffic_json(snapshot: Snapshot) -> Json | None:
    model, traffic = snapshot.model, snapshot.traffic
    if model is None or model.server is None or traffic is None:
        return None
    verdict = snapshot.in_flight.verdict if snapshot.in_flight else Verdict()
    counters = {name: value for name, value in msgspec.structs.asdict(traffic).items() if name != "t"}
    return counters | {
        "url": model.server.url,
        "local": not model.elsewhere,
        "model": model_json(model, None),
        "bound": verdict.bound,
        "ceiling_fraction": verdict.ceiling_fraction,
    }


def _print(snapshot: Snapshot) -> None:
    model, traffic, phase = snapshot.model, snapshot.traffic, snapshot.in_flight
    assert model and traffic
    rows = [
        ("server", f"{ENGINE_TITLES[model.engine]}, {model.name}, on {model.device_names}"),
        *figures(traffic),
    ]
    if phase and phase.verdict.bound != "unknown":
        rows.append(
            (
                "verdict",
                f"{label(phase.verdict.bound)} at {percent(phase.verdict.ceiling_fraction)}. "
                f"{batch_text(traffic)}",
            )
        )
    elif phase:
        rows.append(("verdict", no_verdict(model, phase)))
    print_rows([*rows, *([("note", traffic.missing)] if traffic.missing else [])], sys.stdout)
    if snapshot.sample and not model.elsewhere:
        print_sample(snapshot.sample)


def report_server(args: argparse.Namespace) -> int:
    """A rate takes two looks at the counters."""
    load, looks = options.load_request(args), 0
    events: queue.SimpleQueue[ev.Event] = queue.SimpleQueue()
    with Session(
        replace(load, server=replace(load.server, watch="once")), options.settings(args), 0.25, events.put
    ) as session:
        session.load(args.model)
        while looks < 2:
            event = events.get()
            if isinstance(event, ev.Failed):
                raise (BadInput if event.bad_input else Problem)(event.message)
            if isinstance(event, ev.Traffic) and event.error:
                raise Problem(event.error)
            looks += isinstance(event, ev.Traffic)
        snapshot = session.snapshot()
    if args.json:
        print_json(sample_json(snapshot.sample) | {"server": traffic_json(snapshot)})
    else:
        _print(snapshot)
    return 0
