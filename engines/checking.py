"""A worker that only finds out whether a model could load. It downloads no weights and uses no VRAM."""

import asyncio
import os
import time

from gputop_llm.core import events as ev
from gputop_llm.core.address import parse_address
from gputop_llm.core.commands import KEY_VARIABLE, Command, Load
from gputop_llm.engines.process.protocol import Outlet
from gputop_llm.models.spec import names_a_server


class CheckingHost:
    """Creating one emits Checked, or raises what the load would."""

    def __init__(self, load: Load, outlet: Outlet) -> None:
        if names_a_server(load.model):
            asyncio.run(_check_server(load, outlet))
        else:
            from gputop_llm.engines.local.checking import check_files

            check_files(load, outlet.report)
        outlet.emit(ev.Checked(time.monotonic()))

    def handle(self, command: Command) -> None:
        pass


async def _check_server(load: Load, outlet: Outlet) -> None:
    from gputop_llm.engines.servers.kinds import check_access
    from gputop_llm.sensors.credentials import read_credentials
    from gputop_llm.sensors.http import Http

    options, advice = load.server, f"Put the right one in {KEY_VARIABLE}, or in a file for --api-key-file."
    http = Http(
        os.environ.get(KEY_VARIABLE) or None, options.ca_file, advice, read_credentials(options.auth_file)
    )
    for secret in http.secrets:
        outlet.hide(secret)
    try:
        await check_access(http, parse_address(load.model), options.model)
    finally:
        await http.close()
