"""What a result was measured on."""

from gputop_llm.core.model import ModelInfo
from gputop_llm.core.units import decimal, whole


def model_setup(model: ModelInfo) -> list[tuple[str, str]]:
    """What does not apply to this model or engine is left out."""
    shape = model.shape
    rows = {
        "model": model.name,
        "weights": ", ".join(filter(None, (model.precision, model.rounding))),
        "parameters": shape and decimal(shape.parameters, "").strip(),
        "engine": f"{model.title} {model.engine_version}".strip(),
        "server": model.server and model.server.url,
        "device": model.device_names,
        "driver": model.driver,
        "threads": model.threads and whole(model.threads),
        "tensor parallel": model.tensor_parallel and "yes",
        "context": model.known_context and whole(model.known_context, " tokens"),
        "KV cache": model.kv_bytes_per_token and f"{decimal(model.kv_bytes_per_token, 'B')} a token",
        "attention": model.attention,
        "draft model": model.draft and model.draft.name,
    }
    return [(name, str(text)) for name, text in rows.items() if text]
