"""What speculative decoding did in a run: its counts, whether it paid, and where it may change the text."""

from gputop_llm.core.folds.run import Run
from gputop_llm.core.model import DraftModel
from gputop_llm.core.speculation import CloseCall, PassTimes, Speculation
from gputop_llm.core.units import counted, duration, number, percent

# Within this factor, an estimate from one run's passes cannot tell a gain from a loss.
_EVEN = 1.05
# An F16 model's logits move by a few thousandths between a pass of one token and a pass of several.
_NEAR_TIE = 0.02


def speculation_caveat(speculation: Speculation) -> str | None:
    """What the counted bytes and FLOPs leave out or guess."""
    sentences = []
    if speculation.estimated:
        sentences.append("The server gave no count of passes, so each arrival of tokens stands for one.")
    if speculation.drafted is None:
        sentences.append("The FLOPs of rejected tokens are not counted.")
    if speculation.drafter == "model" and speculation.draft_passes is None:
        sentences.append("The draft model's own reads and FLOPs are not counted.")
    elif speculation.drafter == "unknown":
        sentences.append("If a model makes the drafts, its own reads and FLOPs are not counted.")
    return " ".join(sentences) or None


def _no_drafts(speculation: Speculation) -> str:
    if speculation.passes <= 2:
        return "The answer ended before the first draft."
    if speculation.drafter == "ngram":
        return "Nothing was drafted: too little of the answer repeats earlier text to pay for a longer pass."
    return (
        "Nothing was drafted: no draft was likely to pay for itself, or the draft model's context was full."
    )


def _price(speculation: Speculation, times: PassTimes) -> str:
    """What a pass with a draft gave, against what it cost."""
    rounds = speculation.passes - times.plain_passes
    verifying, drafting = times.verifying_s / rounds, times.drafting_s / rounds
    parts = f"{duration(verifying)} to verify"
    if speculation.drafter == "model":
        parts = f"{duration(drafting)} to draft, {parts}"
    return (
        f"a drafted pass gave {1 + speculation.accepted / rounds:.1f} tokens for the time of "
        f"{(verifying + drafting) / times.plain_s:.1f} plain ones ({parts}; "
        f"{duration(times.plain_s)} plain, the median of {times.plain_passes:,})"
    )


def _cause_of_loss(speculation: Speculation, times: PassTimes) -> str:
    """The largest of three costs: making drafts, verifying tokens that were kept, and those that were not."""
    extra_s = times.verifying_s - (speculation.passes - times.plain_passes) * times.plain_s
    if speculation.drafter == "model" and times.drafting_s >= extra_s:
        return "The draft model is too slow beside this one: use a smaller one, or --draft ngram."
    if (speculation.acceptance or 0) < 0.5:
        return "Most drafted tokens are rejected: use fewer --draft-tokens, or no drafts for such text."
    return "Arithmetic makes each verified token cost nearly a pass here, so drafts have little to save."


def outcome(speculation: Speculation) -> str | None:
    """Whether it paid, by the run's own pass times. None for a server, whose passes are not timed."""
    times, speedup = speculation.times, speculation.speedup
    if times is None or speedup is None:
        return None
    if speculation.passes <= times.plain_passes:
        return _no_drafts(speculation)
    price = _price(speculation, times)
    if speedup >= _EVEN:
        return f"It gains, ~{speedup:.2f}x plain decoding: {price}."
    if speedup > 1 / _EVEN:
        rounds = speculation.passes - times.plain_passes
        return f"It breaks even, ~{speedup:.2f}x, with drafts in {rounds:,} of the passes: {price}."
    return f"It loses, ~{speedup:.2f}x plain decoding: {price}. {_cause_of_loss(speculation, times)}"


def first_near_tie(speculation: Speculation) -> CloseCall | None:
    """Where greedy text may first leave the plain text. With no draft there was no other rounding."""
    calls = (speculation.close_calls or ()) if speculation.drafted else ()
    return min((call for call in calls if call.margin < _NEAR_TIE), key=lambda call: call.token, default=None)


