"""Two processes that want one folder."""

import pytest

from live import Service, events_request, wait_for
from support import only_job, worked_example

pytestmark = [pytest.mark.embedded, pytest.mark.system]


def test_of_two_services_started_together_one_runs_and_the_other_says_why_not(store, tmp_path):
    rivals = [Service(store, log_path=tmp_path / f"{n}.log") for n in range(2)]
    for rival in rivals:
        rival.launch()
    try:
        (loser,) = wait_for(lambda: [r for r in rivals if r.process.poll() is not None], "a loser")
        (winner,) = (rival for rival in rivals if rival is not loser)
        assert loser.stop() == 1
        assert "in use by another process" in loser.log() or "holds the store" in loser.log()
        winner.wait_until_ready().send(events_request(worked_example()))
        loser.launch()
        assert loser.process.wait(60) == 1
        assert f"another `flopledger serve` holds the store {store}" in loser.log()
        winner.catch_up()
        assert round(only_job("--store", store)["goodput"], 4) == 0.4673
    finally:
        for rival in rivals:
            rival.stop()
