"""Two-layer GGUF files of random weights, which llama.cpp runs. Their tokens are bytes."""

import gguf
import numpy as np

WIDTH, WIDE, EXPERTS, VOCABULARY = 128, 256, 4, 259
ATTENTION = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output"), (WIDTH, WIDTH))
DENSE = {"ffn_gate": (WIDE, WIDTH), "ffn_up": (WIDE, WIDTH), "ffn_down": (WIDTH, WIDE)}
ROUTED = {f"{name}_exps": (EXPERTS, *size) for name, size in DENSE.items()} | {
    "ffn_gate_inp": (EXPERTS, WIDTH)
}
NORMS = {"attn_norm": (WIDTH,), "ffn_norm": (WIDTH,)}
POST_NORMS = {"post_attention_norm": (WIDTH,), "post_ffw_norm": (WIDTH,)}
HEAD_NORMS = {"attn_q_norm": (WIDTH // 2,), "attn_k_norm": (WIDTH // 2,)}
CONVOLUTION = {
    "shortconv.conv": (WIDTH, 3),
    "shortconv.in_proj": (3 * WIDTH, WIDTH),
    "shortconv.out_proj": (WIDTH, WIDTH),
}
# The architecture, each layer's tensors, and the settings that differ.
KINDS = {
    "dense": ("llama", [ATTENTION | DENSE] * 2, {}),
    "experts": ("llama", [ATTENTION | ROUTED] * 2, {"expert_count": EXPERTS, "expert_used_count": 1}),
    "windowed": ("gemma2", [ATTENTION | DENSE | POST_NORMS] * 2, {"attention.sliding_window": 16}),
    "hybrid": (
        "lfm2",
        [CONVOLUTION | DENSE, ATTENTION | HEAD_NORMS | DENSE],
        {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3},
    ),
}
_SETTINGS = {
    "block_count": 2,
    "context_length": 512,
    "embedding_length": WIDTH,
    "feed_forward_length": WIDE,
    "attention.head_count": 2,
    "attention.head_count_kv": 2,
}


def save(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_gguf(path, kind):
    architecture, layers, settings = KINDS[kind]
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(0)
    for key, value in (_SETTINGS | settings).items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))])
    writer.add_token_scores([0.0] * VOCABULARY)
    writer.add_token_types([2, 3, 3, *[6] * 256])
    last_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    tensors = {"token_embd": (VOCABULARY, WIDTH), last_norm: (WIDTH,)}
    for number, layer in enumerate(layers):
        tensors |= {f"blk.{number}.{name}": size for name, size in (NORMS | layer).items()}
    for name, size in tensors.items():
        values = random.normal(0, 0.2, size) if len(size) > 1 else np.ones(size)
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    save(writer)
    return path
