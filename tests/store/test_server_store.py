"""`--store URL`, over HTTP against the real engine, and the statements for a cluster."""

import os
import re
import subprocess
import sys
from collections import Counter

import clickhouse_connect
import polars as pl
import pyarrow as pa
import pytest
from servers import engine_server, sql_port

from flopledger.core.errors import StoreError
from flopledger.sql import expiry, schema, upkeep
from flopledger.sql.cluster import Cluster
from flopledger.sql.connection import CLUSTER_VARIABLE, another_client, connect
from flopledger.sql.limits import Limits
from flopledger.sql.server import SETTINGS
from flopledger.sql.store import Store, open_store

from live import Service, events_request
from samples import TEXT_SAMPLES
from support import ROOT, report, run, worked_example, write, write_events

CLUSTER = Cluster("main", "fleet")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with engine_server(tmp_path_factory.mktemp("server")) as url:
        yield url


@pytest.fixture(scope="module")
def events(tmp_path_factory):
    return write_events(tmp_path_factory.mktemp("events") / "e.csv", worked_example())


@pytest.fixture(scope="module")
def filled(server, events):
    assert run("import", events, "--store", f"{server}/filled").exit_code == 0
    return f"{server}/filled"


@pytest.fixture(scope="module")
def printed(server):
    """A statement as the engine's parser reads it."""
    client = clickhouse_connect.get_client(dsn=server)
    sql = "SELECT formatQuerySingleLine({sql:String})"
    return lambda text: client.raw_query(sql, {"sql": text}, fmt="RawBLOB").decode()


def test_a_server_gives_the_report_that_files_do(filled, events):
    assert run("import", events, "--store", filled, "--price", 3).exit_code == 0
    assert report("--store", filled)["jobs"] == report(events, "--price", 3)["jobs"]
    with connect(filled, create=False):
        assert another_client(filled).command("SELECT count() FROM attempts") == 2


def test_a_servers_defaults_do_not_decide_what_is_acknowledged_or_whole(filled):
    with connect(filled, create=False) as client:
        for name, value in SETTINGS.items():
            sent = client.get_client_setting(name)
            assert (name, sent) == (name, str(value))
        assert client.command("SELECT toUInt8(getSetting('async_insert'))") == 0


