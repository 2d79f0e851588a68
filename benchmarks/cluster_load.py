"""The requests that a cluster's node collectors would send, written to a file beforehand.

Each node has the three queues of `ingest/collector/node.yaml`, and gzips what it sends.
"""

import gzip
import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from importlib import resources
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import polars as pl
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord, ResourceLogs

from flopledger.simulator.cluster import Cluster
from flopledger.simulator.faults import Fault
from flopledger.simulator.formats import dcgm
from flopledger.simulator.history import History, Records
from flopledger.simulator.job import Job
from flopledger.simulator.layout import Layout
from flopledger.simulator.lifecycle import simulate
from flopledger.simulator.otlp import events_request
from flopledger.simulator.recording import Recording
from flopledger.simulator.run import Run
from flopledger.simulator.scheduler import Scheduler

GPUS_PER_HOST, SCRAPE_S, WINDOW_S, STEP_S = 8, 10, 60, 6
METRICS, LOGS, COLLECTIVES = range(3)
FIRST_WINDOW_S = 20
"""After the start."""
_FLUSH_S = 5
_STARTED_S = 60
_OLD_LINES_IN_A_REQUEST = 2000
_ROOM_FOR_THE_PAGE_S = 90
# Of 2,048 hosts: 40 jobs, of 8,192 GPUs down to 32.
_MIX = (1024, 256, 128, 128, *[64] * 4, *[16] * 8, *[8] * 8, *[4] * 16)
# The exporter has this series only after an error.
_ABSENT = "DCGM_EXP_XID_ERRORS_COUNT"
_OF_A_LOG: dict[str, str | int] = {"flopledger.format": "trainer", "flopledger.tz": "UTC"}
_RECORDING = Recording(("inspector", "trainer_log", "events"))


class Shape(NamedTuple):
    hosts: int
    length_s: float
    is_one_job: bool
    past_s: float
    """For how long the jobs have been logging steps before the start."""

    @property
    def sizes(self) -> list[int]:
        return [self.hosts] if self.is_one_job else _sizes(self.hosts)


class Request(NamedTuple):
    due_s: float
    offset: int
    size: int


@dataclass
class Load:
    path: Path
    start_s: float
    period_s: int
    queues: dict[tuple[str, int], list[Request]] = field(default_factory=dict)
    """By host and queue, in order."""
    earlier: list[Request] = field(default_factory=list)
    """The events and logs of the time before the start, for jobs with a past."""
    points: int = 0
    collectives: int = 0
    steps: int = 0
    jobs: int = 0
    slow: tuple[str, int, str] = ("", 0, "")
    """The job, the rank and its host."""
    hung: tuple[str, float] = ("", 0)
    """The job, and when its last step ended."""


def aligned_start(earliest_s: float) -> tuple[int, int]:
    """A start, and a sampling period. Windows are aligned to the epoch, so to spare a wait of
    minutes for one, the period may be a little under 600 s."""
    first_s = math.ceil(earliest_s) + FIRST_WINDOW_S
    period_s = min(range(600, 569, -1), key=lambda period_s: -first_s % period_s)
    return first_s + -first_s % period_s - FIRST_WINDOW_S, period_s


