"""What speculative decoding did in a run."""

from gputop_llm.core.speculation import Speculation
from gputop_llm.core.units import counted, number, percent


def speculation_caveat(speculation: Speculation) -> str | None:
    """What the counted bytes and FLOPs leave out or guess."""
    sentences = []
    if speculation.estimated:
        sentences.append("The server gave no count of passes, so each arrival of tokens stands for one.")
    if speculation.drafted is None:
        sentences.append("The FLOPs of rejected tokens are not counted.")
    if speculation.drafter == "model":
        sentences.append("The draft model's own reads and FLOPs are not counted.")
    elif speculation.drafter == "unknown":
        sentences.append("If a model makes the drafts, its own reads and FLOPs are not counted.")
    return " ".join(sentences) or None


def speculation_line(speculation: Speculation) -> str:
    mark = "~" * speculation.estimated
    passes = f"{speculation.passes:,} {'pass' if speculation.passes == 1 else 'passes'}"
    line = f"{mark}{number(speculation.tokens_per_pass)} tokens a pass over {mark}{passes}"
    if speculation.drafted:
        drafted = counted(speculation.drafted, "drafted token")
        line += f"; {speculation.accepted:,} of {drafted} accepted ({percent(speculation.acceptance)})"
    return f"{line}. {speculation_caveat(speculation) or ''}".rstrip()


def speculation_json(speculation: Speculation | None) -> dict[str, object] | None:
    if speculation is None:
        return None
    keys = ("passes", "drafted", "accepted", "acceptance", "tokens_per_pass", "drafter", "estimated")
    return {key: getattr(speculation, key) for key in keys} | {"note": speculation_caveat(speculation)}
