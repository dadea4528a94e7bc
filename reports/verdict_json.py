"""What a verdict rests on, as parts of a run's JSON."""

import msgspec

from gputop_llm.core.folds.gains import batch_gain, fewer_bits_gain, half_context_gain
from gputop_llm.core.folds.run import Phase, Run
from gputop_llm.core.model import ModelInfo, RoofConditions
from gputop_llm.reports.formats import Json


def evidence_json(phase: Phase) -> Json:
    return {
        "tied_with": phase.verdict.tied_with,
        "overruled": phase.verdict.overruled,
        "roofs_disturbed": phase.demand and phase.demand.disturbed,
        "core_wait": phase.conditions.core_wait,
    }


def gains_json(run: Run | None) -> Json | None:
    if run is None or not run.decode.tok_s:
        return None
    return {
        "fewer_bits": fewer_bits_gain(run, run.decode),
        "batch_of_4": batch_gain(run),
        "half_context": half_context_gain(run),
    }


def short_probe_json(model: ModelInfo | None) -> Json | None:
    return msgspec.structs.asdict(model.probe) if model and model.probe else None


def roof_conditions_json(seen: RoofConditions | None) -> Json | None:
    if seen is None:
        return None
    return {
        "setup": seen.setup,
        "usual": {"bandwidth_bytes_s": seen.usual.bandwidth, "flops_s": seen.usual.compute},
        "other_cores": seen.other_cores,
        "disturbed": seen.disturbed,
        "date": seen.date,
    }
