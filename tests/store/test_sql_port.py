"""The SQL port, as real clients meet it. One server, in its own process, serves all of these."""

import asyncio
import gzip
import json
import select
import socket
import stat
import zlib
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from urllib.parse import urlencode

import clickhouse_connect
import polars as pl
import pytest
import urllib3
from clickhouse_connect.driver.exceptions import DatabaseError
from servers import sql_port

from flopledger.core.errors import StoreError
from flopledger.sql.connection import Service, announce_service, connect, running_service
from flopledger.sql.http import sql_app, zstd
from flopledger.sql.limits import Limits

from support import only_job, run, worked_example, write, write_events

TOKEN = "read-me-7"
KEY = {"X-ClickHouse-Key": TOKEN}
LIMITS = Limits(seconds=10, rows=100_000, result_mb=4, memory_mb=200, concurrent=2, waiting=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served") / "a & <b>'s store"


@pytest.fixture(scope="module")
def url(folder):
    run("import", write_events(folder.parent / "e.csv", worked_example()), "--store", folder)
    with sql_port(folder, TOKEN, LIMITS) as address:
        yield address


@pytest.fixture(scope="module")
def client(url):
    return clickhouse_connect.get_client(dsn=url, password=TOKEN)


@pytest.fixture
def post(url):
    def send(sql, headers=KEY, **fields):
        target = f"{url}/?{urlencode(fields)}"
        return urllib3.request("POST", target, body=sql, headers=headers, retries=False)

    return send


def test_clickhouse_connect(client):
    found = client.query("SELECT job_id, attempts, start FROM jobs").result_rows
    started = datetime.fromtimestamp(1_780_000_100, UTC).replace(tzinfo=None)
    assert [(job, n, start.replace(tzinfo=None)) for job, n, start in found] == [("j", 2, started)]
    assert client.query("SELECT * FROM ledger LIMIT 0").column_names[0] == "job_id"
    table = pl.read_ipc_stream(client.raw_query("SELECT * FROM ledger", fmt="ArrowStream"))
    assert table["gpu_seconds"].sum() == 8 * 1070
    assert client.ping()
    with pytest.raises(DatabaseError, match="godput"):
        client.query("SELECT godput FROM jobs")


@pytest.mark.parametrize("text", ["a'b\\c\t\n%s {x:String} é`", "long " * 4000])
def test_parameters_stay_text(client, text):
    sql = "SELECT {a:String}, {b:Array(String)}, count() FROM {view:Identifier}"
    found = client.query(sql, {"a": text, "b": [text], "view": "attempts"}).result_rows
    assert found == [(text, [text], 2)]


def test_a_driver_may_choose_harmless_settings_and_lower_limits(client):
    sql = "SELECT number FROM numbers(10)"
    assert client.query(sql, settings={"limit": 2, "max_execution_time": 5}).row_count == 2
    assert client.raw_query(f"{sql} SETTINGS offset = 8, limit = 1", fmt="CSV") == b"8\n"
    with pytest.raises(DatabaseError, match="TOO_MANY_ROWS"):
        client.query(sql, settings={"max_result_rows": 3})


def test_curl_style_requests(url, post):
    got = urllib3.request(
        "GET", url, fields={"query": "SELECT job_id FROM jobs", "password": TOKEN}
    )
    assert (got.status, got.data) == (200, b"j\n")
    assert urllib3.request("GET", f"{url}/ping").data == b"Ok.\n"
    answer = post("count() AS n FROM attempts", query="SELECT", default_format="JSON")
    assert answer.headers["Content-Type"] == "application/json"
    assert json.loads(answer.data)["data"] == [{"n": 2}]
    assert post("SELECT 1, 2 FORMAT CSV SETTINGS format_csv_delimiter = ';'").data == b"1;2\n"
    assert post("SELECT count() FROM flopledger.jobs", database="default").data == b"1\n"
    assert post("SELECT name FROM disks", database="system").status == 404


@pytest.mark.parametrize(("encoding", "codec"), [("gzip", gzip), ("deflate", zlib), ("zstd", zstd)])
def test_compression(url, encoding, codec):
    headers = {**KEY, "Accept-Encoding": f"br, {encoding}", "Content-Encoding": "gzip"}
    body = gzip.compress(b"SELECT 7")
    # Older releases of urllib3 would not unpack zstd.
    answer = urllib3.request("POST", url, body=body, headers=headers, decode_content=False)
    assert (answer.headers["Content-Encoding"], codec.decompress(answer.data)) == (encoding, b"7\n")


def test_native_blocks_are_framed_for_clickhouse_go(post):
    """Each column alone, as the engine writes it, says where the flags belong among several."""
    columns = [
        "toLowCardinality(toNullable(toString(number)))",
        "[toLowCardinality('x'), 'y']",
        "map('k', [number, NULL])",
        "CAST((number, repeat('s', 200)), 'Tuple(`a, b` UInt8, c String)')",
        "CAST('a(', 'Enum8(\\'a(\\' = 1)')",
        "emptyArrayString()",
        "toDecimal64(1, 2)",
        "toDateTime64(1, 6, 'UTC')",
        "NULL",
    ]

    def native(names, **fields):
        selected = ", ".join(f"{name} AS v" for name in names[:1])
        selected += "".join(f", {name} AS v{i}" for i, name in enumerate(names[1:]))
        return post(f"SELECT {selected} FROM numbers(3)", default_format="Native", **fields).data

    expected = b"\x01\x00\x02\xff\xff\xff\xff\x00" + bytes([len(columns), 3])
    for i, column in enumerate(columns):
        alone = native([column]).removeprefix(b"\x01\x03\x01v")
        name, type_end = b"\x02v%d" % (i - 1) if i else b"\x01v", 1 + alone[0]
        expected += name + alone[:type_end] + b"\x00" + alone[type_end:]
    assert native(columns, client_protocol_version=54460) == expected


def test_a_client_can_browse_the_store_and_sees_no_path(post, folder):
    assert post("SHOW DATABASES").data == b"flopledger\n"
    assert b"jobs\n" in post("SHOW TABLES FROM flopledger").data
    assert b"The conclusion" in post('DESC TABLE "flopledger"."jobs"').data
    assert b"ReadFromMergeTree" in post("EXPLAIN indexes = 1 SELECT * FROM jobs").data
    for table in ("system.tables", "system.columns", "system.parts", "INFORMATION_SCHEMA.TABLES"):
        rows = post(f"SELECT * FROM {table}").data
        assert b"result_jobs" in rows
        assert folder.parent.name.encode() not in rows
    assert post("SELECT format('{}!', name) FROM system.databases").data == b"flopledger!\n"


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": f"Bearer {TOKEN}"}, 200),
        (urllib3.make_headers(basic_auth=f"anyone:{TOKEN}"), 200),
        ({}, 403),
        ({"X-ClickHouse-Key": TOKEN[:-1]}, 403),
        ({"X-ClickHouse-Key": "é"}, 403),
        ({"Authorization": "Basic é="}, 403),
    ],
)
def test_the_token(post, headers, status):
    answer = post("SELECT 41 + 1", headers)
    assert (answer.status, b"42" in answer.data) == (status, status == 200)


