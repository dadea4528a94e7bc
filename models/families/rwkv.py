"""RWKV 6 and 7, which have no cache at all."""

from gputop_llm.models.families.description import Description
from gputop_llm.models.families.family import Family


class Rwkv(Family):
    names = ("rwkv6", "rwkv6qwen2", "rwkv7", "arwkv7")
    own_kinds = r"(time|channel)_mix_\w+"

    def state_elements(self, model: Description, layer: int) -> int:
        head, shifted_tokens = model.count("wkv.head_size"), model.count("token_shift_count") or 2
        return model.count("embedding_length") * (head + shifted_tokens) if head else 0
