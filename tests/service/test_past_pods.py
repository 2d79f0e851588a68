"""The map with its old pods set aside answers as the whole one does."""

import random

import pytest

from flopledger.alerts.scene import Scene
from flopledger.analytics.assembly.evidence import Evidence
from flopledger.app.analysis import pod_reader
from flopledger.app.analysis.inventory import Inventory
from flopledger.core.facts import STREAMS
from flopledger.core.frames import US_PER_DAY, US_PER_HOUR
from flopledger.core.place_facts import PLACE_FACTS
from flopledger.core.places import Places
from flopledger.sql import place_reads, publishing
from flopledger.sql.store import open_store

FIRST_DAY = 20_000
PODS, HOSTS = ("w-0", "w-1", "Slurmd.ns"), ("a", "b", "c")
TIMES_US = [None, *range(FIRST_DAY * US_PER_DAY, (FIRST_DAY + 9) * US_PER_DAY, 5 * US_PER_HOUR)]


def stay(name, host, start_us, end_us=None, gpu=""):
    key = start_us // US_PER_DAY if gpu else start_us
    row = {"kind": "pod", "name": name, "host": host, "pod": f"ml/{name}", "gpu": gpu}
    return row | {"stay": key, "start": start_us, "end": end_us}


def history(chance):
    """Each pod's rows, as the agent and then the exporter would tell them."""
    yield {"kind": "slurm_node", "name": "slurmd"}
    for name in PODS:
        edges = sorted(chance.sample(range(FIRST_DAY, FIRST_DAY + 9), 6))
        for first, last in zip(edges[::2], edges[1::2], strict=True):
            host, start_us = chance.choice(HOSTS), first * US_PER_DAY + 1
            if chance.random() < 0.6:
                yield stay(name, host, start_us)
                if chance.random() < 0.7:
                    yield stay(name, host, start_us, last * US_PER_DAY - US_PER_HOUR)
            for day in range(first, last):
                from_us, gpu = day * US_PER_DAY + 1, f"GPU-{host}"
                yield stay(name, host, from_us, from_us + US_PER_HOUR, gpu)
                yield stay(name, host, from_us + 20 * US_PER_HOUR, from_us + US_PER_DAY - 9, gpu)


def answers(places):
    asked = [(name, at_us) for name in (*PODS, *HOSTS) for at_us in TIMES_US]
    return [(places.locate(*one), places.gpus_of(*one), places.route(one[0])) for one in asked]


class Site:
    def __init__(self, store):
        self.store, self.evidence = store, Evidence()
        self.inventory = None

    def write(self, rows, stream=1, is_live=True):
        told = {"stream": stream, "path": "p", "folder": "", "format": "f", "is_live": is_live}
        facts = PLACE_FACTS.from_rows([row | {"stream": stream} for row in rows])
        self.store.write_facts(
            {PLACE_FACTS: facts}, STREAMS.from_rows([told | {"imported": 1, "options": "{}"}])
        )

    def follow(self):
        if self.inventory:
            self.inventory.follow(publishing.read_changes(self.store, 0))
        self.inventory = self.inventory or Inventory(self.store, self.evidence, with_shelved=True)
        return self.evidence.places

    def age(self):
        self.store.command(
            "ALTER TABLE place_facts UPDATE received = 1 WHERE 1 SETTINGS mutations_sync = 2"
        )


@pytest.fixture
def site(store):
    with open_store(str(store), create=True) as opened:
        yield Site(opened)


@pytest.mark.parametrize(("seed", "added_every_us"), [(1, 0), (2, US_PER_HOUR)])
def test_rows_in_any_order(site, monkeypatch, seed, added_every_us):
    monkeypatch.setattr(pod_reader, "ADDED_EVERY_US", added_every_us)
    monkeypatch.setattr(place_reads, "_ROWS_IN_A_QUERY", 4)
    chance = random.Random(seed)
    rows = list(history(chance))
    chance.shuffle(rows)
    for part in range(4):
        site.write(rows[part::4])
        whole = answers(Places.from_facts(site.store.read_facts()))
        assert answers(site.follow()) == whole
        if not (part and added_every_us):
            site.age()
            assert answers(site.follow()) == whole
            assert site.inventory.facts[PLACE_FACTS].filter(kind="pod").is_empty()
    assert {place.slurm_node for place, _, _ in whole if place.name in HOSTS} == {None, "slurmd"}


def test_a_file_counts_from_its_import_until_it_is_forgotten(site):
    site.follow()
    site.write([stay("w-0", "a", FIRST_DAY * US_PER_DAY)], 2, is_live=False)
    site.age()  # as when the import took long
    assert site.follow().host_of("w-0") == "a"
    site.store.forget_streams([2])
    assert site.follow().host_of("w-0") == "w-0"


def test_rows_are_not_missed_after_the_clock_is_set_back(site, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pod_reader, "read_clock_us", lambda _: 2**52)
        site.follow()
    site.write([stay("w-0", "a", FIRST_DAY * US_PER_DAY)])
    assert site.follow().host_of("w-0") == "a"


def test_an_alert_finds_the_pod_of_a_finding_that_began_long_before(site):
    began_us, now_us = FIRST_DAY * US_PER_DAY, (FIRST_DAY + 9) * US_PER_DAY
    site.write([stay("w", "a", began_us, began_us + 9), {"kind": "slurm_node", "name": "w"}])
    scene = Scene(site.store, now_us - US_PER_HOUR, now_us)
    assert scene.gpus_of("a") is None
    finding = {"hosts": ["a"], "gpus": [], "kind": "slow_rank", "summary": "", "start_us": began_us}
    (command,) = scene.suspects(finding | {"action": "scontrol update"}).commands
    assert "=w " in command
