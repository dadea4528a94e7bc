"""llama-server's flags, which Ollama and llama-swap pass on to it too."""

from gputop_llm.core.speculation import Drafter
from gputop_llm.engines.servers.flags import Flag, Flags, count, is_set
from gputop_llm.models.formats.ggml_types import BY_NAME

LLAMA_FLAGS = (
    Flag("--threads -t", "LLAMA_ARG_THREADS"),
    Flag("--threads-batch -tb"),
    Flag("--ctx-size -c", "LLAMA_ARG_CTX_SIZE"),
    Flag("--parallel -np", "LLAMA_ARG_N_PARALLEL"),
    Flag("--batch-size -b", "LLAMA_ARG_BATCH"),
    Flag("--ubatch-size -ub", "LLAMA_ARG_UBATCH"),
    Flag("--flash-attn -fa", "LLAMA_ARG_FLASH_ATTN"),
    Flag("--cache-type-k -ctk", "LLAMA_ARG_CACHE_TYPE_K"),
    Flag("--cache-type-v -ctv", "LLAMA_ARG_CACHE_TYPE_V"),
    Flag("--cache-ram -cram", "LLAMA_ARG_CACHE_RAM"),
    Flag("--no-cache-prompt", is_switch=True),
    Flag("--cache-reuse", "LLAMA_ARG_CACHE_REUSE"),
    Flag("--n-gpu-layers -ngl --gpu-layers", "LLAMA_ARG_N_GPU_LAYERS"),
    Flag("--device -dev", "LLAMA_ARG_DEVICE"),
    Flag("--split-mode -sm", "LLAMA_ARG_SPLIT_MODE"),
    Flag("--cpu-moe -cmoe", "LLAMA_ARG_CPU_MOE", is_switch=True),
    Flag("--n-cpu-moe -ncmoe", "LLAMA_ARG_N_CPU_MOE"),
    Flag("--override-tensor -ot", "LLAMA_ARG_OVERRIDE_TENSOR"),
    Flag("--no-kv-offload -nkvo", is_switch=True),
    Flag("--rpc", "LLAMA_ARG_RPC", is_switch=True),
    Flag("--spec-type", "LLAMA_ARG_SPEC_TYPE"),
    Flag("--spec-draft-model -md --model-draft", "LLAMA_ARG_SPEC_DRAFT_MODEL", is_switch=True),
    Flag("--spec-draft-n-max --draft-max --draft", "LLAMA_ARG_SPEC_DRAFT_N_MAX"),
)


def ggml_element_bytes(name: str) -> float | None:
    kind = BY_NAME.get(name.upper())
    return kind.block_bytes / kind.block if kind else None


def llama_kv_bytes(flags: Flags) -> float | None:
    """Keys and values are taken to be of one size."""
    keys, values = (ggml_element_bytes(flags.get(f"--cache-type-{side}", "f16")) for side in "kv")
    return (keys + values) / 2 if keys and values else None


def llama_drafter(flags: Flags) -> Drafter | None:
    kinds = set(flags.get("--spec-type", "none").split(",")) - {"none"}
    if "--spec-draft-model" in flags or any(not kind.startswith("ngram") for kind in kinds):
        return "model"
    return "ngram" if kinds else None


def llama_offloads(flags: Flags, layers: int) -> bool:
    on_gpu = count(flags, "--n-gpu-layers")
    return (
        any(is_set(flags, name) for name in ("--cpu-moe", "--n-cpu-moe", "--no-kv-offload"))
        or "=CPU" in flags.get("--override-tensor", "")
        or (on_gpu is not None and on_gpu < layers)
    )
