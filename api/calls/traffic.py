"""`traffic`: what a running server is doing for everyone, as `gputop-llm ADDRESS --once` reports it."""

from gputop_llm.calls.server_traffic import server_traffic
from gputop_llm.core.address import is_address
from gputop_llm.core.errors import BadInput
from gputop_llm.requests.base import takes
from gputop_llm.requests.traffic import TrafficRequest
from gputop_llm.results.traffic import TrafficResult


@takes(TrafficRequest)
def traffic(request: TrafficRequest) -> TrafficResult:
    """Read a server's counters twice, a second apart, and return its rates. Nothing is generated."""
    if not is_address(request.address):
        raise BadInput("That is not a server's address. Write it as localhost:8000 or https://host/v1.")
    report = server_traffic(request.load(request.address), request.api_key())
    return TrafficResult(report.to_dict, report.to_text)
