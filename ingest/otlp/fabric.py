"""NCCL's lines and the fabric's series, as a collector sends them."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import polars as pl
from opentelemetry.proto.metrics.v1.metrics_pb2 import DataPointFlags, ResourceMetrics

from flopledger.core.errors import InputError
from flopledger.core.frames import TIME
from flopledger.core.traces import NCCL_LINES
from flopledger.ingest.otlp.batch import Batch, plain_attributes
from flopledger.ingest.parsing import nccl_lines
from flopledger.ingest.parsing.fabric_series import FabricSeries, is_kept
from flopledger.ingest.parsing.times import LATEST_US, TimeReader

FORMAT_NAME = "fabric_metrics"
_NO_VALUE = DataPointFlags.DATA_POINT_FLAGS_NO_RECORDED_VALUE_MASK
_PARTS_OF_A_LINE = 2**16


class NcclLine(NamedTuple):
    line: int
    digest: int
    text: str
    observed_us: int


def add_nccl_lines(batch: Batch, lines: list[NcclLine], times: TimeReader, stream: int) -> None:
    """A line with no date of its own has the time at which the collector read it."""
    if not lines:
        return
    texts = pl.DataFrame(lines, NcclLine._fields, orient="row").unique(["line", "digest"])
    found = nccl_lines.read_lines(
        texts.with_columns(pl.col("digest") * _PARTS_OF_A_LINE), times
    ).with_columns(digest=pl.col("part") // _PARTS_OF_A_LINE)
    is_dated = pl.col("time").dt.year() > 2000
    dated = found.join(texts, on=("line", "digest")).with_columns(
        time=pl.when(is_dated).then("time").otherwise(pl.col("observed_us").cast(TIME))
    )
    batch.add(NCCL_LINES, dated, stream)


def add_fabric(
    batch: Batch, sent: ResourceMetrics, fallback: Mapping[str, str], override: Mapping[str, str]
) -> None:
    """The Inspector's averages are kept only where they name their job."""
    by_job: dict[str, FabricSeries] = defaultdict(lambda: FabricSeries("unknown"))
    for metric in (m for scope in sent.scope_metrics for m in scope.metrics if is_kept(m.name)):
        for point in metric.sum.data_points if metric.HasField("sum") else metric.gauge.data_points:
            kind, time_us = point.WhichOneof("value"), point.time_unix_nano // 1000
            labels = {k.lower(): str(v) for k, v in plain_attributes(point.attributes).items()}
            job = labels.get("slurm_job_id", "unknown") if metric.name.startswith("nccl_") else ""
            if kind is None or point.flags & _NO_VALUE or job == "unknown":
                batch.note("no_value" if job != "unknown" else "no_job", metric.name)
            elif not 0 < time_us < LATEST_US:
                batch.reject("bad_time", f"{metric.name} at {point.time_unix_nano} ns")
            else:
                try:
                    where = {**fallback, **labels, **override}
                    by_job[job].add(metric.name, where, time_us, 0, float(getattr(point, kind)))
                except InputError as error:
                    batch.reject("impossible_value", error)
    for job, series in by_job.items():
        for table, frame in series.frames().items():
            batch.add(table, frame, batch.stream(FORMAT_NAME, "", job=job or None, writer=job))
