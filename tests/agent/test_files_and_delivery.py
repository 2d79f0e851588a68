import gzip
import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from google.rpc.status_pb2 import Status

from flopledger.core.errors import StoreError
from flopledger.ingest.agent import logs
from flopledger.ingest.agent.delivery import Delivery
from flopledger.ingest.agent.dumps import Dumps
from flopledger.ingest.agent.encoding import event_requests
from flopledger.ingest.agent.kubernetes_api import Api
from flopledger.ingest.agent.prometheus import Prometheus
from flopledger.ingest.agent.stalls import Stalls
from flopledger.ingest.agent.state import AgentError

from agent_support import take_records
from samples import TEXT_SAMPLES, ras_snapshot
from support import T0, event, run, write


def follow(state, path, job_logs=dict):
    while logs.Logs(state, [str(path)], job_logs, None).poll():
        pass
    return [(more["log.file.record_number"], text) for text, more in take_records(state)]


def test_each_whole_line_is_sent_once(state, tmp_path):
    path = tmp_path / "train.log"
    path.write_bytes(b"one\r\n\xff two\rthr")
    assert follow(state, tmp_path / "*.log") == [(1, "one"), (2, "\ufffd two")]
    assert follow(state, path) == []
    with path.open("a") as file:
        file.write("ee\n")
    assert follow(state, path) == [(3, "three")]


def test_a_log_that_a_requeue_overwrote_replaces_no_line(state, tmp_path):
    path = write(tmp_path / "train.log", "first\n")
    follow(state, path)
    path.write_text("again\nand longer\n")
    assert follow(state, path) == [(2, "again"), (3, "and longer")]


def test_a_log_waits_out_a_full_spool_even_when_its_job_is_gone(state, tmp_path, monkeypatch):
    path = write(tmp_path / "7.out", "".join(f"line {n}\n" for n in range(50)))
    monkeypatch.setattr(logs, "_CHUNK_BYTES", 64)
    with monkeypatch.context() as full:
        full.setattr(state, "is_full", lambda: True)
        assert follow(state, "none", lambda: {str(path): "7"}) == []
    assert follow(state, "none") == [(n + 1, f"line {n}") for n in range(50)]


def test_the_last_lines_of_a_job_that_ended_during_an_absence_are_sent(state, tmp_path):
    path = write(tmp_path / "7.out", "one\n")
    follow(state, "none", lambda: {str(path): "7"})
    path.write_text("one\ntwo\n")
    assert follow(state, "none") == [(2, "two")]


class Importer:
    def __init__(self):
        self.is_away, self.got = False, []

    def __call__(self, paths, options):
        if self.is_away:
            raise StoreError("away")
        self.got += [(path, path.read_text(), options.job) for path in paths]
        return []


def dump(path, text=TEXT_SAMPLES["flight_recorder"], written_s=T0 - 10**8):
    os.utime(write(path, text), (written_s, written_s))
    return path


def test_only_settled_dumps_are_imported_and_only_once(state, tmp_path):
    settled, importer = dump(tmp_path / "7001" / "trace_0"), Importer()
    write(tmp_path / "7001" / "trace_1", TEXT_SAMPLES["flight_recorder"])
    dump(tmp_path / "7001" / "notes", "not a dump")
    for _ in range(2):
        Dumps(state, [str(tmp_path)], importer, None).poll()
    assert [path for path, *_ in importer.got] == [settled]


def test_a_dump_that_is_overwritten_while_the_service_is_away_arrives(state, tmp_path):
    path, importer = dump(tmp_path / "7001" / "trace_0"), Importer()
    first, importer.is_away = path.read_text(), True
    with pytest.raises(StoreError):
        Dumps(state, [str(tmp_path)], importer, None).poll()
    dump(path, first + " ")
    importer.is_away = False
    Dumps(state, [str(tmp_path)], importer, None).poll()
    assert [(p.parts[-2:], text) for p, text, _ in importer.got] == [
        (("7001", "trace_0"), text) for text in (first, first + " ")
    ]


