"""What a race says of a lane that drafts."""

from gputop_llm.core.folds.race import Lane, RaceSnapshot, departure
from gputop_llm.core.folds.run import Run
from gputop_llm.reports.words.speculation import parting_sentence, speculation_summary


def _weights_and_cache(run: Run) -> tuple[object, ...]:
    model = run.model
    return model.name, model.format, model.engine, model.kv_element_bytes


def _against_plain(lane: Lane, run: Run, race: RaceSnapshot) -> str | None:
    """Against the lane that differs from it only in not drafting, if there is one."""
    for other in race.lanes:
        plain = other.finished_run
        if plain and not plain.speculation and _weights_and_cache(plain) == _weights_and_cache(run):
            text = "".join(piece for _, piece in other.tokens)
            departs_at = departure(list(lane.tokens), text, run.finish_reason == "stop")
            return parting_sentence(lane.label, run, departs_at)
    return None


def draft_sentences(race: RaceSnapshot) -> list[str]:
    sentences: list[str | None] = []
    for lane in race.lanes:
        run = lane.finished_run
        if run and run.speculation and not run.model.server:
            sentences += [
                f"{lane.label}: {speculation_summary(run.speculation)}",
                _against_plain(lane, run, race),
            ]
    return list(filter(None, sentences))
