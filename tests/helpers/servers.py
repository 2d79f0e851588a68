"""Servers on loopback, each in a process of its own, since a process can hold only one engine."""

import asyncio
import re
import socket
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path

# A replica at the engine's own tcp_port is the engine itself, and is reached with no connection.
_ONE_NODE_CLUSTER = """<clickhouse>
  <zookeeper><implementation>testkeeper</implementation></zookeeper>
  <macros><shard>1</shard><replica>a</replica></macros>
  <tcp_port>{port}</tcp_port>
  <remote_servers><main><shard>
    <internal_replication>true</internal_replication>
    <replica><host>127.0.0.1</host><port>{port}</port></replica>
  </shard></main></remote_servers>
</clickhouse>"""


@contextmanager
def _started(*arguments):
    command = [sys.executable, __file__, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, f"{arguments[0]} did not start"
            yield url
        finally:
            process.kill()


def sql_port(location, token, limits):
    """The product's SQL port, holding the store and announced as `serve` announces it."""
    return _started("port", location, token or "", *asdict(limits).values())


def engine_server(folder):
    """Stands where a ClickHouse server would: the real engine, writable, behind HTTP.

    It is also the one node of a cluster, `main`, as far as the engine can be. It has no queue for
    ON CLUSTER, so that clause is dropped. It can make replicated tables but not write to them, so
    they are made plain, unless a request's log_comment is `replicated`.
    """
    return _started("engine", folder)


def _serve(app, listener, url):
    import uvicorn

    print(url, flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def _run_port(listener, url, location, token, *limits):
    from flopledger.sql.connection import Service, announce_service, connect
    from flopledger.sql.http import sql_app
    from flopledger.sql.limits import Limits

    with connect(location, create=True):
        app = sql_app(location, read_token=token or None, limits=Limits(*map(int, limits)))
        announce_service(location, Service(sql_url=url, read_token=token or None))
        _serve(app, listener, url)


def _run_engine(listener, url, folder):
    import chdb
    from clickhouse_connect.driver.binding import format_str, quote_identifier
    from starlette.applications import Starlette
    from starlette.responses import Response
    from starlette.routing import Route

    from flopledger.sql.http_requests import _form_fields

    insert = re.compile(rb"(INSERT INTO [^\n]*) FORMAT (\w+)\n")

    def execute(fields, text):
        values = {k[6:]: v for k, v in fields.items() if k.startswith("param_")}
        changes = [f"{k} = {format_str(v)}" for k, v in fields.items() if k in settings]
        with closing(chdb.connect(folder)) as session, tempfile.NamedTemporaryFile() as rows:
            if "database" in fields:
                session.query(f"USE {quote_identifier(fields['database'])}")
            if changes:
                session.query(f"SET {', '.join(changes)}")
            if head := insert.match(text):
                rows.write(text[head.end() :])
                rows.flush()
                text = b"%s FROM INFILE '%s' FORMAT %s" % (head[1], rows.name.encode(), head[2])
            text = text.replace(b" ON CLUSTER 'main'", b"", 1)
            if text.startswith(b"CREATE") and fields.get("log_comment") != "replicated":
                text = re.sub(rb"Replicated(\w+\()'[^']*', '\{replica\}',?", rb"\1", text)
            output_format = fields.get("default_format", "TSV")
            return session._conn.query(text.decode(), output_format, params=values).bytes()

    async def answer(request):
        fields, body = dict(request.query_params), await request.body()
        if (kind := request.headers.get("content-type", "")).startswith("multipart/"):
            fields, body = fields | _form_fields(kind, body), b""
        text = f"{fields['query']}\n".encode() + body if "query" in fields else body
        try:
            return Response(await asyncio.to_thread(execute, fields, text))
        except RuntimeError as error:
            code = re.search(r"Code: (\d+)", str(error))[1]
            return Response(str(error), 500, {"X-ClickHouse-Exception-Code": code})

    config = Path(folder) / "cluster.xml"
    config.write_text(_ONE_NODE_CLUSTER.format(port=listener.getsockname()[1]))
    with closing(chdb.connect(f"{folder}?config-file={config}")) as engine:
        settings = set(engine.query("SELECT name FROM system.settings", "TSV").data().split())
        routes = [Route("/", answer, methods=["GET", "POST"])]
        _serve(Starlette(routes=routes), listener, url)


if __name__ == "__main__":
    with socket.create_server(("127.0.0.1", 0)) as bound:
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        main = {"port": _run_port, "engine": _run_engine}[sys.argv[1]]
        main(bound, f"http://127.0.0.1:{bound.getsockname()[1]}", *sys.argv[2:])
