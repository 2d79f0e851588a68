"""`kill -9` at random moments under load. FLOPLEDGER_TEST_KILLS says how many."""

import os
import random
import signal
import socket
import time
from pathlib import Path

import pytest
from senders import Load

from live import Service, wait_for

pytestmark = [pytest.mark.embedded, pytest.mark.system]

KILLS = int(os.environ.get("FLOPLEDGER_TEST_KILLS", 3))
SEED = int(os.environ.get("FLOPLEDGER_TEST_SEED", 1))
_LONGEST_LIFE_S = 2.5


def descendants(pid):
    found = []
    for listing in Path(f"/proc/{pid}/task").glob("*/children"):
        try:
            children = listing.read_text().split()
        except OSError:  # the thread has ended
            continue
        found += [one for child in map(int, children) for one in (child, *descendants(child))]
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def start_the_dashboard(service):
    before = set(descendants(service.process.pid))
    with socket.create_connection(("127.0.0.1", service.ports["dashboard"])):
        wait_for(lambda: set(descendants(service.process.pid)) - before, "the dashboard's process")


def test_every_acknowledged_record_is_there_once_however_often_it_is_killed(store):
    chance, service = (
        random.Random(SEED),
        Service(store, "--analysis-interval-s", "0.5", "--tz", "UTC"),
    )
    began_s, early_kills, children = time.monotonic(), 0, []
    with service, Load(service) as load:
        start_s = time.monotonic() - began_s
        for kill in range(KILLS):
            if kill % 5 == 2:
                # While the store is being opened, and is clearing up after the last kill.
                early_kills += 1
                time.sleep(chance.uniform(0.2, 0.7) * start_s)
            else:
                service.wait_until_ready()
                time.sleep(chance.uniform(0, _LONGEST_LIFE_S))
            if kill % 5 == 0:
                start_the_dashboard(service)
            children += descendants(service.process.pid)
            assert service.stop(signal.SIGKILL) == -signal.SIGKILL, service.log()
            # At once, as a supervisor would. It fails if a child still holds a port or the store.
            service.launch()
        service.wait_until_ready()
        load.wait_for_more("acknowledged")
        load.assert_each_record_is_there_once()
        wait_for(lambda: not any(map(is_running, children)), "the killed services' children", 10)
    assert "Traceback" not in service.log()
    records, retries = load.total("acknowledged"), load.total("retries")
    assert retries
    print(f"\n{KILLS} kills, {early_kills} at a start: {records:,} records, {retries:,} retries")
