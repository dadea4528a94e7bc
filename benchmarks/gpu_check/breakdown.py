"""A breakdown by CUDA events, which the stand-ins cannot show to be on the right stream."""

from benchmarks.gpu_check.bench import PROMPT, Bench, settled
from gputop_llm.core.events import Event
from gputop_llm.core.folds.breakdown import breakdown
from gputop_llm.reports.breakdown import breakdown_lines

_PARTS = ["attention", "cache", "feed_forward", "head", "sampling", "host"]


def check(bench: Bench) -> None:
    events: list[Event] = []
    with bench.session(bench.model("exl2-4bit"), 16 if bench.toy else 128, events=events) as session:
        settled(session)
        session.ask(PROMPT)
        settled(session)
        session.break_down()
        run = settled(session).run
        session.rerun()
        again = settled(session).run
    report = bench.report
    report.record("breakdown", "dashboard", events)
    result = breakdown(run) if run else None
    if run is None or again is None or result is None:
        report.check("a breakdown is taken", False, str(run and run.step_times))
        return
    for line in breakdown_lines(run, 200)[1:]:
        report.note("breakdown", line)
    names = [part.name for part in result.parts]
    report.check("every part is timed", names == _PARTS, ", ".join(names))
    report.check(
        "the model runs on afterwards", again.generated_tokens == run.generated_tokens, again.answer[:60]
    )
    ratio = result.timed_s / result.plain_s
    report.check("the parts add up to a plain step", not result.is_rough, f"{ratio:.2f} times", speed=True)
    # Events on an idle stream would time the launches alone, which are far quicker than the reads.
    weights = result.part("feed_forward")
    fraction = (weights.roof_fraction if weights else None) or 0
    report.check(
        "the events time the GPU's work", 0.2 <= fraction <= 1.15, f"{fraction:.0%} of the roof", speed=True
    )
