"""Reading llama-server's own speculation from its chunks and its log."""

from gputop_llm.core.speculation import NGRAM, Drafter, Speculation
from gputop_llm.engines.llama_server.process import Json

_MODEL_OPENED = "loaded meta data with"


def main_model_log(log: str) -> str:
    """The log up to where a draft model starts to load."""
    return _MODEL_OPENED.join(log.split(_MODEL_OPENED)[:2])


class PassCounter:
    """The server reads its clock once a pass, so chunks with one `predicted_ms` came from the same pass."""

    def __init__(self, draft: str | None) -> None:
        self._draft = draft
        self._clock: float | None = None
        self._passes = 0

    def is_same_pass(self, chunk: Json) -> bool:
        """Call it once for each chunk that has tokens."""
        before, self._clock = self._clock, chunk["timings"].get("predicted_ms")
        is_same = self._draft is not None and before is not None and before == self._clock
        self._passes += before is not None and not is_same
        return is_same

    def totals(self, chunk: Json) -> Speculation | None:
        steps, timings = chunk["tokens_predicted"] - 1, chunk["timings"]
        if self._draft is None or steps < 1:
            return None
        # Its count of accepted tokens includes those that are not sent yet, or that the answer's end cut off.
        passes = max(1, self._passes, steps - timings.get("draft_n_accepted", 0))
        drafter: Drafter = "ngram" if self._draft == NGRAM else "model"
        return Speculation(passes, steps - passes, timings.get("draft_n", 0), drafter)
