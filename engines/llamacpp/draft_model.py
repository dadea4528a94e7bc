"""A small model in llama.cpp, with a context of its own, that drafts for the main one."""

import llama_cpp as lib
import numpy as np

from gputop_llm.core.commands import Load
from gputop_llm.core.errors import BadInput, Problem
from gputop_llm.core.model import DraftModel
from gputop_llm.engines.engine import filler_tokens
from gputop_llm.engines.llamacpp.files import gguf_file
from gputop_llm.engines.llamacpp.loader import CHUNK, open_context, open_model
from gputop_llm.engines.llamacpp.placement import read_placements
from gputop_llm.models.formats.gguf_header import read_gguf
from gputop_llm.models.formats.gguf_shape import gguf_format, gguf_shape
from gputop_llm.models.locate import Located
from gputop_llm.models.storage import Report
from gputop_llm.sensors.host import cpu_name

# With the last token, most make a pass of a power of two, which the kernels take in whole tiles.
DRAFT_LENGTHS = (1, 2, 3, 7, 15)


def refuse_recurrent(model: object, name: str) -> None:
    """llama.cpp's own word, for an architecture whose header did not show it."""
    if lib.llama_model_is_recurrent(model) or lib.llama_model_is_hybrid(model):
        raise BadInput(
            f"{name} has recurrent layers, whose state cannot be rewound after a rejected draft. "
            "Drop --draft."
        )


class LlamaDraftModel:
    chunk = CHUNK

    def __init__(self, model: Located, load: Load, context: int, threads: int, report: Report) -> None:
        path = gguf_file(model, report)
        header = read_gguf(path)
        shape = gguf_shape(header)
        # It is small, so it goes whole on the GPU unless the user keeps everything off it.
        whole = Load(load.model, gpu_layers=0 if load.gpu_layers == 0 else None, gpu_split=load.gpu_split)
        self._model, load_log = open_model(path, whole, report)
        refuse_recurrent(self._model, model.name)
        self.context = min(context, (shape.trained_context if shape else None) or context)
        self._context = open_context(self._model, self.context, threads, "f16")
        self._memory = lib.llama_get_memory(self._context)
        self.vocabulary: int = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(self._model))
        placements = read_placements(load_log, len(shape.layers) if shape else 0, cpu_name())
        self.info = DraftModel(model.name, gguf_format(header), shape, tuple(placements.values()))
        for size in (4, 1):
            self.next_token(filler_tokens(size, self.vocabulary))

    def keep_prefix(self, length: int) -> int:
        if length and lib.llama_memory_seq_rm(self._memory, 0, length, -1):
            return length
        lib.llama_memory_clear(self._memory, False)
        return 0

    def next_token(self, tokens: list[int]) -> int:
        array = (lib.llama_token * len(tokens))(*tokens)
        if status := lib.llama_decode(self._context, lib.llama_batch_get_one(array, len(tokens))):
            raise Problem(f"llama.cpp failed to evaluate the draft model (status {status}). Drop --draft.")
        logits = lib.llama_get_logits_ith(self._context, -1)
        return int(np.ctypeslib.as_array(logits, (self.vocabulary,)).argmax())
