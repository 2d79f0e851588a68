"""Series that node-exporter serves: ports' counters, and the Inspector's Prometheus files."""

import math
import re
import zlib
from collections.abc import Mapping

from flopledger.core.errors import InputError
from flopledger.core.frames import Frames, Table
from flopledger.core.hosts import short_host
from flopledger.core.operations import nccl_name
from flopledger.core.port_counters import PREFIX, counter_of
from flopledger.core.traces import NCCL_LINES, PORT_SAMPLES, Said
from flopledger.ingest.reading import Fact

UNAME = "node_uname_info"
_AVERAGES = {
    "nccl_bus_bandwidth_gbs": "bus_gb_per_s",
    "nccl_p2p_bus_bandwidth_gbs": "bus_gb_per_s",
    "nccl_collective_exec_time_microseconds": "duration_us",
    "nccl_p2p_exec_time_microseconds": "duration_us",
}
_HOST_LABELS = ("hostname", "nodename", "node", "kubernetes_node", "node_name", "host")
_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?)(?:-[\d.]+)? ?([KMGT]?)i?B", re.IGNORECASE)
_SMALL = re.compile(r"\D*(\d{1,7})")
_MAX_VALUE = 2.0**64
_MAX_AVERAGE = 1e15


def is_fabric_metric(name: str) -> bool:
    return name.startswith(PREFIX) or name in _AVERAGES or name == UNAME


def is_kept(name: str) -> bool:
    return name in _AVERAGES or name == UNAME or counter_of(name) is not None


class FabricSeries:
    def __init__(self, unnamed_host: str) -> None:
        self._unnamed_host = unnamed_host
        self._ports: list[Fact] = []
        self._averages: dict[tuple[int, int, int], Fact] = {}
        self._hosts: dict[tuple[str, int], str] = {}
        """By instance and page, the name that its kernel gives."""

    def add(
        self, name: str, labels: Mapping[str, str], time_us: int, page: int, value: float
    ) -> None:
        """A page's own time is 0, and `page` then tells it from others."""
        instance = labels.get("instance", "")
        host = next(filter(None, map(labels.get, _HOST_LABELS)), None)
        if name == UNAME and host:
            self._hosts[instance, page] = self._hosts[instance, -1] = host
        elif math.isnan(value):
            return  # the mark of a series that has ended
        elif counter := counter_of(name):
            if "device" not in labels:
                raise InputError(f"a series of {name} names no device; query it without sum()")
            if not 0 <= value <= _MAX_VALUE:
                raise InputError(f"{name} is {value}, which no counter can be")
            port = {"device": labels["device"], "port": labels.get("port", "1")}
            where = {"host": host, "instance": instance, "time": time_us, "page": page}
            self._ports.append(port | where | {"counter": counter, "value": value})
        elif column := _AVERAGES.get(name):
            if not 0 <= value < _MAX_AVERAGE:
                raise InputError(f"{name} is {value}, which is not possible")
            series = sorted(pair for pair in labels.items() if pair[0] != "__name__")
            key = zlib.crc32(repr(series).encode(errors="replace")), time_us, page
            if key not in self._averages:
                self._averages[key] = _average(labels, host, *key[:2])
            self._averages[key][column] = round(value) if column == "duration_us" else value

    def frames(self) -> Frames:
        return {table: table.from_rows(own) for table, own in self.rows().items() if own}

    def rows(self) -> dict[Table, list[Fact]]:
        for row in self._ports:
            instance = row["instance"]
            named = self._hosts.get((instance, row["page"])) or self._hosts.get((instance, -1))
            address = re.sub(r":\d+$", "", instance)
            row["host"] = short_host(row["host"] or named or address or self._unnamed_host)
        return {PORT_SAMPLES: self._ports, NCCL_LINES: list(self._averages.values())}


def _average(labels: Mapping[str, str], host: str | None, series: int, time_us: int) -> Fact:
    name = labels.get("comm_name")
    return {
        "kind": Said.AVERAGE.value,
        "line": time_us,
        "part": series,
        "time": time_us or None,
        "host": host,
        "gpu_index": _number(labels.get("gpu") or labels.get("gpu_device_id")),
        "comm_id": labels.get("comm_id"),
        "comm_rank": _number(labels.get("rank")),
        "comm_size": _number(labels.get("nranks")),
        "description": None if name == "unknown" else name,
        "op": nccl_name(labels.get("collective") or labels.get("p2p_operation") or "operation"),
        "size_bytes": _least_bytes(labels.get("message_size", "")),
    }


def _least_bytes(bucket: str) -> int | None:
    """The lower edge of a bucket of sizes, such as `4-8MB`."""
    if not (size := _SIZE.match(bucket)):
        return None
    unit_bytes = 1024 ** " KMGT".index(size[2].upper() or " ")
    return min(int(float(size[1]) * unit_bytes), 2**62)


def _number(text: str | None) -> int | None:
    return int(found[1]) if (found := _SMALL.fullmatch(text or "")) else None
