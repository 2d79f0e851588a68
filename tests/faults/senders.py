"""Senders that behave as a collector does: a request is sent again until it is acknowledged."""

import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import urllib3

from flopledger.simulator.formats.megatron_log import MegatronLog

from live import (
    attributes,
    events_request,
    line_records,
    logs_request,
    metrics_request,
    point,
    wait_for,
)
from samples import inspector_line, megatron
from support import T0, event, steps

PER_REQUEST = 10
MOST_REQUESTS = 5000
_PAUSE_S = 0.05
_METHODS = {
    "/v1/metrics": "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
    "/v1/logs": "/opentelemetry.proto.collector.logs.v1.LogsService/Export",
}
_CHANNEL = [("grpc.enable_http_proxy", 0), ("grpc.max_reconnect_backoff_ms", 200)]


def _metrics(name, numbers):
    util = [point("DCGM_FI_DEV_GPU_UTIL", T0 + n, 90.0, gpu="0", UUID=name) for n in numbers]
    return metrics_request(util, name)


def _events(name, numbers):
    start = [event("start", 0, job=name, gpus=8)] * (numbers[0] == 1)
    return events_request(start + steps(numbers[0], numbers[-1], 10 * (numbers[0] - 1), job=name))


def _logs(name, numbers):
    launch = megatron(last=0, planned=10**6, seed=name).lines
    log = MegatronLog(batch=64, last_step=10**6)
    for n in numbers:
        log.step(n, T0 + 60 + 10 * n, 10)
    path, job = f"/logs/{name}.out", {"flopledger.job": name}
    records = line_records(path, launch, T0, **job) * (numbers[0] == 1)
    for n, line in zip(numbers, log.lines, strict=True):
        place = {"log.file.path": path, "log.file.record_number": len(launch) + n, **job}
        read = {"observedTimeUnixNano": (T0 + 60 + 10 * n) * 10**9, "attributes": attributes(place)}
        records.append({"body": {"stringValue": line}, **read})
    return logs_request(records, name)


def _collectives(name, numbers):
    header = {"id": f"0x{name.encode().hex()[-12:]}", "rank": 0, "n_ranks": 2, "nnodes": 1}
    lines = [inspector_line(0, n, header=header).strip() for n in numbers]
    return logs_request(line_records(f"/traces/{name}/0.log", lines, T0), name)


_IN_STREAM = "stream IN (SELECT stream FROM streams WHERE host = '{name}')"
# For each kind of record: its request, and the query for the numbers of those that are stored.
KINDS = {
    "metrics": (
        _metrics,
        f"SELECT toUnixTimestamp(time) - {T0} AS n FROM gpu_metrics WHERE gpu = '{{name}}'",
    ),
    "events": (_events, "SELECT step AS n FROM steps WHERE job_id = '{name}'"),
    "logs": (_logs, "SELECT step AS n FROM steps WHERE job_id = '{name}'"),
    "collectives": (_collectives, f"SELECT seq AS n FROM collectives FINAL WHERE {_IN_STREAM}"),
}


class Sender:
    """Its records are numbered from 1, and an acknowledged one is never sent again."""

    def __init__(self, service, kind, transport):
        self.name, self.acknowledged, self.retries = f"{kind}-{transport}", 0, 0
        self._service, self._transport = service, transport
        self._request, self._query = KINDS[kind]
        self._path = "/v1/metrics" if kind == "metrics" else "/v1/logs"

    def stored(self):
        query = f"SELECT n FROM ({self._query.format(name=self.name)}) ORDER BY n"
        return [int(row["n"]) for row in self._service.rows_now(query)]

    def run(self, finishing, aborting):
        with grpc.insecure_channel(self._service.grpc_address, _CHANNEL) as channel:
            export = channel.unary_unary(_METHODS[self._path])
            for _ in itertools.takewhile(lambda _: not finishing.is_set(), range(MOST_REQUESTS)):
                numbers = range(self.acknowledged + 1, self.acknowledged + PER_REQUEST + 1)
                body = self._request(self.name, numbers).SerializeToString()
                while not (self._post(body) if self._transport == "http" else _call(export, body)):
                    self.retries += 1
                    if aborting.wait(4 * _PAUSE_S):
                        return
                self.acknowledged = numbers[-1]
                time.sleep(_PAUSE_S)

    def _post(self, body):
        try:
            reply = self._service.post(self._path, body)
        except urllib3.exceptions.HTTPError:
            return False
        # A collector drops a request on any other answer, and a partial success loses records.
        assert reply.status in (429, 503) or (reply.status, reply.data) == (200, b""), reply.data
        return reply.status == 200


def _call(export, body):
    try:
        assert export(body, timeout=60) == b""
    except grpc.RpcError as error:
        if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
            raise
        return False
    return True


class Load:
    """Every kind of record, over both transports."""

    def __init__(self, service):
        self._service = service
        self.senders = [Sender(service, kind, way) for kind in KINDS for way in ("http", "grpc")]
        self._finishing, self._aborting = threading.Event(), threading.Event()
        self._pool = ThreadPoolExecutor(len(self.senders))

    def __enter__(self):
        stops = self._finishing, self._aborting
        self._runs = [self._pool.submit(sender.run, *stops) for sender in self.senders]
        return self

    def __exit__(self, *error):
        self._finishing.set()
        self._aborting.set()
        self._pool.shutdown()

    def total(self, counter):
        return sum(getattr(sender, counter) for sender in self.senders)

    def wait_for_more(self, counter):
        """Until each sender has had another request acknowledged, or has had to retry one."""
        for sender, count in [(one, getattr(one, counter)) for one in self.senders]:
            wait_for(lambda s=sender, n=count: self._checked() and getattr(s, counter) > n, counter)

    def assert_each_record_is_there_once(self):
        """Each sender first finishes the request that it is at."""
        self._finishing.set()
        for run in self._runs:
            run.result(120)
        self._service.catch_up()
        for sender in self.senders:
            assert sender.acknowledged, sender.name
            assert sender.stored() == list(range(1, sender.acknowledged + 1)), sender.name

    def _checked(self):
        return all(run.result() is None for run in self._runs if run.done())
