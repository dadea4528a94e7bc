"""The shape of a folder of safetensors, from its headers."""

from gputop_llm.core.shape import ModelShape, Uncovered, Weights
from gputop_llm.models.families.coverage import listed
from gputop_llm.models.families.description import Config, Description, Tensor
from gputop_llm.models.families.registry import family_named
from gputop_llm.models.formats.counting import count_shape
from gputop_llm.models.formats.folder import ModelFolder
from gputop_llm.models.formats.folder_names import named
from gputop_llm.models.formats.folder_settings import shared_settings, unknown_layer_types
from gputop_llm.models.formats.packed_weights import Unpacked, Unpacker
from gputop_llm.models.formats.quantized_sizes import Resize
from gputop_llm.models.formats.tensors import is_multiplied, positive


def _tensor(name: str, shape: tuple[int, ...], held: Unpacked, experts: int, width: int) -> Tensor:
    kind, role, layer = named(name, shape, experts)
    is_matrix = len(shape) > 1 and "bias" not in name.rpartition(".")[2] and is_multiplied(kind)
    inputs, outputs = held.inputs, held.outputs
    # Some families stack experts as (expert, input, output). The model's width shows which way round.
    wide_side, other_side = (outputs, inputs) if kind == "ffn_down_exps" else (inputs, outputs)
    if role == "routed" and len(shape) == 3 and other_side == width != wide_side:
        inputs, outputs = outputs, inputs
    weights = Weights(held.bytes, held.parameters, held.parameters if is_matrix else 0)
    return Tensor(kind, role, weights, layer, inputs, outputs)


def _language_config(folder: ModelFolder) -> dict[str, object]:
    """Multimodal models keep it one level down, under one of a few names."""
    return folder.text_config | folder.section("llm_config") | folder.section("language_config")


def folder_shape(folder: ModelFolder, resize: Resize | None = None) -> ModelShape | None:
    """None when the settings lack what counting needs."""
    stated = _language_config(folder)
    family = family_named(str(stated.get("model_type")))
    config = Config({**family.config_defaults, **stated})
    if not config.layers or not config.width:
        return None
    settings = shared_settings(config) | family.from_config(config)
    experts, unpacker = positive(settings["expert_count"]) or 0, Unpacker(folder)
    tensors, unsure = [], []
    for name, stored in folder.tensors.items():
        held = unpacker.unpacked(name)
        tensors.append(_tensor(name, stored.shape, held, experts, config.width))
        if not held.is_sure and tensors[-1].weights.matrix_parameters:
            unsure.append(f"{name.rpartition('.')[2]} ({stored.dtype})")
    gaps = unknown_layer_types(config)
    if unsure:
        gaps.append(Uncovered(f"the packing of {listed('tensor', unsure)}", "weights"))
    return count_shape(
        folder.architecture, Description(settings, config.layers, tensors, gaps), family, resize
    )