def generate(path: Path, shape: Shape, start_s: int, period_s: int) -> Load:
    load, end_s = Load(path, start_s, period_s), start_s + shape.length_s
    submit_s = start_s - _STARTED_S - shape.past_s
    windows_s = [
        (from_s, min(from_s + WINDOW_S, end_s))
        for from_s in range(start_s + FIRST_WINDOW_S, math.ceil(end_s), period_s)
    ]
    # The page falls due while the window that it ends is being judged.
    hang_s = max(
        (to_s for _, to_s in windows_s if to_s + _ROOM_FOR_THE_PAGE_S <= end_s),
        default=windows_s[0][1],
    )
    runs = _runs(load, shape.sizes, submit_s, end_s, hang_s)
    with path.open("wb") as file:
        writer = _Writer(load, file)
        polled = b""
        for run in runs:
            records = Records(History([run], submit_s, end_s), _RECORDING)
            events = events_request(records.events(0, end_s).drop("sender")).body
            polled += events
            lines = records.logs(0, end_s)
            load.steps += lines["text"].str.contains(r"iteration +\d+/").sum()
            if shape.past_s:
                writer.add_earlier(events, lines.filter(pl.col("time_s") < start_s), _OF_A_LOG)
                lines = lines.filter(pl.col("time_s") >= start_s)
            writer.add_lines(LOGS, lines, _OF_A_LOG)
            about = {
                "flopledger.format": "nccl_inspector",
                "flopledger.sample_window_s": WINDOW_S,
                "flopledger.sample_period_s": period_s,
            }
            for window_s in windows_s:
                if parts := list(records.collectives(*window_s)):
                    load.collectives += sum(map(len, parts))
                    writer.add_lines(COLLECTIVES, pl.concat(parts).with_columns(number=0), about)
        # The agent tells of all jobs in one request.
        writer.add("", LOGS, start_s, polled)
        for host, time_s, body, points in _scrapes(runs, start_s, end_s):
            writer.add(host, METRICS, time_s + 1, body)
            load.points += points
    return load


def _sizes(hosts: int) -> list[int]:
    sizes: list[int] = []
    for size in _MIX:
        sizes.append(min(max(round(size * hosts / sum(_MIX)), 1), hosts - sum(sizes)))
    sizes[0] += hosts - sum(sizes)
    return [size for size in sizes if size]


def _runs(load: Load, sizes: list[int], submit_s: float, end_s: float, hang_s: float) -> list[Run]:
    """The largest job has the slow rank, and the next the hang."""
    cluster, runs = Cluster(sum(sizes)), []
    scheduler, slow_rank = Scheduler(cluster), sizes[0] * GPUS_PER_HOST * 5 // 7
    for number, hosts in enumerate(sizes):
        job = Job(
            Layout(tensor=GPUS_PER_HOST, data=hosts, microbatches=1, blocks=1),
            steps=round(1.1 * (end_s - submit_s) / STEP_S) + 20,
            faults=(Fault("slow_rank", 0.2, slow_rank),) * (number == 0),
            seed=number,
            job_id=4000 + number,
            step_s=STEP_S,
            submit_s=submit_s,
            queue_s=0,
            startup_s=20 + number % 7,
            timeout_s=86_400,
        )
        if hangs := number == min(1, len(sizes) - 1):
            ends_s = simulate(job, Scheduler(cluster)).attempts[0].step_ends_s
            step = int(ends_s.searchsorted(hang_s)) + 1
            job = replace(job, faults=(*job.faults, Fault("hang", step=step)), restarts=0)
        runs.append(simulate(job, scheduler))
        if hangs:
            load.hung = str(job.job_id), runs[-1].attempts[0].stopped_s
    host = cluster.host_names[runs[0].attempts[0].launch.seats.hosts[slow_rank]]
    load.jobs, load.slow = len(runs), (str(runs[0].job.job_id), slow_rank, host)
    return runs


