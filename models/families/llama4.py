"""Llama 4. Three layers in four attend within chunks, which are stored and read as windows."""

from collections.abc import Mapping
from typing import ClassVar

from gputop_llm.models.families.description import Config, Description, Settings
from gputop_llm.models.families.family import WINDOW, Family

_CHUNK = 8192


class Llama4(Family):
    names = ("llama4",)
    period = 4
    usual_window = _CHUNK
    config_defaults: ClassVar[Mapping[str, object]] = {"attention_chunk_size": _CHUNK}

    def from_config(self, config: Config) -> Settings:
        return {WINDOW: config.count("attention_chunk_size")}

    def window_size(self, model: Description) -> int:
        """A GGUF does not state the chunks; a window of 0 turns them off."""
        return 0 if model.value(WINDOW) == 0 else super().window_size(model)
