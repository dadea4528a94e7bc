"""What each tensor of a folder would be called in a GGUF, and what part it plays."""

import re
from functools import lru_cache
from typing import NamedTuple

from gputop_llm.models.formats.tensors import Role

_NOT_LANGUAGE = re.compile(
    r"(^|\.)(vision_\w+|visual|audio_\w+|sound_\w+|embed_(vision|audio)|multi_modal_projector|mm_projector"
    r"|mlp1|mtp\w*)\."
)
_LAYER = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d{1,9})\.")
_NUMBER = re.compile(r"\.\d+(?=\.)")
_EXPERT_NUMBER = re.compile(r"experts\.\d+\.")
_ROUTED = re.compile(r"(^|\.)(experts|switch_mlp)\.")
_SHARED = re.compile(r"(^|\.)(shared?_experts?|shared_mlp)\.")

_OUTSIDE_LAYERS: dict[str, tuple[str, Role]] = {
    "embed_tokens_per_layer": ("per_layer_token_embd", "lookup"),
    "embed_tokens|wte|tok_embeddings|embeddings?|word_embeddings|embed_in": ("token_embd", "embedding"),
    "wpe|embed_positions": ("position_embd", "lookup"),
    "lm_head|output|output_layer|embed_out": ("output", "head"),
    "per_layer_model_projection": ("per_layer_model_proj", "dense"),
    r"altup_\w*projections": ("altup_proj", "dense"),
}
_ATTENTION = r"(?:self_attn|self_attention|attention|attn|mixer)\."
_MAMBA = r"(?:mamba|mixer|linear_attn)\."
# The first that matches wins.
_IN_A_LAYER = {
    r"^conv\.conv": "shortconv.conv",
    r"^conv\.(?:in|out)_proj": "shortconv.in_proj",
    r"\w*conv1d": "ssm_conv1d",
    "A_log": "ssm_a",
    r"linear_attn\.in_proj_qkvz?": "attn_qkv",
    r"linear_attn\.\w*proj\w*": "ssm_in",
    _MAMBA + "(?:in|x|dt|out)_proj": "ssm_in",
    "[fg]_[ab]_proj": "ssm_f_a",
    _ATTENTION + "(?:q_proj|wq)": "attn_q",
    _ATTENTION + "(?:k_proj|wk)": "attn_k",
    _ATTENTION + "(?:v_proj|wv)": "attn_v",
    _ATTENTION + "(?:qkv_proj|query_key_value|c_attn|Wqkv|wqkv|W_pack)": "attn_qkv",
    _ATTENTION + "(?:o_proj|out_proj|c_proj|dense|wo)": "attn_output",
    _ATTENTION + "(?:gate_proj|g_proj|b_proj)": "attn_gate",
    _ATTENTION + "q_a_proj": "attn_q_a",
    _ATTENTION + "q_b_proj": "attn_q_b",
    _ATTENTION + "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    _ATTENTION + "(?:kv_b_proj|embed_q|unembed_out)": "attn_k_b",
    r"altup\.\w+": "altup_router",
    r"laurel\.\w+": "laurel_l",
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    r"fc\d_latent_proj": "ffn_latent_down",
    "gate|router|shared_expert_gate": "ffn_gate_inp",
    "down_proj(?:_blocks)?|w2|output_linear|c_proj|fc2|dense_4h_to_h|fc_out": "ffn_down",
    "(?:gate|up|gate_up)_proj(?:_blocks)?|w1|w3|v1|input_linear|c_fc|fc1|dense_h_to_4h|fc_in": "ffn_up",
}


class Named(NamedTuple):
    kind: str
    role: Role
    layer: int | None = None


def _holds(name: str, parts: str) -> bool:
    return re.search(rf"(?:^|\.)(?:{parts})(?:\.|$)", name) is not None


def _own_name(name: str) -> str:
    return name.removesuffix(".weight")


@lru_cache(maxsize=4096)
def _in_a_layer(name: str, is_stack: bool) -> tuple[str, Role]:
    kind = next((kind for parts, kind in _IN_A_LAYER.items() if _holds(name, parts)), _own_name(name))
    is_mlp = kind in ("ffn_up", "ffn_down")
    if _SHARED.search(name):
        return f"{kind}_shexp" if is_mlp else kind, "dense"
    if _ROUTED.search(name) or (is_stack and kind not in ("ssm_conv1d", "attn_k_b")):
        return f"{kind}_exps" if is_mlp else kind, "routed"
    return kind, "dense"


def named(name: str, shape: tuple[int, ...], experts: int) -> Named:
    # Some families stack their experts under a name that does not say so.
    is_stack = len(shape) > 2 and shape[0] == experts
    # Without the expert's number, a hundred thousand names become a few thousand.
    return _named(_EXPERT_NUMBER.sub("experts.", name), len(shape) > 1, is_stack)


@lru_cache(maxsize=256)
def _named(name: str, is_matrix: bool, is_stack: bool) -> Named:
    if _NOT_LANGUAGE.search(name):
        return Named("unread", "lookup")
    if layer := _LAYER.search(name):
        return Named(*_in_a_layer(_NUMBER.sub("", name[layer.end() :]), is_stack), int(layer[1]))
    for parts, (kind, role) in _OUTSIDE_LAYERS.items():
        if _holds(name, parts):
            return Named(kind, role)
    return Named(_own_name(name), "lookup" if is_matrix else "norm")