class _Writer(NamedTuple):
    load: Load
    file: BinaryIO

    def add(self, host: str, queue: int, due_s: float, body: bytes) -> None:
        request = self._written(max(due_s, self.load.start_s), body)
        self.load.queues.setdefault((host, queue), []).append(request)

    def _written(self, due_s: float, body: bytes) -> Request:
        offset = self.file.tell()
        return Request(due_s, offset, self.file.write(gzip.compress(body, 1, mtime=0)))

    def add_earlier(self, events: bytes, lines: pl.DataFrame, about: dict[str, str | int]) -> None:
        batched = lines.with_columns(due_s=pl.row_index() // _OLD_LINES_IN_A_REQUEST)
        bodies = (events, *(body for *_, body in _bodies(batched, about)))
        self.load.earlier += [self._written(0, body) for body in bodies]

    def add_lines(self, queue: int, lines: pl.DataFrame, about: dict[str, str | int]) -> None:
        """Each host sends what it has read, every few seconds and at a moment of its own."""
        phase_s = pl.col("host").rank("dense") * 0.618 % 1 * _FLUSH_S
        due_s = ((pl.col("time_s") - phase_s) // _FLUSH_S + 1) * _FLUSH_S + phase_s
        for host, at_s, body in _bodies(lines.with_columns(due_s=due_s), about):
            self.add(host, queue, at_s, body)


def _bodies(lines: pl.DataFrame, about: dict[str, str | int]) -> Iterator[tuple[str, float, bytes]]:
    """One for each `host` and `due_s`."""
    batches = (
        lines.sort("time_s", maintain_order=True)
        .group_by("host", "due_s", maintain_order=True)
        .agg("path", "time_s", "text", "number")
    )
    tails = {
        path: LogRecord(
            attributes=_attributes(about | {"log.file.path": f"/var/log/flopledger/{path}"})
        ).SerializeToString()
        for path in lines["path"].unique()
    }
    for host, at_s, *columns in batches.iter_rows():
        records = b"".join(
            _field(2, _record(text, time_s, number) + tails[path])
            for path, time_s, text, number in zip(*columns, strict=True)
        )
        resource = ResourceLogs(resource={"attributes": _attributes({"host.name": host})})
        yield host, at_s, _field(1, resource.SerializeToString() + _field(2, records))


def _record(text: str, time_s: float, number: int) -> bytes:
    numbered = _attributes({"log.file.record_number": number}) if number else None
    observed_ns = round(time_s * 1e6) * 1000
    body = AnyValue(string_value=text)
    record = LogRecord(observed_time_unix_nano=observed_ns, body=body, attributes=numbered)
    return record.SerializeToString()


def _field(number: int, message: bytes) -> bytes:
    """Protobuf's encoding of a message as a field of another."""
    head, size = bytearray([number << 3 | 2]), len(message)
    while size > 0x7F:
        head.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*head, size]) + message


def _attributes(values: dict[str, str | int]) -> list[KeyValue]:
    return [
        KeyValue(
            key=key, value=AnyValue(int_value=v) if isinstance(v, int) else AnyValue(string_value=v)
        )
        for key, v in values.items()
    ]


def _field_kinds() -> dict[str, str]:
    """Those that the exporter is told to collect, each a gauge or a counter."""
    listed = resources.files("flopledger.ingest.collector").joinpath("dcgm-counters.csv")
    rows = (line.split(", ") for line in listed.read_text().splitlines() if line.startswith("DCGM"))
    return {name: kind for name, kind, *_ in rows if kind != "label" and name != _ABSENT}


def _scrapes(
    runs: list[Run], start_s: int, end_s: float
) -> Iterator[tuple[str, float, bytes, int]]:
    kinds = _field_kinds()
    chance = np.random.default_rng(0)
    for run in runs:
        attempt = run.attempts[0]
        for hosts in np.array_split(attempt.hosts, math.ceil(len(attempt.hosts) / 64)):
            ticks_s = np.arange(start_s, end_s - SCRAPE_S + 1, SCRAPE_S)
            times_s = (chance.uniform(0, SCRAPE_S, (len(hosts), 1)) + ticks_s).round(3)
            samples = dcgm.samples(
                run.scheduler, [attempt], np.repeat(hosts, len(ticks_s)), times_s.ravel()
            )
            values = _all_fields(samples, start_s, chance).select(list(kinds)).cast(pl.Float64)
            by_scrape = values.to_numpy().reshape(len(hosts), len(ticks_s), GPUS_PER_HOST, -1)
            for at, own_s in enumerate(times_s):
                gpus = samples.slice(at * len(ticks_s) * GPUS_PER_HOST, GPUS_PER_HOST)
                page, time_places, value_places = _page(gpus, kinds)
                for time_s, scrape in zip(own_s.tolist(), by_scrape[at], strict=True):
                    page[time_places] = list(struct.pack("<Q", round(time_s * 1e3) * 10**6))
                    page[value_places] = scrape.T.copy().view(np.uint8).reshape(-1, 8)
                    yield gpus["Hostname"][0], time_s, page.tobytes(), scrape.size


