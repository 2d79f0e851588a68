"""A real `flopledger serve` on free loopback ports, and OTLP requests to send it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import urllib3
from google.protobuf import json_format
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from flopledger.simulator.showcase import showcase
from flopledger.simulator.truth import incidents_of

FLOPLEDGER = [
    sys.executable,
    "-c",
    "from flopledger.app.cli import main; main(prog_name='flopledger')",
]
PORT_FLAGS = ("otlp-http", "otlp-grpc", "sql", "dashboard")


def free_ports(count):
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]


def wait_for(condition, what, timeout_s=90, every_s=0.1):
    """The first true value of `condition()`."""
    deadline_s = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline_s, f"gave up waiting for {what}"
        time.sleep(every_s)
    return value


class Service:
    """A context manager. `stop` and `start` keep the store and the ports."""

    program, command = FLOPLEDGER, "serve"

    def __init__(
        self, store, *flags, log_path=None, write_token=None, read_token=None, ca_file=None
    ):
        self.store, self.flags = store, [str(flag) for flag in flags]
        self.write_token, self.read_token = write_token, read_token
        self.log_path = log_path or f"{store}.log"
        self.ports = dict(zip(PORT_FLAGS, free_ports(4), strict=True))
        scheme = "https" if ca_file else "http"
        self.otlp_url, _, self.sql_url, self.dashboard_url = (
            f"{scheme}://127.0.0.1:{port}" for port in self.ports.values()
        )
        self.grpc_address = f"127.0.0.1:{self.ports['otlp-grpc']}"
        self.http = urllib3.PoolManager(retries=False, timeout=90, ca_certs=ca_file, maxsize=8)
        self.process, self.environment = None, {}

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.stop(signal.SIGKILL)
            raise

    def __exit__(self, *error):
        self.stop()

    def start(self):
        self.launch()
        return self.wait_until_ready()

    def launch(self):
        ports = [f"--{name}-port={port}" for name, port in self.ports.items()]
        tokens = {
            "FLOPLEDGER_WRITE_TOKEN": self.write_token,
            "FLOPLEDGER_READ_TOKEN": self.read_token,
        }
        environment = os.environ | self.environment | {k: v for k, v in tokens.items() if v}
        command = [*self.program, self.command, "--store", str(self.store), *ports, *self.flags]
        with open(self.log_path, "ab") as log:  # noqa: PTH123
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def wait_until_ready(self):
        wait_for(self._is_ready, "the service")
        return self

    def _is_ready(self):
        assert self.process.poll() is None, self.log()
        try:
            return self.http.request("GET", f"{self.otlp_url}/readyz").status == 200
        except urllib3.exceptions.HTTPError:
            return False

    def stop(self, how=signal.SIGTERM):
        """Its exit status."""
        if self.process.poll() is None:
            self.process.send_signal(how)
        try:
            return self.process.wait(60)
        finally:
            self.process.kill()

    def log(self):
        with open(self.log_path) as log:  # noqa: PTH123
            return log.read()

    def post(self, path, body, content_type="application/x-protobuf", **headers):
        bearer = {"Authorization": f"Bearer {self.write_token}"} if self.write_token else {}
        headers = (
            {"Content-Type": content_type}
            | bearer
            | {k.replace("_", "-"): v for k, v in headers.items()}
        )
        return self.http.request("POST", self.otlp_url + path, body=body, headers=headers)

    def send(self, request):
        path = "/v1/metrics" if isinstance(request, ExportMetricsServiceRequest) else "/v1/logs"
        reply = self.post(path, request.SerializeToString())
        assert reply.status == 200, reply.data
        return reply

    def get(self, url):
        bearer = {"Authorization": f"Bearer {self.read_token}"} if self.read_token else {}
        return self.http.request("GET", url, headers=bearer)

    def catch_up(self):
        """Wait for an analysis pass that sees all that was acknowledged."""
        assert self.post("/v1/analysis", b"{}", "application/json").status == 200

    def rows(self, query):
        """The rows of a query, as dictionaries, once the analysis has caught up."""
        self.catch_up()
        return self.rows_now(query)

    def rows_now(self, query):
        key = {"X-ClickHouse-Key": self.read_token} if self.read_token else {}
        body = f"{query} FORMAT JSONEachRow"
        reply = self.http.request("POST", self.sql_url, body=body.encode(), headers=key)
        assert reply.status == 200, reply.data
        return [json.loads(line) for line in reply.data.splitlines()]


class Demo(Service):
    command = "demo"

    def wait_for_findings(self):
        """Five kinds, in running jobs."""
        kinds = (
            "SELECT DISTINCT kind FROM findings "
            "WHERE job_id IN (SELECT job_id FROM jobs WHERE is_live)"
        )
        wait_for(lambda: len(self.rows_now(kinds)) >= 5, "five kinds of finding", 400, every_s=2)

    def planted(self, kind):
        return [one for one in incidents_of(showcase(time.time())) if one.kind == kind]


def attributes(values):
    kinds = {str: "stringValue", int: "intValue", float: "doubleValue"}
    return [{"key": key, "value": {kinds[type(v)]: v}} for key, v in values.items()]


def logs_request(records, host=None):
    resource = {"attributes": attributes({"host.name": host} if host else {})}
    document = {"resourceLogs": [{"resource": resource, "scopeLogs": [{"logRecords": records}]}]}
    return json_format.ParseDict(document, ExportLogsServiceRequest())


def events_request(events):
    named = ({f"flopledger.{key}": value for key, value in event.items()} for event in events)
    return logs_request([{"attributes": attributes(event)} for event in named])


def line_records(path, lines, observed_s=None, **more):
    """What the collector's file receiver sends."""
    now_ns = time.time_ns()
    return [
        {
            "body": {"stringValue": line},
            "observedTimeUnixNano": observed_s * 10**9 if observed_s else now_ns,
            "attributes": attributes(
                {"log.file.path": str(path), "log.file.record_number": n, **more}
            ),
        }
        for n, line in enumerate(lines, 1)
    ]


def point(name, time_s, value, **labels):
    reading = {"flags": 1} if value is None else {"asDouble": value}
    data = {
        "timeUnixNano": round(time_s * 1e3) * 10**6,
        "attributes": attributes(labels),
        **reading,
    }
    return {"name": name, "gauge": {"dataPoints": [data]}}


def metrics_request(points, host=None):
    resource = {"attributes": attributes({"host.name": host} if host else {})}
    document = {"resourceMetrics": [{"resource": resource, "scopeMetrics": [{"metrics": points}]}]}
    return json_format.ParseDict(document, ExportMetricsServiceRequest())
