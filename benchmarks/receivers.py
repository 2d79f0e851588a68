"""`flopledger serve` and VictoriaMetrics on free loopback ports, and a sender that costs little."""

import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import urllib3
import uvloop

import harness
from harness import FLOPLEDGER, Cost, check

PEER_VARIABLE = "VICTORIA_METRICS"
NO_PEER = (
    f"VictoriaMetrics is not compared: put victoria-metrics on PATH, or name it in {PEER_VARIABLE}."
)
_HEAD = (
    "POST {} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/x-protobuf\r\n"
    "Content-Encoding: gzip\r\nContent-Length: {}\r\n\r\n"
)
_PATIENCE_S = 600
_HTTP = urllib3.PoolManager(retries=False, timeout=_PATIENCE_S)


@dataclass(frozen=True)
class Server:
    pid: int
    port: int
    otlp_prefix: str = ""
    sql_port: int = 0

    def get(self, path: str) -> str:
        reply = _HTTP.request("GET", f"http://127.0.0.1:{self.port}{path}")
        check(reply.status == 200, f"{path} answered {reply.status}")
        return reply.data.decode()

    def metric(self, pattern: str) -> float:
        """The sum of the series on its own page whose names and labels match."""
        return sum(map(float, re.findall(rf"(?m)^(?:{pattern}) (\S+)$", self.get("/metrics"))))

    def sql(self, query: str) -> list[Any]:
        """The first row."""
        url = f"http://127.0.0.1:{self.sql_port}"
        reply = _HTTP.request("POST", url, body=f"{query} FORMAT JSONCompactEachRow")
        check(reply.status == 200, reply.data.decode())
        return list(json.loads(reply.data))

    def cpu_s(self) -> float:
        return sum(map(harness.used_cpu_s, harness.family(self.pid)))

    def peak_mb(self) -> float:
        return sum(map(harness.peak_mb, harness.family(self.pid)))

    def send(
        self, signal: str, bodies: Sequence[bytes], connections: int, per_s: float | None = None
    ) -> Cost:
        """From the first byte until the last answer, and until what was sent can be queried."""
        path = f"{self.otlp_prefix}/v1/{signal}"
        requests = [_HEAD.format(path, len(body)).encode() + body for body in bodies]
        return uvloop.run(asyncio.wait_for(self._send(requests, connections, per_s), _PATIENCE_S))

    async def _send(self, requests: list[bytes], connections: int, per_s: float | None) -> Cost:
        links = [await asyncio.open_connection("127.0.0.1", self.port) for _ in range(connections)]
        waiting = enumerate(requests)
        began_s, used_s = time.perf_counter(), self.cpu_s()

        async def work(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            for number, request in waiting:
                if per_s:
                    await asyncio.sleep(began_s + number / per_s - time.perf_counter())
                writer.write(request)
                head = (await reader.readuntil(b"\r\n\r\n")).lower()
                # Only a refusal or a partial success has a body.
                is_empty = b"content-length: 0\r" in head
                check(head.startswith(b"http/1.1 200") and is_empty, f"the answer was {head!r}")

        await asyncio.gather(*(work(*link) for link in links))
        if self.otlp_prefix:
            self.get("/internal/force_flush")
        cost = Cost(time.perf_counter() - began_s, self.cpu_s() - used_s, self.peak_mb())
        for _, writer in links:
            writer.close()
        return cost


@contextmanager
def ours(folder: Path, *flags: str, roles: str = "receiver,sql") -> Iterator[Server]:
    """With no analysis unless it is asked for, as the peer does none."""
    http, grpc, sql = _free_ports(3)
    ports = f"--otlp-http-port={http}", f"--otlp-grpc-port={grpc}", f"--sql-port={sql}"
    command = [FLOPLEDGER, "serve", f"--store={folder}", f"--roles={roles}", *ports, *flags]
    with _running(command, folder, http, "/readyz") as pid:
        yield Server(pid, http, sql_port=sql)


def peer_program() -> str | None:
    return shutil.which(os.environ.get(PEER_VARIABLE) or "victoria-metrics")


def peer_name(program: str) -> str:
    said = subprocess.run([program, "-version"], capture_output=True, check=True)
    # One from `go install` prints no version, but Go has recorded its module's in the file.
    version = re.search(rb"(v?\d+\.\d+\.\d+)", said.stdout + said.stderr) or re.search(
        rb"\nmod\t\S+/VictoriaMetrics\t(\S+)", Path(program).read_bytes()
    )
    return f"VictoriaMetrics {version[1].decode() if version else 'of an unstated version'}"


@contextmanager
def peer(program: str, folder: Path) -> Iterator[Server]:
    """It must be a release that takes OTLP. Its settings are the defaults, but for retention."""
    (port,) = _free_ports(1)
    flags = f"-storageDataPath={folder}", f"-httpListenAddr=127.0.0.1:{port}"
    with _running([program, *flags, "-retentionPeriod=100y"], folder, port, "/health") as pid:
        yield Server(pid, port, "/opentelemetry")


@contextmanager
def _running(command: list[str], folder: Path, port: int, ready_path: str) -> Iterator[int]:
    log_path = folder.with_suffix(".log")
    with log_path.open("ab") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            deadline_s = time.monotonic() + 120
            while not _answers(f"http://127.0.0.1:{port}{ready_path}"):
                is_starting = process.poll() is None and time.monotonic() < deadline_s
                check(is_starting, f"{command[0]} did not start: {log_path.read_text()[-2000:]}")
                time.sleep(0.1)
            yield process.pid
        finally:
            process.terminate()


def _answers(url: str) -> bool:
    with suppress(urllib3.exceptions.HTTPError):
        return _HTTP.request("GET", url).status == 200
    return False


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in held]