def test_a_server_that_is_too_old_is_refused_before_anything_is_made(server, events, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("flopledger.sql.server.LEAST_VERSION", "99.1")
        assert "needs 99.1 or later" in run("import", events, "--store", f"{server}/old").stderr
    assert "there is no store" in run("report", "--store", f"{server}/old").stderr


def test_an_older_server_is_sent_no_string_views(filled, monkeypatch):
    with connect(filled, create=False) as client:
        sent = []
        monkeypatch.setattr(client, "server_version", "26.3.9.1")
        monkeypatch.setattr(client, "raw_insert", lambda *given, **_: sent.append(given[2]))
        Store(client).insert("analysis_state", pl.DataFrame({"name": ["a"]}))
    assert pa.ipc.open_stream(sent[0]).schema.types == [pa.large_string()]


def test_a_fleets_keys_fit_in_one_statement(filled, tmp_path):
    gpus = [f"GPU-{n:036}" for n in range(8192)]
    for location in (filled, str(tmp_path)):
        with open_store(location, create=True) as store:
            store.command(
                "INSERT INTO gpu_rollups (gpu) SELECT 'GPU-' || leftPad(toString(number), 36, '0') "
                "FROM numbers(8193)"
            )
            store.command(f"DELETE FROM gpu_rollups WHERE gpu IN {tuple(gpus)}")
            assert store.frame("SELECT count() FROM gpu_rollups").item() == 1


def test_the_sql_port_guards_a_server_too(server, filled, tmp_path):
    clickhouse_connect.get_client(dsn=server).command("CREATE DATABASE payroll")
    mine = write(tmp_path / "mine.txt", "private")
    with sql_port(filled, None, Limits(rows=5000)) as url:
        client = clickhouse_connect.get_client(dsn=url)
        text = "a'b\\c\t%s"
        sql = "SELECT {a:String}, {b:Array(String)}, count() FROM attempts"
        assert client.query(sql, {"a": text, "b": [text]}).result_rows == [(text, [text], 2)]
        for sql, cause in [
            ("DROP VIEW jobs", "was refused"),
            (f"SELECT file('{mine}')", "was refused"),
            ("SELECT * FROM payroll.people", "not part of the store"),
            ("SHOW TABLES FROM payroll", "not part of the store"),
            ("SELECT * FROM numbers(5001)", "TOO_MANY_ROWS"),
        ]:
            with pytest.raises(Exception, match=cause) as caught:
                client.raw_query(sql)
            assert server not in str(caught.value)


def test_mistakes_are_named_and_the_password_is_not(server, filled, tmp_path):
    with_password = server.replace("//", "//me:hunter2@")
    for location, cause in [
        (f"{with_password}/absent", "there is no store"),
        (f"{with_password}x/db", "not of the form"),
    ]:
        result = run("report", "--store", location)
        assert (cause in result.stderr, "hunter2" in result.stderr) == (True, False)
    for location, cause in [(filled, "made for one server"), (str(tmp_path), "is a folder")]:
        with pytest.raises(StoreError, match=cause), connect(location, create=True, cluster="main"):
            pass


def test_the_migrations_for_a_cluster_parse_and_cover_every_table(printed, filled):
    statements = [CLUSTER.create_database(), *schema.pending_statements(0, CLUSTER)]
    changes = [one for one in map(printed, statements) if not one.startswith("INSERT")]
    assert [one for one in changes if " ON CLUSTER main" not in one] == []
    with connect(filled, create=False) as client:
        tables = client.query(
            "SELECT name, engine, sorting_key FROM system.tables "
            "WHERE database = currentDatabase() AND engine LIKE '%MergeTree'"
        ).result_rows
    assert len(tables) > 10
    for name, engine, sort_key in tables:
        local, whole = (
            next(one for one in changes if f"EXISTS fleet.{name}{suffix} ON" in one)
            for suffix in ("_local", "")
        )
        assert f"ENGINE = Replicated{engine}('/clickhouse/tables/" in local
        # Rows merge only within a shard, so the shard must follow from the sort key.
        sharded_by = re.search(rf"'{name}_local', cityHash64\(ifNull\(toString\((.*)\), ''", whole)[
            1
        ]
        assert sharded_by in (*sort_key.split(", "), f"({sort_key})")
        assert sharded_by not in ("kind", "source")
        jobs = {"job", "job_id"} & set(sort_key.split(", "))
        # That one is an index from a key to its jobs.
        assert not jobs or sharded_by in jobs or name == "shelf_keys"


def test_the_engine_makes_the_replicated_tables(server):
    client = clickhouse_connect.get_client(dsn=server, settings={"log_comment": "replicated"})
    client.command(CLUSTER.create_database())
    client.database = CLUSTER.database
    for statement in schema.pending_statements(0, CLUSTER):
        if not statement.startswith("INSERT"):
            client.command(statement)
    engines = client.query("SELECT engine FROM system.tables WHERE database = 'fleet'")
    kinds = Counter(re.sub("(?<=Replicated).*", "", one) for (one,) in engines.result_rows)
    assert kinds.keys() == {"Replicated", "Distributed", "View"}
    assert kinds["Replicated"] == kinds["Distributed"]


@pytest.mark.system
def test_distributed_tables_give_the_same_answers(server, events, tmp_path):
    location = f"{server}/distributed"
    with connect(location, create=True, cluster="main") as client:
        assert client.command("EXISTS TABLE gpu_samples_local")
    # From here on the cluster is not named. A new zone deletes the file's rows and adds others.
    samples = write(tmp_path / "smi.csv", TEXT_SAMPLES["nvidia_smi"])
    query = "SELECT count(), toHour(min(time)) FROM gpu_metrics"
    for zone, hour in [("UTC", 10), ("Asia/Tokyo", 1)]:
        assert run("import", samples, "--store", location, "--tz", zone).exit_code == 0
        assert run("sql", query, "--format", "TSV", "--store", location).stdout == f"5\t{hour}\n"
    run("import", events, "--store", location)
    assert report("--store", location, "--job", "j")["jobs"] == report(events)["jobs"]
    with open_store(location) as store:
        upkeep.roll_up(store)
        assert store.frame("SELECT sum(samples) FROM gpu_hourly WHERE toHour(hour) = 1").item() == 5
        expiry.set_retention(store, 1)
        for day in (40_000, 40_001):
            expiry.expire(store, day)
        assert store.frame("SELECT count() FROM gpu_samples").item() == 0


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        (
            "DELETE FROM t WHERE s IN (1, 2)",
            ["DELETE FROM fleet.t_local ON CLUSTER main WHERE s IN (1, 2)"],
        ),
        (
            "ALTER TABLE t ADD COLUMN c Map(Int8, Int8) COMMENT 'a, b', MODIFY TTL d",
            [
                "ALTER TABLE fleet.t_local ON CLUSTER main "
                "ADD COLUMN c Map(Int8, Int8) COMMENT 'a, b', MODIFY TTL d",
                "ALTER TABLE fleet.t ON CLUSTER main ADD COLUMN c Map(Int8, Int8) COMMENT 'a, b'",
            ],
        ),
        (
            "CREATE MATERIALIZED VIEW m TO s AS SELECT extract(DAY FROM d) FROM t",
            [
                "CREATE MATERIALIZED VIEW fleet.m ON CLUSTER main TO s "
                "AS SELECT extract(DAY FROM d) FROM t_local"
            ],
        ),
        (
            "CREATE VIEW v AS SELECT 'IN (SELECT' FROM t WHERE a NOT IN (SELECT a FROM u)",
            [
                "CREATE VIEW fleet.v ON CLUSTER main "
                "AS SELECT 'IN (SELECT' FROM t WHERE a GLOBAL NOT IN (SELECT a FROM u)"
            ],
        ),
        (
            "DROP TABLE IF EXISTS t",
            [f"DROP TABLE IF EXISTS fleet.{t} ON CLUSTER main" for t in ("t", "t_local")],
        ),
        ("INSERT INTO t SELECT * FROM u", ["INSERT INTO t SELECT * FROM u"]),
    ],
)
def test_a_change_goes_to_the_tables_that_it_concerns(printed, statement, expected):
    assert list(map(printed, CLUSTER.statements(statement))) == list(map(printed, expected))


