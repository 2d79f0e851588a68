"""Send a load to a port on loopback as its nodes would: each queue on a connection of its own."""

import asyncio
import mmap
import resource
import time
from dataclasses import dataclass, field, replace

from cluster_load import LOGS, METRICS, Load, Request

_RETRY_S, _EARLIER_S = 1, 60
_RETRIED = (429, 502, 503, 504)


@dataclass
class Delivery:
    acknowledged: list[tuple[float, float]] = field(default_factory=list)
    """When each request was due, and how long after that it was acknowledged."""
    retries: int = 0
    refusals: list[str] = field(default_factory=list)


def send(load: Load, port: int, give_up_s: float) -> Delivery:
    """Whatever is not acknowledged by that time is left unsent."""
    delivery = Delivery()

    async def every_queue(bodies: mmap.mmap) -> None:
        tasks = [
            asyncio.create_task(_Queue(port, queue, bodies, delivery).send(requests))
            for (_, queue), requests in load.queues.items()
        ]
        done, _ = await asyncio.wait(tasks, timeout=give_up_s - time.time())
        for task in done:
            task.result()

    with load.path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as bodies:
        asyncio.run(every_queue(bodies))
    return delivery


def send_earlier(load: Load, port: int) -> Delivery:
    return send(replace(load, queues={("", LOGS): load.earlier}), port, load.start_s + _EARLIER_S)


def allow_connections() -> None:
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


class _Queue:
    def __init__(self, port: int, queue: int, bodies: mmap.mmap, delivery: Delivery) -> None:
        self._port, self._bodies, self._delivery = port, bodies, delivery
        self._head = (
            f"POST /v1/{'metrics' if queue == METRICS else 'logs'} HTTP/1.1\r\n"
            "Host: 127.0.0.1\r\nContent-Type: application/x-protobuf\r\n"
            "Content-Encoding: gzip\r\nContent-Length: %d\r\n\r\n"
        ).encode()
        self._connection: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def send(self, requests: list[Request]) -> None:
        for due_s, offset, size in requests:
            await asyncio.sleep(due_s - time.time())
            body = self._bodies[offset : offset + size]
            while (reply := await self._post(body))[0] in _RETRIED:
                self._delivery.retries += 1
                await asyncio.sleep(_RETRY_S)
            # A reply with a body tells of records that were left out.
            if reply != (200, b""):
                self._delivery.refusals.append(repr(reply))
            self._delivery.acknowledged.append((due_s, time.time() - due_s))
        self._close()

    async def _post(self, body: bytes) -> tuple[int, bytes]:
        try:
            if not self._connection or self._connection[0].at_eof():
                self._close()
                self._connection = await asyncio.open_connection("127.0.0.1", self._port)
            reader, writer = self._connection
            writer.write(self._head % len(body) + body)
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            size = int(head.partition(b"content-length:")[2].partition(b"\r")[0] or 0)
            return int(head[9:12]), await reader.readexactly(size)
        except (OSError, asyncio.IncompleteReadError):
            self._close()
            return 503, b""

    def _close(self) -> None:
        if self._connection:
            self._connection[1].close()
        self._connection = None
