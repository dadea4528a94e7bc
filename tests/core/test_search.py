"""The search, on a made-up machine whose rates the test states."""

import shlex
import subprocess

import pytest
from msgspec.structs import replace

from gputop_llm.core import events as ev
from gputop_llm.core.commands import Load
from gputop_llm.core.folds.tune import TuneState
from gputop_llm.core.model import ModelInfo, Placement, Rates, Roofs
from gputop_llm.core.roofline.verdict import Roofline
from gputop_llm.core.search import Search
from gputop_llm.core.shape import Attention, Layer, ModelShape, Weights
from gputop_llm.core.sweep import Cell
from gputop_llm.core.trial import Stream
from gputop_llm.core.tuning import contest
from gputop_llm.core.tuning.goal import Goal
from gputop_llm.core.tuning.space import Situation, options
from gputop_llm.engines.llamacpp.settings import as_loaded, idle_cpu_moe
from gputop_llm.reports.tune import tune_json, tune_text
from gputop_llm.reports.words.tune_commands import run_command

LAYER = Layer(
    Weights(10**6, 5 * 10**5, 5 * 10**5), Weights(8 * 10**6, 4 * 10**6, 4 * 10**6), Attention(512, 1024)
)
SHAPE = ModelShape("moe", (LAYER,) * 16, Weights(10**6, 5 * 10**5, 5 * 10**5), expert_share=0.25)
CELL = Cell(32, 2, depth=1000)


def model(device="cpu", bandwidth=None):
    place = Placement(device, device, tuple(range(16)), True, Roofs(given=Rates(bandwidth)))
    return ModelInfo(
        "m", "F16", "llamacpp", "1", "", 4096, SHAPE, (place,), threads=3, cores=4, file="/m.gguf"
    )


class Machine:
    """`rate(load, purpose)` gives decode tok/s, or None for a failure."""

    def __init__(self, rate, goal=Goal(), kl=lambda load: 0, turns=999):  # noqa: B008
        self.rate, self.kl, self.left, self.order = rate, kl, turns, []
        self.state = TuneState()
        self.snapshot = self.state.snapshot
        for event in (
            ev.TuneStarted(0, Load("m"), goal, "1", ""),
            ev.Entered(0, Load("m")),
            ev.JobSized(0, CELL),
        ):
            self.state.apply(event)
        self.take_turn(0, "search", 0)

    def enter(self, *entry):
        self.state.apply(ev.Entered(0, *entry))
        return len(self.snapshot().contenders) - 1

    def take_turn(self, index, purpose, seed):
        self.order.append(index)
        self.left -= 1
        rate = self.rate(self.snapshot().contenders[index].load, purpose)
        self.state.apply(ev.TurnStarted(0, index, purpose))
        if rate is None:
            self.state.apply(ev.Judged(0, index, "failed", error="No room."))
            return False
        self.state.apply(ev.Loaded(0, model(), 1))
        self.state.apply(ev.Measured(0, (Stream(0, 32, 0, 2, (1, 1 + 1 / rate)),)))
        return True

    def has_time(self, turns, purpose):
        return turns <= self.left

    def has_time_for(self, indexes, purpose):
        return self.has_time(len(indexes), purpose)

    def divergence(self, index):
        return self.kl(self.snapshot().contenders[index].load)

    def judge(self, *verdict):
        self.state.apply(ev.Judged(0, *verdict))

    def skip(self, *why):
        self.state.apply(ev.Skipped(0, *why))

    def situation(self):
        now = self.snapshot()
        return Situation(now.contenders[now.leader].load, model(), 10, now.goal, CELL, 4, 0, "m")

    def result(self):
        search = Search(self)
        search.vary_each_setting()
        search.prove()
        self.state.apply(ev.TuneEnded(1, False))
        return tune_json(self.snapshot())


def test_gains_combine_and_only_fresh_turns_are_quoted():
    def rate(load, purpose):
        if load.draft:
            return None
        lucky = 1.5 if purpose == "search" and load.flash_attn == "off" else 1
        return 10 * {4: 1.2, 2: 0.5}.get(load.threads, 1) * (1.25 if load.flash_attn == "off" else 1) * lucky

    machine = Machine(rate)
    result = machine.result()
    assert result["best"]["command"] == "gputop-llm run m --threads 4 --flash-attn off"
    assert (result["gain"], result["best"]["decode_tok_s"]) == pytest.approx((1.5, 15))
    assert machine.order[1:8] == [0, 1, 2, 1, 0, 0, 1]  # Back and forth, and the hopeless one only once.
    assert (result["trials"][-1]["outcome"], result["trials"][-1]["error"]) == ("failed", "No room.")
    assert "--threads 4 --threads-batch 4 --n-gpu-layers 9999 --flash-attn off" in tune_text(
        machine.snapshot()
    )


