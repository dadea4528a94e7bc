"""What is said beside a counted figure when the counting rules do not cover the whole model."""

from gputop_llm.core.model import ModelInfo
from gputop_llm.core.shape import ModelShape
from gputop_llm.core.text import one_line


def shape_caveat(shape: ModelShape | None) -> str | None:
    """One sentence that names the doubtful figures and the cause; None if every rule applied."""
    if shape is None or not shape.uncovered:
        return None
    figures = " and ".join(figure for figure in ("weights", "cache") if shape.is_unsure_of(figure))
    gaps = one_line("; ".join(gap.what for gap in shape.uncovered))
    return f"Counts of the {figures}, and all that follows from them, may be wrong: no rule covers {gaps}."


def count_caveat(model: ModelInfo | None) -> str | None:
    return shape_caveat(model.shape if model else None)