@pytest.mark.parametrize(
    "sql",
    [
        "DROP TABLE job_events",
        "TRUNCATE TABLE result_pointers",
        "INSERT INTO result_pointers VALUES ('j', 18446744073709551615)",
        "EXPLAIN INSERT INTO result_pointers VALUES ('j', 1)",
        "CREATE TEMPORARY TABLE t ENGINE = File(CSV, '{mine}')",
        "SET readonly = 0",
        "SELECT 1 SETTINGS readonly = 0",
        "SELECT 1 FORMAT CSV SETTINGS readonly = 0",
        "SELECT * FROM (SELECT 1 SETTINGS readonly = 0)",
        "SELECT 1 into /* hidden */ outfile '{new}'",
        "SELECT 1 INTO OUTFILE '{mine}' TRUNCATE",
        "SELECT file('{mine}')",
        "SELECT `\\x66ile`('{mine}')",
        "SELECT * APPLY file FROM (SELECT '{mine}')",
        "SELECT * FROM file('{mine}', LineAsString)",
        "SELECT * FROM filesystem('{folder}')",
        "DESCRIBE file('{mine}')",
        "SHOW TABLES WHERE throwIf(file('{mine}') != '')",
        "SELECT * FROM executable('cat {mine}', LineAsString, 'line String')",
        "SELECT * FROM eval('SELECT file(\\'{mine}\\')')",
        "SELECT 1 FORMAT Template SETTINGS format_template_row = '{mine}'",
        "SELECT 1 SETTINGS format_schema = '{mine}'",
        "SELECT 1 FORMAT Protobuf",
        "SELECT * FROM url('http://{listener}/', CSV, 'a String')",
        "SELECT 1 IN (SELECT * FROM remote('{listener}', system.one))",
        "SELECT * FROM s3('http://{listener}/b/k', NOSIGN)",
        "SELECT * FROM jobs, mysql('{listener}', 'd', 't', 'u', 'p')",
        "SELECT * FROM postgresql('{listener}', 'd', 't', 'u', 'p')",
        "SELECT hasColumnInTable('{listener}', 'system', 'one', 'dummy')",
        "SELECT * FROM dictionary('d')",
        "SELECT * FROM merge('system', 'disks')",
        "SELECT * FROM system.disks",
        "SELECT * FROM `system`.`server_settings`",
        "SELECT * FROM {{db:Identifier}}.processes",
        "SELECT 1 IN `system.processes`",
        "SELECT getServerSetting('path')",
        "SHOW TABLES WHERE toUInt8(data_paths[1])",
        "SHOW PROCESSLIST",
        "SYSTEM SHUTDOWN",
    ],
)
def test_a_query_cannot_leave_the_store_or_change_it(post, tmp_path, sql):
    mine = write(tmp_path / "mine.txt", "private words\n")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        text = sql.format(mine=mine, new=tmp_path / "new", folder=tmp_path, listener=address)
        answer = post(text, param_db="system")
        assert not select.select([listener], [], [], 0)[0]
    assert (answer.status, b"was refused" in answer.data) == (403, True), answer.data
    assert (list(tmp_path.iterdir()), mine.read_text()) == ([mine], "private words\n")
    assert post("SELECT count() FROM jobs").data == b"1\n"


