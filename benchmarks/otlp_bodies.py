"""Requests as a node's collector encodes them, made quickly enough for thousands of nodes."""

import csv
import time
import uuid
from collections.abc import Mapping, Sequence
from functools import partial
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson
from isal import igzip
from numpy.typing import NDArray
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

GPUS_A_NODE, SCRAPE_S = 8, 10
RECORDS_A_FILE = 40
"""In one request."""
_COUNTERS = resources.files("flopledger.ingest.collector").joinpath("dcgm-counters.csv")
# By name, whether it is a counter. The count of Xids has no series until there is one.
FIELDS = {
    name: kind.strip() == "counter"
    for name, kind, *_ in filter(None, csv.reader(_COUNTERS.read_text().splitlines()))
    if name.startswith(("DCGM_FI_DEV", "DCGM_FI_PROF"))
}
# The level and the noise of the fields that move, and their decimals. The rest stand at zero.
_MOVING = {
    "GPU_UTIL": (97, 1, 0),
    "TENSOR_ACTIVE": (0.5, 0.05, 6),
    "SM_ACTIVE": (0.7, 0.03, 6),
    "GR_ENGINE_ACTIVE": (0.9, 0.01, 6),
    "DRAM_ACTIVE": (0.35, 0.03, 6),
    "MEM_COPY_UTIL": (45, 5, 0),
    "FB_USED": (70615, 0, 0),
    "FB_FREE": (10380, 0, 0),
    "BANDWIDTH_TOTAL": (40000, 3000, 0),
    "POWER_USAGE": (640, 25, 3),
    "ENERGY_CONSUMPTION": (2e11, 1e6, 0),
    "SM_CLOCK": (1830, 30, 0),
    "MEM_CLOCK": (2619, 0, 0),
    "GPU_TEMP": (63, 2, 0),
    "MEMORY_TEMP": (58, 2, 0),
}
_MARK = 0x0123_4567_89AB_CDEF


def attributes(values: Mapping[str, object]) -> list[KeyValue]:
    return [KeyValue(key=k, value=AnyValue(string_value=str(v))) for k, v in values.items()]


def packed(body: bytes) -> bytes:
    return igzip.compress(body, 1)


class Node:
    """One node's scrape with dcgm-exporter's labels, in which only times and values change."""

    def __init__(self, number: int, names: Sequence[str]) -> None:
        host, request = f"gpu-node-{number:05}", ExportMetricsServiceRequest()
        sent = request.resource_metrics.add()
        target = {"service.name": "dcgm-exporter", "service.instance.id": "localhost:9400"}
        sent.resource.attributes.extend(attributes(target | {"host.name": host}))
        metrics = sent.scope_metrics.add().metrics
        labels = [
            attributes(
                {
                    "DCGM_FI_DRIVER_VERSION": "570.133.20",
                    "Hostname": host,
                    "UUID": f"GPU-{uuid.uuid5(uuid.NAMESPACE_DNS, f'{gpu}.{host}')}",
                    "device": f"nvidia{gpu}",
                    "gpu": gpu,
                    "modelName": "NVIDIA H100 80GB HBM3",
                    "pci_bus_id": f"00000000:{0x18 + 0x1B * gpu:02X}:00.0",
                }
            )
            for gpu in range(GPUS_A_NODE)
        ]
        for name in names:
            metric = metrics.add(name=name)
            if FIELDS[name]:
                metric.sum.is_monotonic, metric.sum.aggregation_temporality = True, 2
            points = (metric.sum if FIELDS[name] else metric.gauge).data_points
            for own in labels:
                points.add(time_unix_nano=_MARK, as_double=0, attributes=own)
        self._body = request.SerializeToString()
        pieces = self._body.split(_MARK.to_bytes(8, "little"))
        self._times_at = np.cumsum([len(piece) + 8 for piece in pieces[:-1]]) - 8

    def scrape(self, times_ns: int | NDArray[np.int64], values: NDArray[np.float64]) -> bytes:
        """`values` has a row for each name and a column for each GPU, and times can be by GPU."""
        body = bytearray(self._body)
        words = np.ndarray(len(body) - 7, "<i8", body, strides=1)
        words[self._times_at] = np.broadcast_to(times_ns, values.shape).ravel()
        words[self._times_at + 9] = values.ravel().view(np.int64)
        return bytes(body)


