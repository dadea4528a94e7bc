"""Finding what a model has that no rule accounts for."""

import re
from collections.abc import Iterable

from gputop_llm.core.shape import Uncovered
from gputop_llm.models.families.description import Description
from gputop_llm.models.families.family import Family

_KNOWN_KINDS = re.compile(
    r"attn_(q|k|v|qkv|qkv_gate|output|gate|q_a|q_b|kv_a_mqa|kv_b|k_b|v_b)"
    r"|ffn_(gate|up|down|gate_up)(_exps|_shexp)?|ffn_gate_inp(_shexp)?|ffn_latent_(down|up|in|out)"
    r"|ssm_(in|out|x|dt|ba|alpha|beta|beta_alpha)|shortconv\.(in|out)_proj"
    r"|token_embd|per_layer_token_embd|position_embd|output|unread"
)
# Keys that change what a step stores or reads, although the tensors look ordinary.
_UNKNOWN_SETTINGS = re.compile(
    r"attention\.(indexer|compress_ratios|kv_source|kv_lora_rank_swa|cross_attention)"
    r"|num_loops|total_ut_steps|loop\.count|hrm\.|decoder_block_count"
)
_MOST_NAMED, _LONGEST_NAME = 3, 40


def listed(noun: str, names: Iterable[str]) -> str:
    """A few of the names from a header, as in `the tensors a, b, c and 2 more`."""
    unique = list(dict.fromkeys(names))
    shown = ", ".join(name[:_LONGEST_NAME] for name in unique[:_MOST_NAMED])
    more = f" and {len(unique) - _MOST_NAMED} more" if len(unique) > _MOST_NAMED else ""
    return f"the {noun}{'s' * (len(unique) > 1)} {shown}{more}"


def _unknown_tensors(model: Description, family: Family) -> list[Uncovered]:
    """Only matrices matter: a vector is too small to move a figure."""
    places = {
        tensor.kind: tensor.layer
        for tensor in model.tensors
        if tensor.weights.matrix_parameters and (tensor.layer or 0) < model.layers
    }
    unknown = [
        kind
        for kind in places
        if not _KNOWN_KINDS.fullmatch(kind)
        and not (family.own_kinds and re.fullmatch(family.own_kinds, kind))
    ]
    if not unknown:
        return []
    in_a_layer = any(places[kind] is not None for kind in unknown)
    return [Uncovered(listed("tensor", unknown), "both" if in_a_layer else "weights")]


def _unknown_settings(model: Description) -> list[Uncovered]:
    keys = [
        key for key, value in model.settings.items() if _UNKNOWN_SETTINGS.match(key) and value not in (0, 1)
    ]
    return [Uncovered(listed("setting", keys))] if keys else []


def uncovered(model: Description, family: Family) -> tuple[Uncovered, ...]:
    """Call it last: the rules add to `model.gaps` as they go."""
    return tuple(dict.fromkeys([*_unknown_tensors(model, family), *_unknown_settings(model), *model.gaps]))
