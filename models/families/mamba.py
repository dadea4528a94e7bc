"""Mamba layers, alone or beside attention. A GGUF states their sizes alike; each config has its own keys."""

from gputop_llm.models.families.description import Config, Settings
from gputop_llm.models.families.family import Family, ssm_settings


class Mamba(Family):
    names = ("mamba", "mamba2", "falcon_mamba")

    def from_config(self, config: Config) -> Settings:
        inner = config.count("intermediate_size") or (config.count("expand") or 2) * config.width
        return ssm_settings(
            inner, config.count("state_size"), config.count("n_groups"), config.count("conv_kernel")
        )


class MambaHybrid(Family):
    """In Falcon-H1 each layer has both kinds. Jamba's Mamba is the first version, which has no groups."""

    names = ("granitehybrid", "granitemoehybrid", "bamba", "falcon-h1", "jamba")

    def from_config(self, config: Config) -> Settings:
        inner = config.count("mamba_d_ssm") or (config.count("mamba_expand") or 2) * config.width
        return ssm_settings(
            inner, config.count("mamba_d_state"), config.count("mamba_n_groups"), config.count("mamba_d_conv")
        )


class NemotronH(Family):
    """A layer is one thing only: a Mamba, attention, an MLP or experts. `expand` is stated but unused."""

    names = ("nemotron_h", "nemotron_h_moe", "nemotron_h_omni")

    def from_config(self, config: Config) -> Settings:
        return ssm_settings(
            config.count("mamba_num_heads") * config.count("mamba_head_dim"),
            config.count("ssm_state_size", "mamba_state_dim"),
            config.count("n_groups", "mamba_n_groups", "mamba_num_groups"),
            config.count("conv_kernel", "mamba_d_conv"),
        )
