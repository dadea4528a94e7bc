import pytest

from tests.support import cli_json


@pytest.fixture
def gpus(monkeypatch):
    """gpus("rtx4090,h100", BUSY=3) is what `gpus --json` lists over the stand-in driver."""

    def read(kinds, **settings):
        for name, value in {"GPUS": kinds, **settings}.items():
            monkeypatch.setenv(f"STANDIN_{name}", str(value))
        return cli_json("gpus")["gpus"]

    return read
