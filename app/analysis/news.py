"""Which jobs a pass's changes bear on, and which stretches of their telemetry."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import polars as pl

from flopledger.analytics.assembly.model import Job, Stream
from flopledger.analytics.series.terms import series_span_us
from flopledger.analytics.spans import Span
from flopledger.core.facts import (
    ALLOCATIONS,
    COLLECTIVES,
    GPU_DEVICES,
    GPU_SAMPLES,
    HEARD,
    JOB_EVENTS,
    STREAMS,
)
from flopledger.core.frames import US_PER_S, Table, with_epoch_us
from flopledger.core.health import GPU_SIGNALS
from flopledger.core.place_facts import PLACE_FACTS

_NAMING_JOBS = (JOB_EVENTS.name, ALLOCATIONS.name)
_OF_NO_JOB = (GPU_DEVICES.name, GPU_SIGNALS.name, PLACE_FACTS.name, STREAMS.name, HEARD)
_NEAR_US = 5 * US_PER_S


class News:
    """Many jobs share a scheduler's stream, or a host's GPUs."""

    def __init__(self, changes: pl.DataFrame, names: Collection[str] = ()) -> None:
        """`names` are jobs whose records are new, though no change says so."""
        source = pl.col("source")
        others = changes.filter(~source.is_in([GPU_SAMPLES.name, *_NAMING_JOBS, *_OF_NO_JOB]))
        self._whole = set(others["stream"].unique())
        self._names = set(changes.filter(source.is_in(_NAMING_JOBS))["job"].unique()).union(names)
        self.restated = set(changes.filter(source=STREAMS.name)["stream"].unique())
        """Streams that are new, or have been imported again."""
        self._spans_us: dict[Table, dict[int, list[Span]]] = {}
        for table in (GPU_SAMPLES, COLLECTIVES):
            by_stream = self._spans_us[table] = defaultdict(list)
            own = changes.filter(source=table.name).select("stream", "start_us", "end_us")
            for stream, start_us, end_us in own.drop_nulls().iter_rows():
                by_stream[stream].append((start_us, end_us))

    def touches(self, job: Job) -> bool:
        if not (self._whole.isdisjoint(job.streams) and self._names.isdisjoint(_names_of(job))):
            return True
        sampled = self._of(GPU_SAMPLES, job.streams)
        first_us, last_us = series_span_us(job) if sampled else (0, 0)
        return any(start_us <= last_us and end_us >= first_us for start_us, end_us in sampled)

    def spans_us(self, table: Table, streams: Collection[int] | None = None) -> list[Span]:
        """From the first new record to the last, of those streams or of all."""
        return pooled(self._of(table, self._spans_us[table] if streams is None else streams))

    def _of(self, table: Table, streams: Collection[int]) -> list[Span]:
        by_stream = self._spans_us[table]
        return [span for stream in streams for span in by_stream.get(stream, ())]


def _names_of(job: Job) -> tuple[str, ...]:
    return job.job_id, *job.aliases


def with_files_samples(
    changes: pl.DataFrame, spans: pl.DataFrame, streams: Mapping[int, Stream]
) -> pl.DataFrame:
    """A file's samples can come a pass before its stream, and are news again once they show."""
    written = changes.filter(source=STREAMS.name)["stream"].unique()
    if not (files := [key for key in written if key in streams and not streams[key].is_live]):
        return changes
    is_shown = pl.col("stream").is_in(pl.Series(files, dtype=written.dtype).implode())
    shown = (
        with_epoch_us(spans.filter(is_shown, source=GPU_SAMPLES.name))
        .group_by("source", "stream")
        .agg(pl.col("start_us").min(), pl.col("end_us").max())
    )
    return pl.concat([changes, shown], how="diagonal")


def pooled(spans_us: Collection[Span]) -> list[Span]:
    """Spans that include their ends, with those that are near one another as one."""
    pools: list[Span] = []
    for first_us, last_us in sorted(spans_us):
        if pools and first_us <= pools[-1][1] + _NEAR_US:
            pools[-1] = pools[-1][0], max(pools[-1][1], last_us)
        else:
            pools.append((first_us, last_us))
    return pools
