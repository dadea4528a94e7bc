import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Turn
from gputop_llm.core.folds.gaps import TIMELINE_SLOTS, Gaps
from gputop_llm.core.folds.history import POINTS
from gputop_llm.core.folds.state import KEPT_RUNS, State
from gputop_llm.core.recording import decode_event, encode
from tests.scenes import HOST, Scene, gpu, model


def test_rates_come_from_the_stamps():
    run = Scene(model()).run(100, 50.0, tokens=300, seconds=0.25, cached=100)
    assert (run.ttft_s, run.prefill.tok_s, run.decode.tok_s) == pytest.approx((0.25, 800, 50))
    assert (run.generated_tokens, run.cached_tokens, run.context_used) == (101, 100, 401)


def test_one_token_has_no_rate_and_a_cached_prompt_no_prefill():
    run = Scene(model()).run(0, tokens=50, cached=50)
    assert (run.decode.tok_s, run.prefill.tok_s, run.decode.verdict.bound) == (None, None, "unknown")


def test_the_chart_shows_the_recent_rate_and_a_run_shorter_than_a_sample():
    scene = Scene(model())
    scene.start()
    scene.decode(200, 100)
    scene.decode(40, 20)
    assert scene.snapshot().points[-1].tok_s == pytest.approx(20)
    quick = Scene(model())
    quick.run(10, 150.0)
    quick.wait(1)
    assert [(point.tok_s, point.bound) for point in quick.snapshot().points] == [
        (None, None), (pytest.approx(150), "memory"), (0, None),
    ]  # fmt: skip


def test_a_long_prefill_is_coloured_once_its_verdict_is_known():
    scene = Scene(model())
    scene.start(tokens=8000, seconds=1.2)
    assert [point.bound for point in scene.snapshot().points] == [None, "compute", "compute"]


def test_one_missing_sensor_makes_a_total_a_lower_bound():
    snapshot = Scene(None, [gpu(), gpu(1, power_w=None)]).snapshot()
    assert (snapshot.points[-1].power_w, snapshot.scope.power_partial, snapshot.scope.memory_partial) == (
        300,
        True,
        False,
    )


def test_a_refused_prompt_leaves_the_conversation_as_it_was():
    scene = Scene(model())
    scene.run(1, prompt="first")
    for again in (False, True):
        scene.emit(ev.Asked, "too long", replaces_last=again)
        scene.emit(ev.Failed, "no room", bad_input=True)
        assert (scene.snapshot().turns, scene.snapshot().status) == ((Turn("first", "The"),), "ready")


def test_a_dead_worker_keeps_the_text_and_the_figures_so_far():
    scene = Scene(model())
    scene.start()
    scene.decode(2, 10)
    scene.emit(ev.Failed, "died", fatal=True)
    snapshot = scene.snapshot()
    assert (snapshot.status, snapshot.turns[-1].answer, snapshot.runs[-1].finish_reason) == (
        "empty",
        "The roofline",
        "error",
    )


def test_history_is_bounded():
    scene = Scene(model())
    for _ in range(KEPT_RUNS + 20):
        scene.emit(ev.Cleared)
        scene.run(3, 1.0)
    snapshot = scene.snapshot()
    assert (len(snapshot.runs), len(snapshot.points), snapshot.runs[-1].number) == (
        KEPT_RUNS,
        POINTS,
        KEPT_RUNS + 20,
    )


def test_the_spread_is_exact_and_a_stall_survives_thinning():
    gaps = Gaps()
    for position in range(5000):
        gaps.add(position, 0.5 if position == 1234 else 0.02 if position % 50 == 0 else 0.01)
    spread = gaps.spread()
    assert (spread.median_s, spread.p99_s, spread.stalls) == (0.01, 0.02, 1)
    assert len(spread.timeline) <= TIMELINE_SLOTS and (1234, 0.5) in spread.timeline


EVENTS = [
    ev.LoadStarted(0, "m"),
    ev.Progress(1, "stage", 1, 2),
    ev.Loaded(1, model(), 1),
    ev.Unloaded(2),
    ev.Notice(2, "n"),
    ev.Failed(3, "f"),
    ev.Failed(3, "f", fatal=True),
    ev.Cleared(3),
    ev.Asked(4, "p"),
    ev.Asked(4, "p", True),
    ev.RunStarted(4, 9),
    ev.Prefilling(5, 3),
    ev.Prefilled(5, 9, 0, 0.1),
    ev.Token(6, "é\n"),
    ev.Token(7, "b"),
    ev.RunEnded(8, "stop"),
    ev.ProbeStarted(9),
    ev.ProbeStep(9, 1, 0.1),
    ev.ProbeEnded(9),
    ev.Sample(9, (gpu(),), HOST),
]


@pytest.mark.parametrize("event", EVENTS, ids=lambda event: type(event).__name__)
def test_every_event_crosses_the_wire_as_one_line(event):
    assert encode(event).count(b"\n") == 1
    assert decode_event(encode(event)) == event


@given(st.lists(st.sampled_from(EVENTS), max_size=40))
def test_the_fold_takes_events_in_any_order(events):
    state = State()
    for event in [EVENTS[0], EVENTS[2], *events]:
        state.apply(event)
        snapshot = state.snapshot()
        assert (snapshot.model is None) == (snapshot.status in ("empty", "loading"))


def test_only_the_latest_run_keeps_its_timeline():
    scene = Scene(model())
    for _ in range(3):
        scene.run(30, 100.0)
    runs = scene.snapshot().runs
    assert [len(run.spread.timeline) for run in runs] == [0, 0, 30]
    assert runs[0].spread.median_s == pytest.approx(runs[2].spread.median_s)
