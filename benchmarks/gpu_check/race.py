"""A real race of the three formats, which also proves scoring on the GPU."""

from benchmarks.gpu_check.bench import FORMATS, PATIENCE_S, Bench, wait_until
from gputop_llm.core.commands import Load, Sampling, Settings
from gputop_llm.core.events import Event
from gputop_llm.reports.words.race import conclusion
from gputop_llm.requests.race import DEFAULT_PROMPT, built_in_text
from gputop_llm.runtime.race import RacePlan, RaceSession


def check(bench: Bench) -> None:
    loads = tuple(Load(str(folder), "exllamav2", bench.context) for folder in bench.models(*FORMATS))
    settings = Settings(16 if bench.toy else 256, Sampling(temperature=0), ignore_eos=True, raw=True)
    events: list[Event] = []
    session = RaceSession(RacePlan(tuple(FORMATS), loads, settings, built_in_text()), listener=events.append)
    try:
        session.race(DEFAULT_PROMPT)
        wait_until(lambda: (race := session.snapshot()).number and not race.running, PATIENCE_S)
    finally:
        session.close()
        session.wait()
    bench.report.record("race", "race", events)
    race = session.snapshot()
    for sentence in conclusion(race):
        bench.report.note("conclusion", sentence)
    kls = [lane.quality.kl_mean for lane in race.lanes if lane.quality]
    ordered = len(kls) == len(FORMATS) and kls[0] < kls[1] < kls[2]
    bench.report.check("every lane is scored, and fewer bits do more damage", ordered, f"KL {kls}")
