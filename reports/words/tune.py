"""A search for settings in words, for the screen and every export."""

from statistics import median

from gputop_llm.core.folds.tune import Contender, TuneSnapshot, Turns
from gputop_llm.core.text import one_line
from gputop_llm.core.trial import Mean
from gputop_llm.core.tuning.goal import Knob, Outcome, SkipReason
from gputop_llm.core.units import MISSING, clock, counted, number
from gputop_llm.reports.words.tune_commands import changes, run_command, server_command

TERMS = (
    ("decode", "tok/s of all streams, the mean of its turns in the search"),
    ("prefill", "new prompt tokens / time to the first token"),
    ("ratio", "the median of its rate over its rival's in the same round; pp marks prefill"),
    ("won", "over 3% ahead, and ahead round after round; the earlier settings win a tie"),
    ("gain", "from fresh turns of the winner and the starting point, taken after the search"),
)
_KNOBS: dict[Knob, str] = {
    "offload": "GPU layers and experts", "split": "split", "threads": "threads",
    "prefill_threads": "prefill threads", "flash_attn": "flash attention", "chunk": "chunk", "kv": "KV type",
    "quant": "quantization", "draft": "drafting",
}  # fmt: skip
_SKIPS: dict[SkipReason, str] = {
    "no_gpu": "no GPU is in use",
    "all_on_gpu": "the whole model is on the GPU, and RAM has a lower roof",
    "one_device": "there is no second GPU in use",
    "one_core": "there is one core",
    "at_roof": "the job runs within 3% of its memory roof",
    "small_cache": "attention is under 0.5% of this job's bytes and FLOPs",
    "one_pass": "the prompt fits one pass at any size; raise --prompt-tokens",
    "not_this_job": "no bearing on this job",
    "no_max_kl": "a change costs quality; allow some with --max-kl 0.01",
    "no_logits": "llama-server gives no logits to check --max-kl with",
    "no_source": "the model is quantized already; give an F16 version, or a hub id with :QUANT",
    "nothing_smaller": "no usual one has fewer bytes",
    "no_time": "the budget ran out; raise --budget",
    "no_flash": "it needs the flash-attn package and an Ampere or newer GPU",
}
_OUTCOMES: dict[Outcome, str] = {
    "won": "won", "tied": "no gain", "slower": "slower", "failed": "failed", "too_slow": "cut off: slow",
    "damaged": "over --max-kl", "unscored": "not scored", "no_time": "undecided",
}  # fmt: skip


def headline(tune: TuneSnapshot) -> str:
    model = tune.model
    if model is None:
        return one_line(tune.start.load.model) if tune.start else ""
    return one_line(f"{model.name}, {model.precision}, {model.title} on {model.device_names}")


def job(tune: TuneSnapshot) -> str:
    goal, cell = tune.goal, tune.cell
    if cell is None or tune.model is None:
        return f"For {goal.aim}"
    lengths = f"your prompt, {cell.label.partition(' in, ')[2]}" if goal.own_prompt else cell.label
    return f"For {goal.aim}: {lengths}, context {tune.model.context:,}"


def label(tune: TuneSnapshot, index: int) -> str:
    contender = tune.contenders[index]
    if contender.against is None:
        return "starting point"
    return changes(contender.load, tune.contenders[contender.against].load)


def rate(mean: Mean) -> str:
    return number(mean.value) + ("" if mean.spread is None else f" ±{mean.spread:.0%}")


def result(tune: TuneSnapshot, index: int) -> str:
    contender = tune.contenders[index]
    if contender.outcome is None:
        return "" if tune.running or not index else "undecided"
    if contender.outcome == "tied" and contender.ratio is None:
        return "more fits"
    outrun = contender.outcome == "tied" and (contender.ratio or 0) > 1.03 and _has_won(tune, contender)
    return "outrun" if outrun else _OUTCOMES[contender.outcome]


def _has_won(tune: TuneSnapshot, rival: Contender) -> bool:
    return any(each.outcome == "won" and each.knob == rival.knob for each in tune.contenders)


def table(tune: TuneSnapshot) -> list[list[str]]:
    """The header, then a row for each contender."""
    rows = [["#", "change", "result", "decode", "prefill", "ratio"]]
    for index, each in enumerate(tune.contenders):
        phase = "pp " if each.phase == "prefill" else ""
        ratio = MISSING if each.ratio is None else f"{phase}{each.ratio:.2f}x"
        rates = (rate(each.search.mean("decode")), rate(each.search.mean("prefill")))
        rows.append([str(index + 1), label(tune, index), result(tune, index), *rates, ratio])
    return rows


