"""One message, with the remedy, for whatever ended a worker."""

import errno
import re
import signal

from gputop_llm.core.errors import Problem

OUT_OF_VRAM = (
    "Out of GPU memory. Use a smaller --context or --batch, --kv q8, a model with fewer bits, or more GPUs; "
    "`gputop-llm gpus` shows what else holds memory."
)
OUT_OF_RAM = "Out of memory. Use a smaller --context or --batch, or a model with fewer bits."
KILLED = "The worker was killed, perhaps for lack of RAM (see dmesg). Load the model again, or a smaller one."
_VRAM_SIGNS = re.compile(
    r"(CUDA|HIP|GPU)[^\n]*out of memory|Insufficient VRAM|cudaMalloc failed"
    r"|OutOfDeviceMemory|CUBLAS_STATUS_ALLOC_FAILED"
    # Under MIG, torch's allocator trips over NVML while it words its own out-of-memory error.
    r"|NVML_SUCCESS == r INTERNAL ASSERT FAILED",
    re.IGNORECASE,
)
_RAM_SIGNS = re.compile(r"std::bad_alloc|DefaultCPUAllocator: can't allocate memory")


def mentions_vram(text: str) -> bool:
    return bool(_VRAM_SIGNS.search(text))


def explain_exception(error: Exception) -> str:
    if isinstance(error, Problem):
        return str(error)
    if type(error).__name__ == "OutOfMemoryError" or mentions_vram(str(error)):
        return OUT_OF_VRAM
    if isinstance(error, MemoryError) or _RAM_SIGNS.search(str(error)):
        return OUT_OF_RAM
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return (
            "The disk is full. Free some space, or set HF_HOME and XDG_CACHE_HOME to folders on another disk."
        )
    if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        return (
            f"Cannot use {error.filename}: {error.strerror}. Fix its permissions; "
            "HF_HOME and XDG_CACHE_HOME move the caches."
        )
    summary = str(error).strip().partition("\n")[0][:300]
    return f"The engine failed with {type(error).__name__}: {summary}. Try `gputop-llm doctor`."


def explain_exit(status: int, log_tail: str) -> str:
    """For a worker that ended without a word. ExLlamaV2's C++ prints a CUDA error and calls exit()."""
    if mentions_vram(log_tail):
        return OUT_OF_VRAM
    if _RAM_SIGNS.search(log_tail):
        return OUT_OF_RAM
    if status == -signal.SIGKILL:
        return KILLED
    if status == -signal.SIGILL:
        return (
            "The engine was compiled for another CPU. Reinstall it on this machine with pip's --no-cache-dir."
        )
    how = f"died of {signal.strsignal(-status) or -status}" if status < 0 else f"exited with status {status}"
    return f"The worker {how}. Load the model again; if it recurs, try `gputop-llm doctor`."
