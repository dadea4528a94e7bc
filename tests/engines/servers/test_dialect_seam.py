"""A new kind of server takes one file, which is this one, and one line."""

import subprocess
import sys

import pytest

from gputop_llm.core.address import parse_address
from gputop_llm.core.server_kinds import KNOWN_SERVERS, KnownServer
from gputop_llm.engines.servers import kinds
from gputop_llm.engines.servers.counters import Counters
from gputop_llm.engines.servers.dialect import Dialect, optional
from gputop_llm.sensors.http import Http
from gputop_llm.sensors.server_processes import find_servers
from tests.engines.servers.hosting import hosted
from tests.standins.servers import Server


class Toy(Dialect):
    owner = "toys"

    async def identify(self, http, address, asked, listed):
        about = await optional(http, f"{address.root}/about")
        return self.from_listing(address, asked, listed, [])._replace(version=about["release"])

    def extras(self, ask):
        return {"wind_up": ask.settings.max_tokens}

    async def counters(self, http, address, served):
        return Counters({"running": (await http.json(f"{address.root}/about"))["busy"]})


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setitem(
        KNOWN_SERVERS, "toy", KnownServer("Toy Server", f"{__name__}:Toy", ".*toy-serve", 4321)
    )
    with Server() as server:
        server.pages["/v1/models"] = {"data": [{"id": "top", "owned_by": "Toys"}]}
        server.pages["/about"] = {"release": "7", "busy": 3}
        yield server


def test_it_is_recognised_asked_and_named(server):
    with hosted(server.address) as session:
        run = session.run(tokens=4)
    assert (run.model.engine, run.model.title, run.model.engine_version) == ("toy", "Toy Server", "7")
    assert run.generated_tokens == server.generations[0]["wind_up"] == 4


async def test_it_is_watched(server):
    http, address = Http(None, None, ""), parse_address(server.address)
    counters = await kinds.read_counters(http, address, await kinds.identify(http, address, None))
    await http.close()
    assert counters.values == {"running": 3}


def test_its_process_is_found(server):
    command = [sys.executable, "-c", "print(flush=True);input()", "toy-serve"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        found = [(each.title, each.address) for each in find_servers() if each.pid == process.pid]
        process.stdin.write(b"\n")
    assert found == [("Toy Server", "localhost:4321")]