class Fleet:
    """It keeps count of what it has made, to check the servers against."""

    def __init__(self, nodes: int) -> None:
        self.points, self.power_w = 0, 0.0
        self._nodes = [Node(number, list(FIELDS)) for number in range(nodes)]
        self._random = np.random.default_rng(10)
        self._time_s = 1_790_000_000
        moving = [
            next((own for end, own in _MOVING.items() if name.endswith(end)), (0, 0, 0))
            for name in FIELDS
        ]
        self._level, self._noise, self._decimals = np.array(moving).T[:, :, None]

    def bodies(self, scrapes: int, nodes_a_body: int = 1, nodes: int = 0) -> list[bytes]:
        """Of the first so many `nodes`, or of all."""
        made = []
        for _ in range(scrapes):
            self._time_s += SCRAPE_S
            plain = [self._scrape(number) for number in range(nodes or len(self._nodes))]
            starts = range(0, len(plain), nodes_a_body)
            made += [packed(b"".join(plain[at : at + nodes_a_body])) for at in starts]
        return made

    def _scrape(self, number: int) -> bytes:
        noise = self._random.normal(size=(len(FIELDS), GPUS_A_NODE)).clip(-3, 3)
        scale = 10**self._decimals
        values = ((self._level + self._noise * noise) * scale).round() / scale
        self.points += values.size
        self.power_w += values[list(FIELDS).index("DCGM_FI_DEV_POWER_USAGE")].sum()
        offset_ms = number * SCRAPE_S * 1000 // len(self._nodes)
        return self._nodes[number].scrape((self._time_s * 1000 + offset_ms) * 10**6, values)


def _tailed(host: str, files: Mapping[str, Sequence[str]], observed_ns: int) -> bytes:
    """Lines of the Inspector's files, by path, with the attributes that node.yaml gives them."""
    request = ExportLogsServiceRequest()
    sent = request.resource_logs.add()
    sent.resource.attributes.extend(attributes({"host.name": host}))
    records = sent.scope_logs.add().log_records
    for path, lines in files.items():
        record = LogRecord(observed_time_unix_nano=observed_ns)
        stated = {"flopledger.format": "nccl_inspector", "log.file.path": path}
        record.attributes.extend(attributes(stated))
        for line in lines:
            record.body.string_value = line
            records.append(record)
    return request.SerializeToString()


def _inspector_line(
    nodes: int, node: int, gpu: int, seq: int, duration_us: int, start_s: int = 1_790_000_000
) -> str:
    """Tensor parallelism within the node and data parallelism across them, in turn."""
    is_tensor = seq % 2 == 0
    header = {
        "id": f"0x{(node + 100 if is_tensor else gpu) * 0x9E3779B97F4A7C15 % 2**56:014x}",
        "rank": gpu if is_tensor else node,
        "n_ranks": GPUS_A_NODE if is_tensor else nodes,
        "nnodes": 1 if is_tensor else nodes,
    }
    metadata = {
        "inspector_output_format_version": "v4.0",
        "git_rev": "",
        "rec_mechanism": "nccl_profiler_interface",
        "dump_timestamp_us": start_s * 10**6 + seq * 50_000 + duration_us,
        "hostname": f"gpu-node-{node:05}",
        "pid": 4000 + gpu,
    }
    size_bytes = 2**26 if is_tensor else 2**28
    operation = {
        "coll": "AllReduce" if is_tensor else "ReduceScatter",
        "coll_sn": seq // 2,
        "coll_msg_size_bytes": size_bytes,
        "coll_exec_time_us": duration_us,
        "coll_timing_source": "kernel_gpu",
        "coll_algobw_gbs": round(size_bytes / duration_us / 1e3, 6),
        "coll_busbw_gbs": round(size_bytes / duration_us / 1e3 * 1.75, 6),
    }
    return orjson.dumps({"header": header, "metadata": metadata, "coll_perf": operation}).decode()


def launch(nodes: int, job: str, start_s: int) -> list[bytes]:
    """A few records of each rank of one job, not yet packed."""
    bodies = []
    for node in range(nodes):
        host = f"gpu-node-{node:05}"
        files = {
            f"/var/log/flopledger/{job}/{host}-pid{4000 + gpu}.log": [
                _inspector_line(nodes, node, gpu, seq, 5000, start_s) for seq in range(2)
            ]
            for gpu in range(GPUS_A_NODE)
        }
        bodies.append(_tailed(host, files, start_s * 10**9))
    return bodies


class Traces(NamedTuple):
    bodies: list[bytes]
    records: int
    total_us: int


def traces(nodes: int, requests: int, turn: int, folder: Path | None = None) -> Traces:
    """So many requests from each node, after those of earlier turns. `folder` gets the files."""
    random, bodies, total_us = np.random.default_rng(turn), [], 0
    for request in range(turn * requests, (turn + 1) * requests):
        seqs = range(request * RECORDS_A_FILE, (request + 1) * RECORDS_A_FILE)
        for node in range(nodes):
            host, files = f"gpu-node-{node:05}", {}
            for gpu in range(GPUS_A_NODE):
                durations_us = random.integers(2000, 9000, RECORDS_A_FILE).tolist()
                total_us += sum(durations_us)
                name = f"{host}-pid{4000 + gpu}.log"
                lines = list(map(partial(_inspector_line, nodes, node, gpu), seqs, durations_us))
                files[f"/var/log/flopledger/4242/{name}"] = lines
                if folder:
                    with (folder / name).open("a") as file:
                        file.write("\n".join(lines) + "\n")
            bodies.append(packed(_tailed(host, files, time.time_ns())))
    return Traces(bodies, len(bodies) * GPUS_A_NODE * RECORDS_A_FILE, total_us)