def _near_tie_sentence(speculation: Speculation) -> str | None:
    tie = first_near_tie(speculation)
    if tie is None:
        return None
    return f"Token {tie.token + 1:,} won by only {tie.margin:.3f} logits, so plain text may part there."


def speculation_summary(speculation: Speculation) -> str:
    """The counts, and whether it paid."""
    mark = "~" * speculation.estimated
    passes = f"{speculation.passes:,} {'pass' if speculation.passes == 1 else 'passes'}"
    line = f"{mark}{number(speculation.tokens_per_pass)} tokens a pass over {mark}{passes}"
    if speculation.drafted:
        drafted = counted(speculation.drafted, "drafted token")
        line += f"; {speculation.accepted:,} of {drafted} accepted ({percent(speculation.acceptance)})"
    return f"{line}. {outcome(speculation) or ''}".rstrip()


def speculation_line(speculation: Speculation) -> str:
    more = (_near_tie_sentence(speculation), speculation_caveat(speculation))
    return " ".join([speculation_summary(speculation), *filter(None, more)])


def speculation_brief(speculation: Speculation) -> str:
    """For a panel's title."""
    parts = [f"{'~' * speculation.estimated}{number(speculation.tokens_per_pass)} tok/pass"]
    if speculation.drafted:
        parts.append(f"{percent(speculation.acceptance)} accepted")
    if speculation.drafted and speculation.speedup:
        parts.append(f"~{speculation.speedup:.1f}x")
    return ", ".join(parts)


def loss_sentence(run: Run) -> str | None:
    """For the advice: set only if drafting has slowed this run."""
    speculation = run.speculation
    if not (speculation and speculation.times and speculation.speedup) or speculation.speedup > 1 / _EVEN:
        return None
    return f"Drafting loses (~{speculation.speedup:.2f}x). {_cause_of_loss(speculation, speculation.times)}"


def drafting_help(run: Run) -> str | None:
    """For the advice on a memory-bound decode: None if it drafts already, or cannot."""
    shape = run.model.shape
    if run.speculation or (shape and shape.state_bytes):
        return None
    return "speculation" if run.model.server else "--draft"


def parting_sentence(title: str, run: Run, departs_at: int | None) -> str | None:
    """For a race: a drafted lane's text against that of the same model without drafts."""
    speculation = run.speculation
    if speculation is None:
        return None
    if departs_at is None:
        return f"{title} wrote the same text as plain decoding."
    opening = f"{title} parts from the plain text at token {departs_at + 1:,}"
    call = next((call for call in speculation.close_calls or () if call.token == departs_at), None)
    if call:
        return (
            f"{opening}, a near tie: the two best logits were {call.margin:.3f} apart, and a pass over "
            "several tokens rounds differently."
        )
    if speculation.close_calls is None:
        return f"{opening}. A pass over several tokens rounds differently, which can turn a close choice."
    return f"{opening}, where no near tie was seen."


def speculation_json(
    speculation: Speculation | None, draft: DraftModel | None = None
) -> dict[str, object] | None:
    if speculation is None:
        return None
    keys = ("passes", "drafted", "accepted", "acceptance", "tokens_per_pass", "drafter", "estimated")
    times, tie = speculation.times, first_near_tie(speculation)
    sentences = (outcome(speculation), speculation_caveat(speculation))
    return {key: getattr(speculation, key) for key in keys} | {
        "draft_model": draft and draft.name,
        "draft_passes": speculation.draft_passes,
        "plain_pass_s": times and times.plain_s,
        "verifying_s": times and times.verifying_s,
        "drafting_s": times and times.drafting_s,
        "speedup": speculation.speedup,
        "near_tie_at_token": tie and tie.token,
        "note": " ".join(filter(None, sentences)) or None,
    }
