"""The drafters that a race compares."""

from collections.abc import Sequence

from gputop_llm.core.errors import BadInput
from gputop_llm.core.speculation import NGRAM
from gputop_llm.requests import values
from gputop_llm.requests.base import Flag

DRAFTS = Flag(
    values.names, "LIST", "a lane for each drafter, after a plain one: ngram,SMALL_MODEL", dest="drafts"
)
DRAFT_TOKENS = Flag(values.within(int, 1, 32), "K", "tokens in a draft (default: chosen for each pass)")
_PLAIN = "none"


def lane_drafts(asked: Sequence[str], draft_tokens: int | None) -> list[str | None]:
    """None is plain decoding. It is always there and first, since the others are measured against it."""
    drafts = [name for name in dict.fromkeys(asked) if name != _PLAIN]
    if draft_tokens and not drafts:
        raise BadInput("--draft-tokens needs a drafter. Add --draft ngram or --draft MODEL.")
    return [None, *drafts]


def draft_label(draft: str | None) -> str:
    if draft in (None, NGRAM):
        return draft or "plain"
    return "draft " + str(draft).rstrip("/").rpartition("/")[2].removesuffix(".gguf")
