"""The keys that most families share in a config.json, as a GGUF would state them."""

from gputop_llm.core.shape import Uncovered
from gputop_llm.models.families.coverage import listed
from gputop_llm.models.families.description import Config, Settings
from gputop_llm.models.families.family import HEADS, KV_HEADS, PATTERN, RECURRENT_LAYERS, WINDOW

_EXPERTS = (
    "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts", "moe_num_primary_experts",
)  # fmt: skip
_EXPERTS_USED = (
    "num_experts_per_tok", "num_experts_per_token", "experts_per_token", "top_k_experts", "moe_k",
    "moe_topk", "moe_top_k", "moe_num_active_primary_experts",
)  # fmt: skip
_WINDOWED_LAYERS = ("sliding_attention", "chunked_attention")
_RECURRENT_LAYERS = ("linear_attention", "mamba", "conv")
_CACHELESS_LAYERS = (*_RECURRENT_LAYERS, "mlp", "moe")
_KNOWN_LAYERS = ("full_attention", "attention", "hybrid", *_WINDOWED_LAYERS, *_CACHELESS_LAYERS)
# Passed on as they are, for the check of settings that no rule covers.
_PASSED_ON = {
    "num_loops": "num_loops",
    "total_ut_steps": "total_ut_steps",
    "cross_attention_layers": "attention.cross_attention_layers",
}


def _layer_types(config: Config) -> list[str]:
    return [str(kind) for kind in config.items("layer_types", "layers_block_type")]


def _heads(config: Config) -> Settings:
    def per_layer(*keys: str) -> tuple[int | None, ...]:
        return tuple(layer.count(*keys) or None for layer in layers)

    layers = [config.of_layer(layer) for layer in range(config.layers)]
    kv_heads = list(per_layer("num_key_value_heads", "n_kv_heads"))
    if config.values.get("multi_query") and not config.values.get("new_decoder_architecture"):
        kv_heads = [1] * len(layers)
    for layer, kind in enumerate(_layer_types(config)[: len(layers)]):
        kv_heads[layer] = 0 if kind in _CACHELESS_LAYERS else kv_heads[layer]
    return {
        HEADS: per_layer("num_attention_heads", "n_head", "n_heads", "num_heads"),
        KV_HEADS: tuple(kv_heads),
        "attention.key_length": per_layer("head_dim", "attention_head_dim", "kv_channels"),
        "attention.value_length": per_layer("v_head_dim"),
    }


def _windows(config: Config) -> Settings:
    window = config.count("sliding_window", "sliding_window_size")
    if config.values.get("use_sliding_window") is False:
        window = 0
    types = _layer_types(config)
    if "chunked_attention" in types:
        window = config.count("attention_chunk_size")
    pattern = tuple(kind in _WINDOWED_LAYERS for kind in types)
    return {WINDOW: window, PATTERN: pattern or config.count("sliding_window_pattern")}


def _experts(config: Config) -> Settings:
    def stated(keys: tuple[str, ...]) -> object:
        return config.count(*keys) or tuple(config.items(*keys)) or config.section("ffn_config").count(*keys)

    return {"expert_count": stated(_EXPERTS), "expert_used_count": stated(_EXPERTS_USED)}


def shared_settings(config: Config) -> Settings:
    rank = config.count("kv_lora_rank")
    settings: Settings = {
        "embedding_length": config.width,
        "context_length": config.count("max_position_embeddings", "n_positions", "max_seq_len"),
        "attention.shared_kv_layers": config.count("num_kv_shared_layers"),
        RECURRENT_LAYERS: tuple(kind in _RECURRENT_LAYERS for kind in _layer_types(config)),
        "attention.kv_lora_rank": rank,
        "attention.key_length_mla": rank,
        "rope.dimension_count": config.count("qk_rope_head_dim"),
    }
    passed_on = {key: config.values[name] for name, key in _PASSED_ON.items() if config.values.get(name)}
    return settings | _heads(config) | _windows(config) | _experts(config) | passed_on


def unknown_layer_types(config: Config) -> list[Uncovered]:
    unknown = [kind for kind in _layer_types(config) if kind not in _KNOWN_LAYERS]
    return [Uncovered(listed("layer type", unknown), "cache")] if unknown else []
