"""Gated delta nets between attending layers: Qwen3-Next, Qwen3.5 and later, OLMo Hybrid, Kimi Linear."""

from gputop_llm.models.families.description import Config, Description, Settings
from gputop_llm.models.families.family import HEADS, Family, ssm_settings


class DeltaNet(Family):
    """The state is a Mamba's in all but name, with the key heads as groups."""

    names = ("qwen3next", "qwen35", "qwen35moe", "olmo_hybrid")

    def from_config(self, config: Config) -> Settings:
        return ssm_settings(
            config.count("linear_num_value_heads") * config.count("linear_value_head_dim"),
            config.count("linear_key_head_dim"),
            config.count("linear_num_key_heads"),
            config.count("linear_conv_kernel_dim"),
        )


class KimiLinear(Family):
    """Its recurrent layers name their matrices as attention does, and convolve Q, K and V each."""

    names = ("kimi-linear",)
    own_kinds = r"ssm_[fg]_[ab]"

    def from_config(self, config: Config) -> Settings:
        nested = config.section("linear_attn_config")
        return {
            "kda.head_dim": config.count("linear_head_dim") or nested.count("head_dim"),
            "ssm.conv_kernel": config.count("linear_conv_kernel_dim")
            or nested.count("short_conv_kernel_size"),
        }

    def attends(self, model: Description, layer: int) -> bool:
        return not self.is_recurrent(model, layer)

    def state_elements(self, model: Description, layer: int) -> int:
        size = model.count("kda.head_dim")
        inner, kernel = model.count(HEADS, layer) * size, model.count("ssm.conv_kernel") or 4
        return 3 * (kernel - 1) * inner + inner * size