@pytest.mark.parametrize(("in_search", "afresh"), [(1.02, 1.02), (1.4, 1.0)], ids=["tie", "luck"])
def test_the_start_wins_a_tie_and_outlasts_luck(in_search, afresh):
    gains = {"search": in_search, "proof": afresh}
    result = Machine(lambda load, purpose: 10 * gains[purpose] if load.threads == 4 else 10).result()
    assert (result["best"]["command"], result["gain"]) == ("gputop-llm run m", 1)


@pytest.mark.parametrize(
    ("max_kl", "name", "kv"), [(None, "m", "f16"), (0.01, "m:Q8_0", "f16"), (1, "m:Q4_0", "q8")]
)
def test_quality_is_spent_only_as_allowed(max_kl, name, kv):
    speed, damage = {"m:Q8_0": 20, "m:Q4_0": 30}, {"m:Q8_0": 0.005, "m:Q4_0": 0.2}
    machine = Machine(
        lambda load, _: speed.get(load.model, 10) * (1.1 if load.kv == "q8" else 1),
        Goal(max_kl=max_kl),
        lambda load: damage.get(load.model, 0) + 0.008 * (load.kv == "q8"),
    )
    settings = machine.result()["best"]["settings"]
    assert (settings["model"], settings["kv"]) == (name, kv)


def test_a_spent_budget_keeps_the_leader_and_quotes_no_gain():
    result = Machine(lambda load, _: 20 if load.threads == 4 else 10, turns=7).result()
    assert (result["best"]["settings"]["threads"], result["gain"]) == (4, None)
    assert any("budget" in skip["reason"] for skip in result["skipped"])


def test_a_model_too_large_gets_the_fewest_experts_in_ram_in_few_loads():
    machine = Machine(lambda load, _: 10 if load.cpu_moe >= 11 else None)
    found = Search(machine).fit(SHAPE)
    assert machine.snapshot().contenders[found].load == Load("m", cpu_moe=11) and len(machine.order) <= 7


def test_the_roofline_prunes_only_what_cannot_win():
    on_gpu = model("GPU-1", 1e9)
    ceiling = 2 / Roofline(on_gpu).decode(1033, 2).memory_s
    now = Situation(Load("m"), on_gpu, 0.99 * ceiling, Goal(max_kl=1), CELL, 4, 1, None)
    assert (options("flash_attn", now), options("threads", now)) == ("at_roof", "all_on_gpu")
    for share in (0.9, 1.1):
        assert options("flash_attn", now._replace(rate=share * ceiling)) == [Load("m", flash_attn="off")]
    assert options("kv", now._replace(cell=Cell(1, 2))) == "small_cache" != options("kv", now)


@pytest.mark.parametrize(
    ("rounds", "won"),
    [
        ([3], False),
        ([1.3, 1.4], True),
        ([1.1, 1.1], False),
        ([1.1, 1.2, 0.99], False),
        ([1.1] * 4 + [0.9], True),
    ],
)
def test_one_noisy_round_decides_nothing(rounds, won):
    assert contest.wins(rounds) == won


def test_experts_in_ram_count_on_the_cpu():
    plain = model("GPU-1", 1e9)
    moved = as_loaded(plain, Load("m", cpu_moe=4), "f")
    cpu, gpu = moved.placements
    assert cpu.only_experts == gpu.without_experts == (0, 1, 2, 3) and cpu.layers == ()
    moved = replace(moved, placements=(replace(cpu, roofs=Roofs(given=Rates(1e8))), gpu))
    before, after = Roofline(plain).decode(1), Roofline(moved).decode(1)
    assert after.work.bytes == before.work.bytes
    assert after.memory_s - before.memory_s == pytest.approx(8e6 / 1e8 - 8e6 / 1e9)
    assert idle_cpu_moe(moved, Load("m", cpu_moe=4)) is None
    assert "no experts on a GPU" in idle_cpu_moe(model(), Load("m", cpu_moe=4))


@pytest.mark.parametrize("name", ["a b'c$(echo d);.gguf", "new\nline\x1b[2J'\\.gguf", "ü.gguf"])
def test_a_pasted_line_gives_back_the_name(name):
    line = run_command(Load(name))
    assert line.isprintable()
    echoed = subprocess.check_output(
        ["bash", "-c", line.replace("gputop-llm run", "printf %s", 1)], text=True
    )
    assert echoed == name
    assert shlex.split(run_command(Load("-x.gguf")))[2] == "./-x.gguf"
