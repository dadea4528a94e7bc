"""Every family with rules of its own. To add one, write its file and list it here."""

import re

from gputop_llm.models.families import delta_net, gemma, lfm2, llama4, mamba, plain, rwkv, windowed
from gputop_llm.models.families.family import Family

FAMILIES: list[Family] = [
    delta_net.DeltaNet(),
    delta_net.KimiLinear(),
    gemma.Gemma2(),
    gemma.Gemma3(),
    gemma.Gemma3n(),
    gemma.Gemma4(),
    lfm2.Lfm2(),
    llama4.Llama4(),
    mamba.Mamba(),
    mamba.MambaHybrid(),
    mamba.NemotronH(),
    plain.Plain(),
    rwkv.Rwkv(),
    windowed.EveryFourthFull(),
    windowed.Exaone4(),
    windowed.FullThenThreeWindows(),
    windowed.GptOss(),
    windowed.Plamo3(),
]


def _bare(name: str) -> str:
    """One spelling for `gpt-oss`, `gpt_oss` and `gptoss`, and for `qwen3_5_text` and `qwen35`."""
    return re.sub(r"[-_.]", "", name.lower().removesuffix("_text"))


def family_named(name: str) -> Family:
    """The family of a GGUF architecture or a config's model type; the general rules for an unknown one."""
    return next((family for family in FAMILIES if _bare(name) in map(_bare, family.names)), Family())
