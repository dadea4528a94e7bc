"""Gemma 2 to 4: windows, head sizes that differ by layer, shared caches and per-layer embeddings."""

from collections.abc import Mapping
from typing import ClassVar

from gputop_llm.models.families.description import Config, Description, Settings
from gputop_llm.models.families.family import HEADS, KV_HEADS, PATTERN, Family

_PER_LAYER_INPUTS = r"inp_gate|proj|per_layer_model_proj"
_CACHED_LAYERS_OF_3N = 20


class Gemma2(Family):
    names = ("gemma2",)
    period = 2
    usual_window = 4096


class Gemma3(Family):
    names = ("gemma3",)
    period = 6
    config_defaults: ClassVar[Mapping[str, object]] = {
        "num_hidden_layers": 26,
        "hidden_size": 2304,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 4096,
    }


class Gemma3n(Family):
    names = ("gemma3n",)
    period = 5
    own_kinds = rf"{_PER_LAYER_INPUTS}|altup_\w+|laurel_\w+"

    def stores(self, model: Description, layer: int) -> bool:
        return layer < _CACHED_LAYERS_OF_3N


class Gemma4(Family):
    names = ("gemma4", "gemma4_unified")
    period = 6
    own_kinds = _PER_LAYER_INPUTS
    config_defaults: ClassVar[Mapping[str, object]] = {
        "head_dim": 256,
        "global_head_dim": 512,
        "sliding_window": 512,
    }

    def from_config(self, config: Config) -> Settings:
        """`head_dim` is the size in windowed layers. Full ones have keys of their own, in two spellings."""
        layers = [config.of_layer(layer) for layer in range(config.layers)]
        full = [kind == "full_attention" for kind in config.items("layer_types")]
        if len(full) != len(layers):
            full = [
                (layer + 1) % self.period == 0 or layer + 1 == len(layers) for layer in range(len(layers))
            ]
        is_spelled_out = "per_layer_config" in config.values
        sizes, kv_heads = [], []
        for layer, is_full in zip(layers, full, strict=True):
            is_global = is_full and not is_spelled_out
            sizes.append(layer.count("global_head_dim" if is_global else "head_dim"))
            global_heads = layer.count("num_global_key_value_heads") if is_global else 0
            kv_heads.append(global_heads or layer.count("num_key_value_heads") or None)
        return {
            "attention.key_length": tuple(sizes),
            KV_HEADS: tuple(kv_heads),
            PATTERN: tuple(not is_full for is_full in full),
        }

    def slides(self, model: Description, layer: int) -> bool:
        """Where a server withholds the pattern, the narrower heads give a windowed layer away."""
        queries = model.outputs("attn_q", layer)
        if model.withholds(PATTERN) and queries:
            return queries == model.count(HEADS, layer) * model.count("attention.key_length_swa")
        return super().slides(model, layer)
