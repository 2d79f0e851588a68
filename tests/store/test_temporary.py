import polars as pl

from flopledger.app import reporting
from flopledger.core.facts import COLLECTIVES, STREAMS

_MADE = "SELECT name FROM system.tables WHERE database = currentDatabase()"


def test_only_what_is_used_is_made():
    with reporting.temporary_store() as store:
        assert store.read_table(COLLECTIVES).equals(COLLECTIVES.empty())
        assert store.frame("SELECT count() FROM jobs").item() == 0
        made = set(store.frame(_MADE)["name"])
        assert {"jobs", "result_jobs"} <= made
        assert COLLECTIVES.name not in made


def test_a_table_is_found_however_it_is_named():
    with reporting.temporary_store() as store:
        store.insert(STREAMS.name, pl.DataFrame({"path": ["a.log"]}))
        assert store.read_streams()["path"].to_list() == ["a.log"]
        assert store.frame("SELECT count() FROM streams, collectives").item() == 0
