import pytest

from flopledger.ingest.agent.state import open_state


@pytest.fixture
def state(tmp_path_factory):
    with open_state(tmp_path_factory.mktemp("agent")) as opened:
        yield opened
