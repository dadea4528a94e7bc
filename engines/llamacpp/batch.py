"""Several sequences in one llama.cpp context, evaluated together."""

import weakref
from collections.abc import Iterator
from typing import Any

import llama_cpp as lib
import numpy as np

from gputop_llm.core.errors import Problem
from gputop_llm.engines.llamacpp.loader import CHUNK


class LlamaBatch:
    warm_up_steps = 2

    def __init__(self, context: Any, streams: int, vocabulary: int) -> None:
        self._context, self._streams, self._vocabulary = context, streams, vocabulary
        self._memory = lib.llama_get_memory(context)
        self._slots = max(CHUNK, lib.llama_n_batch(context))
        self._batch = lib.llama_batch_init(self._slots, 0, 1)
        weakref.finalize(self, lib.llama_batch_free, self._batch)
        # Slots go position by position, each with every stream, so a slot's stream never changes.
        for slot in range(self._slots):
            self._batch.n_seq_id[slot], self._batch.seq_id[slot][0] = 1, slot % streams
        self._tokens, self._positions, self._wanted = (
            np.ctypeslib.as_array(field, (self._slots,))
            for field in (self._batch.token, self._batch.pos, self._batch.logits)
        )
        self._contexts: list[list[int]] = []
        self._length = 0

    def prepare(self, contexts: list[list[int]]) -> None:
        self._length = len(contexts[0])
        rewound = (lib.llama_memory_seq_rm(self._memory, n, self._length, -1) for n in range(self._streams))
        # A recurrent state cannot be rewound, and a sliding window has dropped its start.
        if (
            contexts != self._contexts
            or not all(rewound)
            or lib.llama_memory_seq_pos_min(self._memory, 0) > 0
        ):
            lib.llama_memory_clear(self._memory, False)
            self._contexts, self._length = contexts, 0
            self._forward(np.array(contexts).T, logits=False)
        lib.llama_synchronize(self._context)

    def run(self, prompts: list[list[int]], tokens: int) -> Iterator[None]:
        rows = np.array(prompts).T
        for _ in range(tokens):
            self._forward(rows, logits=True)
            logits = lib.llama_get_logits(self._context)
            rows = np.ctypeslib.as_array(logits, (1, self._streams, self._vocabulary)).argmax(-1)
            yield

    def _forward(self, rows: Any, logits: bool) -> None:
        """`rows` has one row per position, and one column per stream."""
        per_pass = self._slots // self._streams
        for start in range(0, len(rows), per_pass):
            part = rows[start : start + per_pass]
            self._batch.n_tokens = size = part.size
            self._tokens[:size] = part.ravel()
            self._positions[:size] = self._length + np.arange(size) // self._streams
            self._wanted[:size] = 0
            self._wanted[size - self._streams : size] = logits and start + per_pass >= len(rows)
            if status := lib.llama_decode(self._context, self._batch):
                raise Problem(f"llama.cpp failed to evaluate the batch (status {status}). Try a smaller one.")
            self._length += len(part)
