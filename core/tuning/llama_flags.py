"""A Load as the flags of llama-server."""

from gputop_llm.core.commands import KvPrecision, Load

USUAL_CHUNK = 512
ALL_LAYERS = 9999
_CACHE_TYPES: dict[KvPrecision, str] = {"f16": "f16", "q8": "q8_0", "q4": "q4_0"}


def speed_flags(load: Load, threads: int) -> dict[str, object]:
    """Those that bear on speed, apart from the context and drafting."""
    flags: dict[str, object] = {
        "--ubatch-size": load.chunk or USUAL_CHUNK,
        "--threads": threads,
        "--threads-batch": load.prefill_threads or threads,
        "--n-gpu-layers": ALL_LAYERS if load.gpu_layers is None else load.gpu_layers,
        "--cache-type-k": _CACHE_TYPES[load.kv],
        "--cache-type-v": _CACHE_TYPES[load.kv],
    }
    if load.flash_attn != "auto":
        flags["--flash-attn"] = load.flash_attn
    if load.cpu_moe:
        flags["--n-cpu-moe"] = load.cpu_moe
    if load.gpu_split:
        flags["--tensor-split"] = ",".join(map(str, load.gpu_split))
    if load.gpu_layers == 0:
        flags["--device"] = "none"  # Otherwise a GPU still takes long prompts.
    return flags
