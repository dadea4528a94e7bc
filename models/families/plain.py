"""Llama, Mistral, Qwen, Phi and their like, whose windows llama.cpp ignores."""

from gputop_llm.models.families.description import Config, Description, Settings
from gputop_llm.models.families.family import PATTERN, Family


class Plain(Family):
    names = (
        "llama", "mistral", "mistral3", "ministral", "ministral3", "mixtral", "phi3", "phimoe",
        "phi4_multimodal", "qwen2", "qwen2moe", "qwen2vl", "qwen25vl", "qwen2_5_vl", "qwen3", "qwen3moe",
        "qwen3vl", "qwen3vlmoe", "smollm3", "starcoder2", "dots1",
    )  # fmt: skip
    keeps_all = True

    def from_config(self, config: Config) -> Settings:
        if config.items("layer_types"):
            return {}
        first = config.count("max_window_layers")
        return {PATTERN: tuple(layer >= first for layer in range(config.layers))}

    def slides(self, model: Description, layer: int) -> bool:
        """Only a folder gives a pattern: the engines that run one do keep to its window."""
        return model.value(PATTERN, layer) is True
