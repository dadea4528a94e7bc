"""The rules that hold for any model. A family's file overrides those in which it differs."""

from collections.abc import Mapping
from typing import ClassVar

from msgspec.structs import replace

from gputop_llm.core.shape import Attention, Uncovered
from gputop_llm.models.families.description import Config, Description, Settings, positive

WINDOW, PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"
HEADS, KV_HEADS = "attention.head_count", "attention.head_count_kv"
RECURRENT_LAYERS = "attention.recurrent_layers"
STATE_ELEMENT_BYTES = 4
"""llama.cpp keeps recurrent state in F32, whatever the cache's type."""

_ATTENDING = {"attn_output", "attn_q", "attn_k", "attn_q_b", "attn_kv_a_mqa"}
_RECURRENT = ("ssm_", "shortconv", "time_mix")


def windowed(layer: int, period: int) -> bool:
    """Every `period`-th layer sees the whole context; the rest see a window."""
    return (layer + 1) % period != 0


def ssm_settings(inner: int, state: int, groups: int, kernel: int) -> Settings:
    return {
        "ssm.inner_size": inner,
        "ssm.state_size": state,
        "ssm.group_count": groups,
        "ssm.conv_kernel": kernel,
    }


class Family:
    names: tuple[str, ...] = ()
    """Its architectures in a GGUF, Ollama's among them, and its model types in a config.json."""
    own_kinds: str | None = None
    """A pattern for the kinds of matrix that only this family's rules account for."""
    config_defaults: ClassVar[Mapping[str, object]] = {}
    """What transformers assumes where a config.json is silent."""
    period = 0
    """Every so many layers, one sees the whole context. llama.cpp fixes this in code."""
    full_first = False
    """Whether that layer opens a period or closes it."""
    usual_window = 0
    keeps_all = False

    def from_config(self, config: Config) -> Settings:
        """The family's own keys of a config.json, as a GGUF would state them."""
        return {}

    def is_recurrent(self, model: Description, layer: int) -> bool:
        has_tensors = any(kind.startswith(_RECURRENT) for kind in model.kinds(layer))
        return has_tensors or _is_stated_recurrent(model, layer)

    def attends(self, model: Description, layer: int) -> bool:
        """A delta net's input is called `attn_qkv` too."""
        if _is_stated_recurrent(model, layer):
            return False
        kinds = model.kinds(layer)
        is_fused = "attn_qkv" in kinds and not self.is_recurrent(model, layer)
        return is_fused or bool(kinds & _ATTENDING)

    def state_elements(self, model: Description, layer: int) -> int:
        """What a recurrent layer keeps for a stream: the convolution's last inputs, and the state itself."""
        inner, state = model.count("ssm.inner_size"), model.count("ssm.state_size")
        if not inner or not state:
            return 0
        channels = inner + 2 * model.count("ssm.group_count") * state
        return max(0, model.count("ssm.conv_kernel") - 1) * channels + inner * state

    def window_size(self, model: Description) -> int:
        return model.count(WINDOW) or self.usual_window

    def slides(self, model: Description, layer: int) -> bool:
        pattern = model.settings.get(PATTERN)
        if isinstance(pattern, tuple) and pattern:
            return bool(model.value(PATTERN, layer))
        if period := positive(pattern) or self.period:
            return layer % period != 0 if self.full_first else windowed(layer, period)
        window = self.window_size(model)
        if window < (model.count("context_length") or window + 1):
            model.gaps.append(Uncovered(f"a window of {window:,} tokens on unnamed layers", "cache"))
        return False

    def stores(self, model: Description, layer: int) -> bool:
        """False for a layer that reads an earlier layer's cache."""
        return layer < model.layers - model.count("attention.shared_kv_layers")

    def caches_latent(self, model: Description, layer: int) -> bool:
        # Files from before llama.cpp cached the latent have no _mla keys, and cache whole heads.
        return bool(model.count("attention.key_length_mla")) or "attn_k_b" in model.kinds(layer)

    def attention(self, model: Description, layer: int) -> Attention | None:
        if model.value(KV_HEADS, layer) == 0:
            return None
        slides = bool(self.window_size(model)) and self.slides(model, layer)
        key, value = _head_sizes(model, layer, slides)
        heads = model.count(HEADS, layer) or model.inputs("attn_output", layer) // (value or 1)
        rank = model.count("attention.kv_lora_rank")
        if rank and self.caches_latent(model, layer):
            attention = Attention.latent(heads, rank, model.count("rope.dimension_count"))
        elif heads and key:
            elements = _kv_elements(model, layer, heads, key, value)
            attention = Attention(elements, 2 * heads * (key + value))
        else:
            model.gaps.append(Uncovered("attention whose heads are not stated", "cache"))
            return None
        return replace(
            attention,
            window=self.window_size(model) if slides else None,
            stores=self.stores(model, layer),
            keeps_all=slides and self.keeps_all,
        )


def _is_stated_recurrent(model: Description, layer: int) -> bool:
    """Some recurrent layers name their matrices as attention does, and only a key tells them apart."""
    stated = model.value(RECURRENT_LAYERS, layer)
    if stated is not None:
        return bool(stated)
    interval = model.count("full_attention_interval")
    return interval > 0 and (layer + 1) % interval != 0 and "attn_k" not in model.kinds(layer)


def _head_sizes(model: Description, layer: int, slides: bool) -> tuple[int, int]:
    def stated(name: str) -> int:
        in_window = model.count(f"attention.{name}_length_swa", layer) if slides else 0
        return in_window or model.count(f"attention.{name}_length", layer)

    heads = model.count(HEADS, layer)
    key = stated("key") or (model.count("embedding_length") // heads if heads else 0)
    return key, stated("value") or key


def _kv_elements(model: Description, layer: int, heads: int, key: int, value: int) -> int:
    """What a token adds to a layer's cache. The K and V matrices show it even where the keys do not."""
    if keys := model.outputs("attn_k", layer):
        return keys + (model.outputs("attn_v", layer) or keys * value // key)
    if kv_heads := model.count(KV_HEADS, layer):
        return kv_heads * (key + value)
    beyond_queries = model.outputs("attn_qkv", layer) - heads * key
    if beyond_queries > 0:
        return beyond_queries
    if model.withholds(KV_HEADS):
        model.gaps.append(Uncovered("layers whose KV heads are not stated", "cache"))
    return heads * (key + value)
