"""`gputop_llm.demo`."""

from gputop_llm.requests.base import takes
from gputop_llm.requests.demo import DemoRequest
from gputop_llm.results.demo import DemoResult


@takes(DemoRequest)
def demo(request: DemoRequest) -> DemoResult:
    """Race three quantizations that suit this machine, and explain the result in three captions."""
    from gputop_llm.calls.demo_show import perform_demo  # It imports the hub's library.

    return perform_demo(request)
