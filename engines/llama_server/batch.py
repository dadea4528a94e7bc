"""Several streams in the slots of one llama-server, stepping together."""

from collections.abc import Iterator

import numpy as np

from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.engines.engine import PastStep
from gputop_llm.engines.llama_server.process import Json, ServerProcess

# The last chunk would otherwise repeat the whole prompt.
LAST_CHUNK_FIELDS = ["content", "stop", "stop_type", "tokens_predicted", "timings"]
GREEDY: Json = {"samplers": ["top_k"], "top_k": 1, "ignore_eos": True, "response_fields": LAST_CHUNK_FIELDS}


class ServerBatch:
    """All prompts go in one request, and the server has room to take them up in one turn.

    Sent apart, the first streams would decode while the last were still in prefill.
    """

    warm_up_steps = 2

    def __init__(self, server: ServerProcess) -> None:
        self._server = server
        self._contexts: list[list[int]] = []

    def prepare(self, contexts: list[list[int]]) -> None:
        self._contexts = contexts
        if contexts[0]:
            list(self._server.complete(GREEDY | {"prompt": contexts, "n_predict": 1, "cache_prompt": True}))

    def run(self, prompts: list[list[int]], tokens: int) -> Iterator[PastStep]:
        depth = len(self._contexts[0])
        whole = [context + prompt for context, prompt in zip(self._contexts, prompts, strict=True)]
        request = GREEDY | {"prompt": whole, "n_predict": tokens, "cache_prompt": depth > 0}
        chunks = list(self._server.complete(request))
        for last in (chunk for chunk, _ in chunks if chunk["stop"]):
            if last["timings"]["prompt_n"] > len(prompts[0]):
                raise BadInput("llama-server did not keep this model's context in its cache. Use --depth 0.")
            if (steps := last["tokens_predicted"]) < tokens:
                raise Problem(
                    f"llama-server stopped after {steps} of {tokens} tokens. Use a smaller --gen-tokens."
                )
        yield from map(PastStep, step_ends(chunks, tokens))


def step_ends(chunks: list[tuple[Json, float]], tokens: int) -> list[float]:
    """When each step's last chunk arrived.

    The server sends no chunk for a token that ends inside a character. A step with no chunk from any stream
    shares the wait with its neighbours; if it is the first, the server's clock dates it.
    """
    ends = {chunk["tokens_predicted"]: t for chunk, t in chunks if not chunk["stop"]}
    last, ended = chunks[-1]
    ends.setdefault(tokens, ended)
    if 1 not in ends:
        ends[1] = min(ended - last["timings"]["predicted_ms"] / 1000, *ends.values())
    known = sorted(ends)
    return [float(t) for t in np.interp(range(1, tokens + 1), known, [ends[step] for step in known])]
