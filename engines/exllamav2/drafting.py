"""Verifying our own drafts in ExLlamaV2's generator, and a small model that makes them.

The library's drafting has one length for a whole job, drafts n-grams even with no match, and steps a draft
model on passes that use no draft. So only its verification is used.
"""

from collections.abc import Callable
from typing import Any

import torch
from exllamav2.generator import ExLlamaV2DynamicGenerator

from gputop_llm.core.commands import Load
from gputop_llm.core.model import DraftModel
from gputop_llm.engines.engine import filler_tokens
from gputop_llm.engines.exllamav2.loader import load_folder
from gputop_llm.engines.exllamav2.placement import read_placements, with_real_windows
from gputop_llm.models.formats.folder_shape import folder_shape
from gputop_llm.models.locate import Located
from gputop_llm.models.storage import Report

# The kernels read the weights once for every 4 rows, and each length is tuned and captured as it warms up.
DRAFT_LENGTHS = (1, 3, 7)
_USUAL_ROWS = 8


class DraftingGenerator(ExLlamaV2DynamicGenerator):  # type: ignore[misc]
    def __init__(
        self, model: Any, cache: Any, tokenizer: Any, paged: bool, longest_draft: int | None
    ) -> None:
        rows = max(_USUAL_ROWS, (longest_draft or 0) + 1)
        super().__init__(model, cache, tokenizer, max_batch_size=1, max_q_size=rows, paged=paged)
        self._draft: Any = None

    def verify(self, job: Any, draft: list[int]) -> list[dict[str, Any]]:
        """One `iterate` of a job that is past its prefill. The draft must leave room for one more token."""
        # The library sizes a pass by `num_draft_tokens`, and ends a job that many tokens early.
        self._draft = torch.tensor([draft], dtype=torch.long) if draft else None
        self.num_draft_tokens = len(draft)
        job.max_new_tokens += len(draft)
        try:
            return list(self.iterate())
        finally:
            job.max_new_tokens -= len(draft)
            self._draft, self.num_draft_tokens = None, 0

    def iterate_gen(self, results: list[dict[str, Any]], draft_tokens: Any = None) -> None:
        super().iterate_gen(results, self._draft)

    def last_logits(self, vocabulary: int) -> Any:
        """The rows of the latest pass, in numpy."""
        return self.logits_pinned[0, :, :vocabulary].numpy()


class ExLlamaDraftModel:
    def __init__(self, model: Located, context: int, report: Report, notify: Callable[[str], None]) -> None:
        folder = model.folder
        assert folder is not None
        shape = folder_shape(folder)
        context = min(context, (shape.trained_context if shape else None) or context)
        loaded = load_folder(folder, Load(model.name, context=context), report, notify)
        self._model, self._cache = loaded.model, loaded.cache
        self.context = loaded.context
        self.chunk: int = loaded.model.config.max_input_len
        self.vocabulary: int = loaded.model.config.vocab_size
        placements = tuple(read_placements(loaded.model).values())
        self.info = DraftModel(
            model.name, folder.format, shape and with_real_windows(shape, loaded.model), placements
        )

    def warm_up(self, steps: int) -> None:
        """A step reads one token, or two after a full acceptance."""
        for size in (1, 2):
            for _ in range(steps):
                self.keep_prefix(0)
                self.next_token(filler_tokens(size, self.vocabulary))

    def keep_prefix(self, length: int) -> int:
        self._cache.current_seq_len = length
        return length

    def next_token(self, tokens: list[int]) -> int:
        logits = self._model.forward(torch.tensor([tokens], dtype=torch.long), self._cache, last_id_only=True)
        return int(logits[0, -1, : self.vocabulary].argmax())