def _all_fields(samples: pl.DataFrame, start_s: int, chance: np.random.Generator) -> pl.DataFrame:
    """The simulator has seven. The others follow from those, with noise, or else stand still."""
    busy, tensor = pl.col(dcgm.FIELDS[0]) / 100, pl.col(dcgm.FIELDS[1])

    def noisy(level: pl.Expr, places: int) -> pl.Expr:
        return (level * pl.Series(chance.uniform(0.95, 1, len(samples)))).round(places)

    energy_mj = (1e9 + noisy(pl.lit(6e5), 0) + (pl.col("timestamp") - start_s) * 6e5).round()
    still = ("VIOLATION", "PCIE_REPLAY", "ECC", "REMAP", "NVLINK_CRC", "_ERROR_COUNT")
    return samples.with_columns(
        *(pl.lit(0).alias(name) for name in _field_kinds() if any(word in name for word in still)),
        DCGM_FI_PROF_SM_ACTIVE=noisy(busy * 0.85, 6),
        DCGM_FI_PROF_GR_ENGINE_ACTIVE=noisy(busy, 6),
        DCGM_FI_PROF_DRAM_ACTIVE=noisy(tensor * 0.7, 6),
        DCGM_FI_DEV_MEM_COPY_UTIL=noisy(tensor * 80, 0),
        DCGM_FI_DEV_FB_USED=71_000,
        DCGM_FI_DEV_FB_FREE=10_007,
        DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL=noisy(tensor * 9e4, 0),
        DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION=energy_mj,
        DCGM_FI_DEV_MEM_CLOCK=2619,
        DCGM_FI_DEV_MEMORY_TEMP=pl.col("DCGM_FI_DEV_GPU_TEMP") + 6,
    )


def _page(gpus: pl.DataFrame, kinds: dict[str, str]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One node's scrape, and where in it the bytes of each time and of each value lie."""
    time_ns, value = 0x7A7B7C7D7E7F6162, 1.2345678912345e300
    request = ExportMetricsServiceRequest()
    node = request.resource_metrics.add()
    about = {"service.name": "dcgm-exporter", "service.instance.id": "localhost:9400"}
    node.resource.attributes.extend(_attributes({**about, "host.name": gpus["Hostname"][0]}))
    metrics = node.scope_metrics.add().metrics
    labels = [
        _attributes(
            {label: str(gpu[label]) for label in dcgm.LABELS}
            | {"device": f"nvidia{gpu['gpu']}", "DCGM_FI_DRIVER_VERSION": "570.133.20"}
        )
        for gpu in gpus.iter_rows(named=True)
    ]
    for name, kind in kinds.items():
        metric = metrics.add(name=name)
        points = metric.sum.data_points if kind == "counter" else metric.gauge.data_points
        for own in labels:
            points.add(time_unix_nano=time_ns, as_double=value, attributes=own)
    metrics.add(name="up").gauge.data_points.add(time_unix_nano=time_ns, as_double=1)
    body = request.SerializeToString()

    def places(mark: bytes) -> np.ndarray:
        ends = np.cumsum([len(part) + len(mark) for part in body.split(mark)[:-1]])
        return ends[:, None] + np.arange(-len(mark), 0)

    marks = struct.pack("<Q", time_ns), struct.pack("<d", value)
    return np.frombuffer(body, np.uint8).copy(), places(marks[0]), places(marks[1])
