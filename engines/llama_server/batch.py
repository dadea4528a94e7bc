"""Several streams in the slots of one llama-server, stepping together."""

from collections.abc import Iterator

from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.engines.llama_server.process import Json, ServerProcess

# The last chunk would otherwise repeat the whole prompt.
LAST_CHUNK_FIELDS = ["index", "content", "stop", "stop_type", "tokens_predicted", "timings"]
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

    def run(self, prompts: list[list[int]], tokens: int) -> Iterator[None]:
        depth = len(self._contexts[0])
        whole = [context + prompt for context, prompt in zip(self._contexts, prompts, strict=True)]
        request = GREEDY | {"prompt": whole, "n_predict": tokens, "cache_prompt": depth > 0}
        generated, steps = [0] * len(prompts), 0
        for chunk, _ in self._server.complete(request):
            if chunk["stop"] and chunk["timings"]["prompt_n"] > len(prompts[0]):
                raise BadInput("llama-server did not keep this model's context in its cache. Use --depth 0.")
            generated[chunk["index"]] = chunk["tokens_predicted"]
            while steps < min(generated):
                steps += 1
                yield
        if steps < tokens:
            raise Problem(
                f"llama-server stopped after {steps} of {tokens} tokens. Use a smaller --gen-tokens."
            )
