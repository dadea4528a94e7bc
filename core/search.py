"""The search: one setting at a time against the best so far, and then the winner against the start."""

from collections.abc import Sequence
from statistics import median
from typing import Literal, Protocol

from msgspec.structs import replace

from gputop_llm.core.commands import Load
from gputop_llm.core.folds.tune import TuneSnapshot
from gputop_llm.core.shape import ModelShape
from gputop_llm.core.tuning import contest, space
from gputop_llm.core.tuning.goal import Knob, Outcome, PhaseName, SkipReason

Purpose = Literal["search", "proof"]


class Arena(Protocol):
    """Where contenders run. It judges one that fails or runs out of time by itself."""

    def snapshot(self) -> TuneSnapshot: ...
    def enter(self, load: Load, knob: Knob, phase: PhaseName, against: int) -> int: ...
    def take_turn(self, index: int, purpose: Purpose, seed: int) -> bool:
        """False if it gave no figure."""

    def has_time(self, turns: int, purpose: Purpose) -> bool:
        """For that many more turns. A search leaves time for the proof."""

    def has_time_for(self, indexes: Sequence[int], purpose: Purpose) -> bool:
        """For a turn of each of these contenders."""

    def divergence(self, index: int) -> float | None:
        """Its mean KL divergence from the starting point; None if that could not be had."""

    def judge(self, index: int, outcome: Outcome, ratio: float | None, kl: float | None = None) -> None: ...
    def skip(self, knob: Knob, reason: SkipReason) -> None: ...
    def situation(self) -> space.Situation: ...


class Search:
    def __init__(self, arena: Arena) -> None:
        self._arena = arena
        self._seed = 0

    def fit(self, shape: ModelShape) -> int | None:
        """By bisection, the contender with the most on the GPU that runs. None if none does."""
        now = self._arena.snapshot()
        ladder = space.offload_ladder(now.contenders[0].load, shape)
        start = ladder.index(now.contenders[0].load) if now.contenders[0].load in ladder else None
        low, high, found = 0, len(ladder), None
        if start is not None:
            low, high = (start + 1, high) if now.best is None else (0, start)
        rung = low if low == 0 else (low + high) // 2  # Everything may simply fit.
        while low < high and (self._arena.has_time(1, "search") or (found is None and now.best is None)):
            index = self._arena.enter(ladder[rung], "offload", now.goal.phase, 0)
            if self._arena.take_turn(index, "search", 0):
                if found is not None:
                    self._arena.judge(found, "tied", None)
                found, high = index, rung
            else:
                low = rung + 1
            rung = (low + high) // 2
        return found

    def offload(self) -> None:
        """Moving more to RAM only lowers the roof, so the one contender is the most that the GPU holds."""
        now = self._arena.situation()
        holds_back = now.load.gpu_layers is not None or now.load.cpu_moe
        if not now.model.gpus and not (now.gpu_count and now.load.gpu_layers == 0):
            self._arena.skip("offload", "no_gpu")
        elif not holds_back or now.model.shape is None or len(now.model.gpus) == len(now.model.placements):
            self._arena.skip("offload", "all_on_gpu")
        elif (found := self.fit(now.model.shape)) is not None:
            self._contest([found], "offload")

    def vary_each_setting(self) -> None:
        goal = self._arena.snapshot().goal
        for knob in space.ORDER[goal.aim]:
            loads = space.options(knob, self._arena.situation())
            if isinstance(loads, str):
                self._arena.skip(knob, loads)
                continue
            loads = self._affordable(loads)
            if not loads:
                self._arena.skip(knob, "no_time")
                continue
            holder, phase = self._arena.snapshot().leader, space.judged_by(knob, goal)
            if knob == "threads" and goal.aim == "prefill":  # The prefill's threads are settled by now.
                model = self._arena.situation().model
                loads = [
                    replace(each, prefill_threads=model.prefill_threads or model.threads) for each in loads
                ]
            self._contest([self._arena.enter(load, knob, phase, holder) for load in loads], knob)

    def _affordable(self, loads: list[Load]) -> list[Load]:
        """As many as get two rounds. The first rival of all needs time for one: it may be far faster."""
        count = len(loads)
        while count and not self._arena.has_time(2 * (count + 1), "search"):
            count -= 1
        if not count and not self._arena.snapshot().has_compared and self._arena.has_time(2, "search"):
            count = 1
        return loads[:count]

    def prove(self) -> None:
        """Fresh turns, since the search's own figures favour whoever was lucky in it."""
        now = self._arena.snapshot()
        pair = list(dict.fromkeys([now.leader, now.reference]))
        for rounds in range(contest.MOST_ROUNDS):
            undecided = len(pair) > 1 and not contest.is_settled(
                self._arena.snapshot().proof_ratios(now.goal.phase)
            )
            is_done = rounds >= contest.USUAL_ROUNDS and not undecided
            if is_done or not self._arena.has_time_for(pair, "proof"):
                return
            self._seed += 1
            if not all(self._arena.take_turn(index, "proof", self._seed) for index in pair):
                return
            pair.reverse()

    def _contest(self, challengers: Sequence[int], knob: Knob) -> None:
        now = self._arena.snapshot()
        holder, phase = now.leader, space.judged_by(knob, now.goal)
        rounds: dict[int, list[float]] = {index: [] for index in challengers}
        order = [holder, *challengers]
        while len(order) > 1 and self._arena.has_time_for(order, "search"):
            self._seed += 1
            ran = [index for index in order if self._arena.take_turn(index, "search", self._seed)]
            contenders = self._arena.snapshot().contenders
            rates = {index: contenders[index].search.of(phase)[-1] for index in ran}
            for index in set(order) - {holder}:
                if index not in ran:
                    del rounds[index]
                elif holder in ran:
                    rounds[index].append(rates[index] / rates[holder])
            if holder not in ran:
                break
            # Back and forth, so that no contender always follows the same one.
            order = [n for n in reversed(ran) if n == holder or not contest.is_settled(rounds[n])]
        self._judge(rounds, knob)

    def _judge(self, rounds: dict[int, list[float]], knob: Knob) -> None:
        now, has_winner = self._arena.snapshot(), False
        holder = now.contenders[now.leader]
        for index in sorted(rounds, key=lambda index: -median(rounds[index] or [0])):
            seen = rounds[index]
            ratio = median(seen) if seen else None
            if has_winner or not contest.wins(seen):
                self._arena.judge(index, _short_of_winning(seen), ratio)
                continue
            kl = self._arena.divergence(index) if knob in ("kv", "quant") else holder.kl
            if knob in ("kv", "quant") and kl is None:
                continue
            has_winner = kl is None or kl <= (now.goal.max_kl or 0)
            self._arena.judge(index, "won" if has_winner else "damaged", ratio, kl)


def _short_of_winning(rounds: Sequence[float]) -> Outcome:
    if not contest.is_settled(rounds):
        return "no_time"
    return "slower" if median(rounds) < 1 / contest.MARGIN else "tied"
