"""Receivers and workers apart, on one store at a URL that goes away and comes back."""

import socket
import socketserver
import threading
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import grpc
import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2_grpc import LogsServiceStub
from servers import engine_server

from flopledger.app.analysis.analyst import analyse_all
from flopledger.core.results import JOBS
from flopledger.sql.store import open_store

from live import Service, events_request, wait_for
from support import worked_example

pytestmark = pytest.mark.system


class Relay(socketserver.ThreadingTCPServer):
    """The network between the service and its store."""

    daemon_threads = True

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self.is_cut = port, False

    def finish_request(self, near, address):
        with socket.create_connection(("127.0.0.1", self.port)) as far:
            threading.Thread(target=self._pass_on, args=(far, near), daemon=True).start()
            self._pass_on(near, far)

    def _pass_on(self, source, target):
        with suppress(OSError):
            while (chunk := source.recv(2**16)) and not self.is_cut:
                target.sendall(chunk)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)


def test_senders_are_told_to_retry_and_nothing_is_lost_or_doubled(tmp_path):
    names = [f"job{n}" for n in range(8)]
    events = [one | {"job": name} for name in names for one in worked_example()]
    before, during = events_request(events[::2]), events_request(events[1::2])
    with ExitStack() as stack:
        (tmp_path / "engine").mkdir()
        server = stack.enter_context(engine_server(tmp_path / "engine"))
        relay = stack.enter_context(Relay(urlsplit(server).port))
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        stack.callback(relay.shutdown)
        url = f"http://default:hush-hush@127.0.0.1:{relay.server_address[1]}/ledger"
        flags = "--roles", "receiver,analysis", "--analysis-interval-s", "0.5", "--worker"
        first, second = services = [
            stack.enter_context(Service(url, *flags, f"{n}/2", log_path=tmp_path / f"{n}.log"))
            for n in range(2)
        ]

        def status(path):
            return first.get(first.otlp_url + path).status

        first.send(before)
        relay.is_cut = True
        reply = first.post("/v1/logs", during.SerializeToString())
        assert (reply.status, "retry-after" in reply.headers) == (503, True)
        with (
            grpc.insecure_channel(second.grpc_address) as channel,
            pytest.raises(grpc.RpcError) as error,
        ):
            LogsServiceStub(channel).Export(during, timeout=60)
        assert error.value.code() == grpc.StatusCode.UNAVAILABLE
        assert [status(path) for path in ("/healthz", "/readyz", "/v1/stalled")] == [200, 503, 503]
        assert b"flopledger_store_up 0" in first.get(f"{first.otlp_url}/metrics").data
        assert first.post("/v1/analysis", b"{}", "application/json").status == 503

        relay.is_cut = False
        wait_for(lambda: status("/readyz") == 200, "the store's return")
        for service in services:
            service.send(during)
        for service in services:
            service.catch_up()
        with open_store(f"{server}/ledger") as store:
            jobs = store.read_view(JOBS).sort("job_id")
            assert jobs.equals(analyse_all(store)[JOBS].sort("job_id"))
        assert jobs["job_id"].to_list() == names
        assert jobs["goodput"].round(4).to_list() == [0.4673] * 8
        for service in services:
            assert service.stop() == 0
            assert "Traceback" not in service.log()
            assert "hush" not in service.log()
