"""NCCL's lines and the fabric's series, as a collector sends them."""

from collections import defaultdict
from functools import cache
from typing import NamedTuple

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.frames import TIME
from flopledger.core.traces import NCCL_LINES
from flopledger.ingest.otlp.batch import Batch, Group
from flopledger.ingest.otlp.points import Points
from flopledger.ingest.parsing import nccl_lines
from flopledger.ingest.parsing.fabric_series import FabricSeries
from flopledger.ingest.parsing.gpu_units import Ints
from flopledger.ingest.parsing.times import LATEST_US, TimeReader

FORMAT_NAME = "fabric_metrics"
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


def add_fabric(group: Group, points: Points, chosen: Ints) -> None:
    """The Inspector's averages are kept only where they name their job."""
    found: dict[tuple[int, int, str], FabricSeries] = defaultdict(lambda: FabricSeries("unknown"))
    labels_of = cache(lambda series: points.series[series].labels())
    of_series = points.of_series[chosen]
    columns = (
        *(of_series, points.requests[of_series], points.resources[of_series]),
        *(own[chosen] for own in (points.name, points.time_ns, points.value, points.has_value)),
    )
    for point in zip(*(column.tolist() for column in columns), strict=True):
        series, request, resource, number, time_ns, value, has_value = point
        name, labels, tally = points.names[number], labels_of(series), group.tallies[request]
        job = labels.get("slurm_job_id", "unknown") if name.startswith("nccl_") else ""
        if not has_value or job == "unknown":
            tally.note("no_value" if job != "unknown" else "no_job", name)
        elif not 0 < time_ns // 1000 < LATEST_US:
            tally.reject("bad_time", f"{name} at {time_ns} ns")
        else:
            try:
                found[request, resource, job].add(name, labels, time_ns // 1000, 0, value)
            except InputError as error:
                tally.reject("impossible_value", error)
    for (request, _, job), own in found.items():
        for table, rows in own.rows().items():
            if rows:
                stream = group.batch.stream(FORMAT_NAME, "", job=job or None, writer=job)
                group.batch.add_rows(table, rows, stream, group.tallies[request])