@pytest.mark.parametrize(
    "statement", ["RENAME TABLE a TO b", "CREATE TABLE t (x Int8) ENGINE = Memory"]
)
def test_a_statement_with_no_form_for_a_cluster_is_not_run_on_one_server(statement):
    with pytest.raises(StoreError, match="no form for a cluster"):
        CLUSTER.statements(statement)


@pytest.mark.system
def test_the_service_runs_on_distributed_tables(server, tmp_path):
    flags = f"{server}/live", "--store-cluster", "main"
    with Service(*flags, log_path=tmp_path / "log", write_token="w", read_token="r") as service:
        for _ in range(2):
            service.send(events_request(worked_example()))
        (job,) = service.rows("SELECT attempts, goodput FROM jobs")
        assert job == {"attempts": 2, "goodput": pytest.approx(500 / 1070)}
        assert service.rows("EXISTS TABLE job_events_local") == [{"result": 1}]


@pytest.mark.system
@pytest.mark.parametrize("cluster", ["", "main"])
def test_the_tests_of_the_store_pass_on_a_server(server, cluster):
    files = ["tests/store/test_store.py"]
    # One server runs the views as the embedded engine does. Shards can change their answers.
    files += ["tests/store/test_analyst_views.py"] * bool(cluster)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files]
    environment = {**os.environ, "FLOPLEDGER_TEST_SERVER": server, CLUSTER_VARIABLE: cluster}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:]