def test_a_path_is_no_table_and_settings_in_the_url_are_checked(post, tmp_path):
    mine = write(tmp_path / "mine.csv", "private\n")
    for sql in (f"SELECT * FROM '{mine}'", f"SELECT * FROM `{mine}`", f"DESCRIBE `{mine}`"):
        assert post(sql).status != 200
    for setting in ("readonly", "format_schema", "timeout_overflow_mode", "dialect"):
        assert post("SELECT 1", **{setting: "0"}).status == 403


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("SELECT * FROM numbers(100001)", b"TOO_MANY_ROWS_OR_BYTES"),
        ("SELECT randomString(100) FROM numbers(90000)", b"TOO_MANY_ROWS_OR_BYTES"),
        ("SELECT repeat('x', 100) FROM numbers(90000)", b"4 MB"),
        ("SELECT length(groupArray(number)) FROM numbers(1e9)", b"MEMORY_LIMIT_EXCEEDED"),
    ],
)
def test_limits_cannot_be_raised(post, sql, cause):
    more = {"max_result_rows": 0, "max_result_bytes": 10**12, "max_memory_usage": 10**12}
    assert cause in post(f"{sql} SETTINGS max_result_rows = 1000000", **more).data


def test_the_time_limit_cannot_be_raised_and_stops_a_query(post):
    assert post("SELECT getSetting('max_execution_time')", max_execution_time=0).data == b"10\n"
    assert post("SELECT sum(number) FROM system.numbers", max_execution_time=1).status == 408


def test_too_many_queries_are_told_to_come_back(post):
    with ThreadPoolExecutor(8) as pool:
        statuses = [answer.status for answer in pool.map(post, ["SELECT sleep(0.7)"] * 8)]
    assert set(statuses) == {200, 503}
    assert statuses.count(200) >= LIMITS.concurrent + LIMITS.waiting


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (b"", {}, 400, b"no query"),
        (b"SELECT (", {}, 400, b"Syntax error"),
        (b"SELECT '\xff'", {}, 400, b"not UTF-8"),
        (b"SELECT 1", {"Content-Encoding": "gzip"}, 400, b"not valid gzip"),
        (gzip.compress(b" " * 2**21, mtime=0), {"Content-Encoding": "gzip"}, 413, b"is over"),
    ],
    ids=range(5),
)
def test_bad_requests_are_explained(post, body, headers, status, cause):
    answer = post(body, {**KEY, **headers})
    assert (answer.status, cause in answer.data) == (status, True)


@pytest.mark.parametrize(
    ("headers", "is_admitted"),
    [
        ({"host": "localhost:8123"}, True),
        ({"host": "[::1]:8123", "sec-fetch-site": "none"}, True),
        ({"host": "rebound.example:8123"}, False),
        ({"host": "127.0.0.1.example"}, False),
        ({"host": "127.0.0.1:8123", "origin": "http://localhost:3000"}, False),
        ({"host": "127.0.0.1:8123", "sec-fetch-site": "cross-site"}, False),
    ],
)
def test_with_no_token_a_web_page_is_kept_out(tmp_path, headers, is_admitted):
    scope = {
        "type": "http",
        "method": "GET",
        "path": "/",
        "query_string": b"query=SELECT+1&password=secret",
        "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
    }
    sent = []

    async def receive():
        return {"type": "http.request"}

    async def send(message):
        sent.append(message)

    asyncio.run(sql_app(str(tmp_path), read_token=None)(scope, receive, send))
    # No store is open here, so a request that is let in is told to come back.
    assert sent[0]["status"] == (503 if is_admitted else 403)
    assert not [name for name, _ in sent[0]["headers"] if name.startswith(b"access-control")]
    assert b"secret" not in scope["query_string"]


def test_commands_read_a_store_that_is_served(url, folder):
    assert running_service(str(folder)) == Service(sql_url=url, read_token=TOKEN)
    assert stat.S_IMODE((folder / "service.json").stat().st_mode) == 0o600
    assert only_job("--store", folder, "--price", 2)["cost"] == pytest.approx(2 * 8 * 1070 / 3600)
    sql = "SELECT count() FROM system.tables WHERE name = 'jobs'"
    for location in (folder, url.replace("//", f"//default:{TOKEN}@")):
        assert run("sql", sql, "--format", "TSV", "--store", location).stdout == "1\n"


def test_a_dead_services_file_is_ignored(tmp_path):
    with connect(str(tmp_path), create=True):
        announce_service(str(tmp_path), Service())
        left = (tmp_path / "service.json").read_text()
        with pytest.raises(StoreError, match="in use"), connect(str(tmp_path), create=False):
            pass
    write(tmp_path / "service.json", left)
    assert running_service(str(tmp_path)) is None
    with connect(str(tmp_path), create=False):
        assert running_service(str(tmp_path)) is None
