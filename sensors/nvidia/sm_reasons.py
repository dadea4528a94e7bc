"""Why an NVIDIA card shows no SM activity, and what mends each cause."""

DCGMI_VARIABLE, CUPTI_VARIABLE = "GPUTOP_LLM_DCGMI", "GPUTOP_LLM_CUPTI"

TOO_OLD = "cards before Volta have no such counters"
MIG_BEFORE_HOPPER = "it is not read for MIG slices before Hopper"
NEEDS_DCGM = "this card needs DCGM"
NEEDS_CUPTI = "this card needs CUPTI"
NEEDS_EITHER = "this card needs DCGM or CUPTI"
DCGM_NOT_RUNNING = "DCGM's host engine is not running"
DCGM_NOT_ROOT = "DCGM's host engine is not running as root"
DCGM_UNSUPPORTED = "DCGM does not profile this card"
DCGM_SILENT = "DCGM gives no value"
CUPTI_SILENT = "CUPTI gives no value"
CUPTI_MISSING = "cupti-python is not installed"
CUPTI_DENIED = "CUPTI is not permitted"
CUPTI_TAKEN = "another profiler holds this card"

_START_DCGM = "start its host engine as root: `sudo systemctl start nvidia-dcgm`"
_INSTALL_CUPTI = "pip install 'cupti-python>=13.3,<14'"
_USE_CUPTI = f"run `{_INSTALL_CUPTI}` (it needs a driver for CUDA 13) and set {CUPTI_VARIABLE}=1"
_PERMIT = "run as root, or load the driver with NVreg_RestrictProfilingToAdminUsers=0"
FIXES = {
    NEEDS_DCGM: f"Install DCGM, and {_START_DCGM}.",
    NEEDS_CUPTI: f"For CUPTI, {_USE_CUPTI}. Then {_PERMIT}.",
    NEEDS_EITHER: f"On a data-centre card, install DCGM and {_START_DCGM}. Or {_USE_CUPTI}; then {_PERMIT}.",
    DCGM_NOT_RUNNING: f"For DCGM, {_START_DCGM}.",
    DCGM_NOT_ROOT: f"For DCGM, {_START_DCGM}.",
    DCGM_UNSUPPORTED: f"For CUPTI, {_USE_CUPTI}. Then {_PERMIT}.",
    DCGM_SILENT: "Close any other profiler, such as Nsight, and restart DCGM's host engine.",
    CUPTI_MISSING: f"Run `{_INSTALL_CUPTI}`.",
    CUPTI_DENIED: f"For CUPTI, {_PERMIT}.",
    CUPTI_TAKEN: "Close Nsight or the other gputop-llm, or run `dcgmi profile --pause`.",
}