@pytest.fixture
def server():
    """Gives the answers that a test queues, and keeps the bodies that it was sent."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            http.bodies.append(self.rfile.read(int(self.headers.get("Content-Length", 0))))
            status, body, *headers = http.answers.pop(0)
            http.logins.append(self.headers["Authorization"])
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST

        def log_message(self, *arguments):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        http.answers, http.bodies, http.url = [], [], f"http://127.0.0.1:{http.server_port}"
        http.logins = []
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield http
        http.shutdown()


@pytest.mark.parametrize("answer", [(429, b""), (503, b""), (401, b""), (200, b"<html>a page")])
def test_a_request_stays_until_it_is_acknowledged(state, server, answer):
    state.save("test", {}, event_requests([event("start", 0)]))
    server.answers += [answer, (200, b"")]
    delivery = Delivery(state, server.url, "hush")
    with pytest.raises(AgentError) as raised:
        delivery.poll()
    assert "hush" not in str(raised.value)
    assert [delivery.poll(), delivery.poll()] == [True, False]
    assert server.bodies[0] == server.bodies[1]


@pytest.mark.parametrize(("header", "wait_s"), [("120", 120), ("86400", 600), ("soon", 0)])
def test_retry_after_is_obeyed(state, server, monkeypatch, header, wait_s):
    state.save("test", {}, event_requests([event("start", 0)]))
    server.answers += [(429, b"", ("Retry-After", header)), (200, b"")]
    delivery, waits_s = Delivery(state, server.url, None), []
    clock = SimpleNamespace(monotonic=lambda: 1000.0, sleep=waits_s.append)
    monkeypatch.setattr("flopledger.ingest.agent.delivery.time", clock)
    with pytest.raises(AgentError):
        delivery.poll()
    assert (delivery.poll(), waits_s) == (True, [0, wait_s])


def test_a_partial_answer_from_prometheus_is_warned_of_once(state, server, caplog):
    partial = {"status": "success", "data": {"result": []}, "warnings": ["a store is away"]}
    server.answers += [(200, json.dumps(partial).encode())] * 2
    source = Prometheus(state, server.url, None, None, backfill_hours=1, delay_s=0)
    assert [source.poll(), source.poll()] == [True, True]
    assert caplog.text.count("a store is away") == 1


PLUGIN = """#!{python}
import json, os, pathlib
runs = pathlib.Path(os.environ["RUNS"])
runs.write_text(runs.read_text() + "x")
assert "FLOPLEDGER_WRITE_TOKEN" not in os.environ
asked = json.loads(os.environ["KUBERNETES_EXEC_INFO"])
assert asked["apiVersion"].endswith("/v1") and not asked["spec"]["interactive"]
print(json.dumps(asked | dict(status={{os.environ["GIVES"]: runs.read_text()}})))
"""


def api_with_a_plugin(server, folder, gives):
    write(folder / "bin" / "login", PLUGIN.format(python=sys.executable)).chmod(0o700)
    variables = {"RUNS": str(write(folder / "runs", "")), "GIVES": gives}
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "bin/login"}
    plugin["env"] = [{"name": name, "value": value} for name, value in variables.items()]
    config = {
        "current-context": "c",
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
        "clusters": [{"name": "c", "cluster": {"server": server.url}}],
        "users": [{"name": "u", "user": {"exec": plugin}}],
    }
    return Api(write(folder / "kubeconfig", json.dumps(config)), None)


def test_a_login_plugin_is_run_once_and_again_when_its_token_expires(server, tmp_path, monkeypatch):
    monkeypatch.setenv("FLOPLEDGER_WRITE_TOKEN", "ours")
    api = api_with_a_plugin(server, tmp_path, "token")
    server.answers += [(200, b"{}"), (200, b"{}"), (401, b""), (200, b"{}")]
    assert [api.job("ml", "a") for _ in range(3)] == [{}] * 3
    assert server.logins == ["Bearer x"] * 3 + ["Bearer xx"]
    with pytest.raises(AgentError, match="gave no token"):
        api_with_a_plugin(server, tmp_path, "clientCertificateData").job("ml", "a")


def test_a_refused_request_is_kept_aside_and_blocks_nothing(state, server, caplog):
    state.save(
        "test", {}, [*event_requests([event("start", 0)]), *event_requests([event("end", 1)])]
    )
    server.answers += [(400, Status(message="it is odd").SerializeToString()), (200, b"")]
    while Delivery(state, server.url, None).poll():
        pass
    (kept,) = (state.folder / "refused").iterdir()
    assert b"start" in gzip.decompress(kept.read_bytes())
    assert "it is odd" in caplog.text
    assert b"end" in gzip.decompress(server.bodies[1])


def test_a_stall_gets_three_snapshots_from_a_host_that_answers(state, server, tmp_path):
    # NCCL is not here: this stands for ncclras, and fails on the host called dead.
    script = f"import sys\nassert sys.argv[1] == 'alive'\nprint({ras_snapshot()!r})"
    command, importer = (
        f"{sys.executable} {write(tmp_path / 'ras.py', script)} {{host}}",
        Importer(),
    )
    stalled = b'{"jobs": [{"job_id": "7", "hosts": ["-oX=y", "dead", "alive"], "since": 5}]}'
    server.answers += [(200, stalled)] * 5
    for _ in range(5):
        Stalls(state, server.url, None, command, importer, None).poll()
    assert [(text.strip(), job) for _, text, job in importer.got] == [(ras_snapshot(), "7")] * 3


@pytest.mark.parametrize("host", ["-oX=y", "a;b", "a b", "a\n"])
def test_a_host_that_is_not_a_plain_word_reaches_no_command(state, host):
    with pytest.raises(AgentError, match="not safe"):
        Stalls(state, "", None, "ssh {host} ncclras", Importer(), None)._command("7", host)


def test_two_agents_cannot_share_a_state_folder(state):
    result = run("agent", "--once", "--no-slurm", "--follow", "x", "--state-dir", state.folder)
    assert (result.exit_code, "another agent holds" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("flags", "cause"), [((), "nothing to read"), (("--endpoint", "host:4318"), "http://")]
)
def test_wrong_calls(tmp_path, flags, cause):
    result = run("agent", "--once", "--no-slurm", "--state-dir", tmp_path, *flags)
    assert (result.exit_code, cause in result.stderr) == (2, True)


def test_only_the_latest_heartbeat_waits_and_it_follows_the_lines(state, tmp_path):
    path = write(tmp_path / "7.out", "")
    for text in ("one\n", "one\ntwo\n"):
        path.write_text(text)
        logs.Logs(state, [str(path)], dict, None).poll()
    assert [text for text, _ in take_records(state, heartbeats=True)] == ["one", "two", ""]
