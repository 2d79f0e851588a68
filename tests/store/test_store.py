import json
import subprocess
import sys

import polars as pl
import pytest

from flopledger.app.analysis.analyst import analyse_all
from flopledger.core.errors import StoreError
from flopledger.core.facts import FACT_TABLES, JOB_EVENTS, STREAMS
from flopledger.core.results import GPUS, JOBS, LEDGER, RESULT_TABLES
from flopledger.sql import schema
from flopledger.sql.connection import MARKER_FILE, connect
from flopledger.sql.publishing import RETRACTED, publish
from flopledger.sql.store import Store, open_store

from samples import TEXT_SAMPLES
from support import only_job, run, worked_example, write, write_events


@pytest.fixture
def filled(tmp_path, store):
    run("import", write_events(tmp_path / "events.csv", worked_example()), "--store", store)
    return store


def contents(folder):
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in folder.rglob("*")}


@pytest.mark.parametrize("command", [["report"], ["sql", "SELECT 1"], ["import", "-"]])
@pytest.mark.embedded
def test_a_newer_store_is_refused_untouched(filled, command):
    newer = schema.format_version() + 1
    (filled / MARKER_FILE).write_text(json.dumps({"format": newer}))
    before = contents(filled)
    result = run(*command, "--store", filled)
    assert result.exit_code == 1
    assert f"has format {newer}" in result.stderr
    assert contents(filled) == before


def test_a_newer_database_is_refused_with_no_marker_to_say_so(filled):
    with connect(str(filled), create=False) as client:
        client.command("INSERT INTO schema_migrations VALUES (999)")
    assert "has format 999" in run("report", "--store", filled).stderr


def test_migrations_are_numbered_without_gaps_and_can_be_run_again(filled):
    assert list(schema.migrations()) == list(range(1, schema.format_version() + 1))
    with connect(str(filled), create=False) as client:
        client.command("TRUNCATE TABLE schema_migrations")
    assert only_job("--store", filled)["attempts"] == 2


def test_a_migration_makes_the_views_anew(filled, monkeypatch):
    with connect(str(filled), create=False) as client:
        schema.execute(client, "CREATE OR REPLACE VIEW jobs AS SELECT 'an older one' AS job_id")
    later = {**schema.migrations(), schema.format_version() + 1: "-- Only a view has changed.\n"}
    monkeypatch.setattr(schema, "migrations", lambda: later)
    assert only_job("--store", filled)["attempts"] == 2


def test_the_tables_and_views_match_their_declarations(filled):
    with connect(str(filled), create=False) as client:
        for table in (STREAMS, *FACT_TABLES, *RESULT_TABLES, GPUS):
            block = client.raw_query(
                f"SELECT * EXCEPT ('^received$|_e[0-9]$') FROM {table.name}",
                settings={"asterisk_include_alias_columns": 1},
                fmt="ArrowStream",
            )
            assert dict(pl.read_ipc_stream(block).schema) == table.columns, table.name


def test_every_column_of_every_view_has_a_comment(filled):
    query = (
        "SELECT count() > 100, countIf(comment = '') FROM system.columns WHERE database = "
        "currentDatabase() AND table IN (SELECT name FROM system.tables WHERE engine = 'View')"
    )
    assert run("sql", query, "--format", "TSV", "--store", filled).stdout == "1\t0\n"


def test_results_are_replaced_whole_or_not_at_all(filled, monkeypatch):
    with open_store(str(filled)) as opened:
        before = opened.read_view(LEDGER).sort("attempt", "entry")
        results = dict(analyse_all(opened))
        results[LEDGER] = results[LEDGER].head(1)
        insert = Store.insert

        def die_before_the_pointer(self, name, frame):
            if name == "result_pointers":
                raise StoreError("killed")
            insert(self, name, frame)

        with monkeypatch.context() as patch:
            patch.setattr(Store, "insert", die_before_the_pointer)
            with pytest.raises(StoreError):
                publish(opened, results, {"j": 1}, 0)
        assert opened.read_view(LEDGER).sort("attempt", "entry").equals(before)

        publish(opened, results, {"j": 1}, 0)
        assert len(opened.read_view(LEDGER)) == 1
        publish(opened, {table: table.empty() for table in RESULT_TABLES}, {"j": RETRACTED}, 0)
        assert opened.read_view(JOBS).is_empty()


def test_facts_are_invisible_until_their_stream_is_written(filled):
    with open_store(str(filled)) as opened:
        events = opened.read_facts()[JOB_EVENTS]
        orphans = events.with_columns(job=pl.lit("other"), stream=pl.lit(7, pl.UInt64))
        opened.write_facts({JOB_EVENTS: orphans}, STREAMS.empty())
        assert len(opened.read_facts()[JOB_EVENTS]) == len(events)


def test_importing_again_with_another_zone_moves_the_facts(tmp_path, store):
    path = write(tmp_path / "smi.csv", TEXT_SAMPLES["nvidia_smi"])
    run("import", path, "--store", store)
    run("import", path, "--store", store, "--tz", "Asia/Tokyo")
    hours = "SELECT sum(samples), toHour(max(hour)) FROM gpu_hourly"
    assert run("sql", hours, "--format", "TSV", "--store", store).stdout == "5\t1\n"
    query = "SELECT count(), toHour(min(time)) FROM gpu_metrics"
    assert run("sql", query, "--format", "TSV", "--store", store).stdout == "5\t1\n"


@pytest.mark.embedded
def test_a_store_in_use_is_refused_by_name(filled):
    command = [sys.executable, "-c", "from flopledger.app.cli import main; main()", "report"]
    with open_store(str(filled)):
        other = subprocess.run([*command, "--store", filled], capture_output=True, text=True)
    assert (other.returncode, "in use by another process" in other.stderr) == (1, True)


@pytest.mark.embedded
def test_reading_makes_no_store(store):
    assert "there is no store" in run("report", "--store", store).stderr
    assert not store.exists()
