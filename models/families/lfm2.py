"""LFM2. The layers that do not attend are short convolutions, which keep only their last inputs."""

from gputop_llm.models.families.description import Config, Description, Settings
from gputop_llm.models.families.family import Family


class Lfm2(Family):
    names = ("lfm2", "lfm2moe", "lfm2_vl")

    def from_config(self, config: Config) -> Settings:
        return {"shortconv.l_cache": config.count("conv_L_cache") or 3}

    def slides(self, model: Description, layer: int) -> bool:
        return True

    def state_elements(self, model: Description, layer: int) -> int:
        return model.count("embedding_length") * max(0, model.count("shortconv.l_cache") - 1)
