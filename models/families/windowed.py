"""Families that differ from the general rules only in which layers have a window."""

from gputop_llm.models.families.description import Description
from gputop_llm.models.families.family import Family


class GptOss(Family):
    names = ("gpt-oss",)
    period = 2


class EveryFourthFull(Family):
    names = ("afmoe", "cohere2", "exaone-moe", "mellum", "olmo2", "olmo3")
    period = 4


class FullThenThreeWindows(Family):
    names = ("cohere2moe", "laguna", "smallthinker")
    period = 4
    full_first = True


class Plamo3(Family):
    names = ("plamo3",)
    period = 8


class Exaone4(Family):
    names = ("exaone4",)
    period = 4
    usual_window = 4096

    def window_size(self, model: Description) -> int:
        """Only the 32B has windows."""
        return super().window_size(model) if model.layers == 64 else 0
