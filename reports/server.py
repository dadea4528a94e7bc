"""A server's traffic as JSON and as text."""

import msgspec

from gputop_llm.core.folds.state import Snapshot
from gputop_llm.core.folds.traffic import batch_text, figures
from gputop_llm.core.roofline.verdict import Verdict
from gputop_llm.core.units import percent
from gputop_llm.reports.formats import Json, labelled
from gputop_llm.reports.gpus import sample_text
from gputop_llm.reports.run_json import model_json
from gputop_llm.reports.words.advice import no_verdict
from gputop_llm.reports.words.counts import count_caveat
from gputop_llm.reports.words.explain import verdict_label
from gputop_llm.reports.words.server_advice import watching_advice


def traffic_json(snapshot: Snapshot) -> Json | None:
    model, traffic = snapshot.model, snapshot.traffic
    if model is None or model.server is None or traffic is None:
        return None
    verdict = snapshot.in_flight.verdict if snapshot.in_flight else Verdict()
    counters = {name: value for name, value in msgspec.structs.asdict(traffic).items() if name != "t"}
    return counters | {
        "url": model.server.url,
        "local": not model.elsewhere,
        "flags": dict(model.server.flags),
        "model": model_json(model, None),
        "bound": verdict.bound,
        "evidence": verdict.evidence,
        "ceiling_fraction": verdict.ceiling_fraction,
        "advice": [advice.to_json() for advice in watching_advice(snapshot)],
    }


def traffic_text(snapshot: Snapshot, width: int) -> str:
    model, traffic, phase = snapshot.model, snapshot.traffic, snapshot.in_flight
    assert model and traffic
    rows = [
        ("server", f"{model.title}, {model.name}, on {model.device_names}"),
        *figures(traffic),
    ]
    if phase and phase.verdict.bound != "unknown":
        near = phase.verdict.ceiling_fraction
        verdict = verdict_label(phase.verdict) + (" (a hint)" if near is None else f" at {percent(near)}")
        rows.append(("verdict", f"{verdict}. {batch_text(traffic)}"))
    elif phase:
        rows.append(("verdict", no_verdict(model, phase)))
    rows += [("advice", advice.text) for advice in watching_advice(snapshot)]
    if caveat := count_caveat(model):
        rows.append(("note", caveat))
    if traffic.missing:
        rows.append(("note", traffic.missing))
    lines = labelled(rows, width)
    if snapshot.sample and not model.elsewhere:
        lines.append(sample_text(snapshot.sample, width))
    return "\n".join(lines)