def quoted_turns(contender: Contender) -> Turns:
    return contender.proof if contender.proof.decode else contender.search


def gain(tune: TuneSnapshot) -> float | None:
    """Of the job's phase, from the fresh turns alone. None without them, or if the start cannot run."""
    if tune.best is None or tune.reference:
        return None
    if tune.best == 0:
        return 1.0
    return median(tune.proof_ratios(tune.goal.phase)) if tune.proven_phase else None


def _without_a_winner(tune: TuneSnapshot, speed: str) -> list[str]:
    reasons = [*(each.outcome for each in tune.contenders), *(skip.reason for skip in tune.skipped)]
    if tune.running or tune.stopped:
        return [f"Nothing is yet shown to beat these settings, at {speed}."]
    more = ["A longer --budget would decide the rest."] if "no_time" in reasons else []
    opening = "Nothing is shown to beat" if len(tune.contenders) > 1 else "Nothing was tried against"
    return [f"{opening} these settings, at {speed}.", *more]


def conclusion(tune: TuneSnapshot) -> list[str]:
    if tune.best is None:
        return []
    best, start, own = tune.contenders[tune.best], tune.contenders[tune.reference], tune.goal.phase
    speed = f"{rate(quoted_turns(best).mean(own))} tok/s in {own}"
    lines = []
    if tune.reference:
        lines.append(f"The starting point does not fit; {label(tune, tune.reference)} does.")
    if tune.refuted:
        lost = changes(tune.contenders[tune.leader].load, start.load)
        return [*lines, f"Keep these settings, at {speed}: measured afresh, {lost} showed no sure gain."]
    if best is start:
        return [*lines, *_without_a_winner(tune, speed)]
    flags, phase = changes(best.load, start.load), tune.proven_phase
    if phase is None or tune.running:
        return [*lines, f"Best so far: {flags}, at {speed}. No gain is quoted until it is measured afresh."]
    rounds = tune.proof_ratios(phase)
    lines.append(
        f"{flags} makes {phase} {median(rounds):.2f}x as fast: {rate(best.proof.mean(phase))} against "
        f"{rate(start.proof.mean(phase))} tok/s, measured afresh in {counted(len(rounds), 'round')}."
    )
    if phase != own:
        lines.append(f"{own.capitalize()} shows no sure change.")
    if best.load.draft and not tune.goal.own_prompt:
        lines.append("Drafting depends on the text: check it with your own --prompt.")
    return lines


def commands(tune: TuneSnapshot) -> list[str]:
    if tune.best is None:
        return []
    return list(filter(None, [run_command(tune.contenders[tune.best].load), server_command(tune, tune.best)]))


def skip_reason(reason: SkipReason) -> str:
    return _SKIPS[reason]


def remarks(tune: TuneSnapshot) -> list[str]:
    """Failures and quality first, then what was not tried, and why."""
    lines = [tune.failure.message] if tune.failure else []
    for position, each in enumerate(tune.contenders, 1):
        if each.error and each.error not in lines:
            lines.append(f"#{position}: {each.error}")
        if each.kl is not None and each.knob in ("kv", "quant"):
            lines.append(f"#{position}: mean KL {each.kl:.2g} from the starting point.")
        if each.tokens_per_pass and each.knob == "draft":
            lines.append(f"#{position}: {each.tokens_per_pass:.2f} tokens a pass in its last turn.")
    knobs: dict[SkipReason, list[str]] = {}
    for skip in tune.skipped:
        knobs.setdefault(skip.reason, []).append(_KNOBS[skip.knob])
    lines += [f"Not tried: {', '.join(names)} ({_SKIPS[reason]})." for reason, names in knobs.items()]
    return [one_line(line) for line in (*lines, *tune.notices)]


def doing(tune: TuneSnapshot) -> str:
    turn = tune.turn
    if turn and turn.purpose == "pilot":
        return "Sizing the job"
    if turn is None or tune.cell is None:
        return tune.progress.stage if tune.progress else "Starting"
    verb = {"proof": "Measuring afresh", "score": "Scoring"}.get(turn.purpose, "Measuring")
    return f"{verb} #{turn.index + 1}: {label(tune, turn.index)}"


def time_left(tune: TuneSnapshot) -> str:
    if tune.cell is None:
        return tune.progress.amount if tune.progress else ""
    return f"at most {clock(max(0, tune.goal.budget_s - tune.spent_s))} left"
