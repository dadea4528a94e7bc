"""A reply to the user's own prompt, told as the events of a run."""

from collections.abc import Callable

from gputop_llm.core import events as ev
from gputop_llm.core.speculation import Drafter
from gputop_llm.engines.servers.reply import Reply


class Answer:
    def __init__(
        self, emit: Callable[[ev.Event], None], quoted: Callable[[object], str], drafter: Drafter | None
    ) -> None:
        self._emit = emit
        self.reply = Reply(quoted, self._output, drafter)

    def _output(self, t: float, text: str, count: int, reasoning: bool) -> None:
        reply = self.reply
        if len(reply.arrivals) == 1 and count:
            self._emit(ev.Sent(reply.stamps["sent"], reply.prompt_tokens, reply.counts_live))
        self._emit(ev.Token(t, text, count, reasoning, reply.same_pass))
        if not reply.same_pass:
            self._tell_speculation(t)

    def _tell_speculation(self, t: float) -> None:
        if totals := self.reply.speculation:
            self._emit(ev.Speculated(t, totals))

    def settle(self, t: float, cold: bool, caches: bool) -> None:
        """Give the final counts of a reply that came whole."""
        self._tell_speculation(t)
        self._emit(self.reply.counted(t, cold, caches))
