"""The `spans` and `changes` rows that go with a write of facts."""

import secrets
from collections.abc import Collection

import polars as pl

from flopledger.core.facts import (
    CHANGES,
    COLLECTIVES,
    GPU_SAMPLES,
    HEARD,
    JOB_EVENTS,
    LOG_FACTS,
    RAS_RANKS,
    RECORDER_ENTRIES,
    RECORDER_GROUPS,
    SPANS,
    Kind,
)
from flopledger.core.frames import ID, REAL, Frames, Table
from flopledger.core.pipeline_ops import PIPELINE_OPS
from flopledger.core.sdk import SDK_RANKS, SDK_STEPS
from flopledger.core.traces import DATED_US, NCCL_LINES, TRACE_EVENTS, Said

_EXTENT = (pl.col("time").min().alias("start"), pl.col("time").max().alias("end"))
_WIDEST_COMM = pl.format("{} {}", pl.col("comm_size").cast(pl.String).str.zfill(8), "comm").max()
_TRACED_US = (pl.col("end").max() - pl.col("start").min()).dt.total_microseconds()
_OF_A_TRACE = {
    "mark": _WIDEST_COMM,
    "comms": pl.col("comm").unique(),
    "busy_share": pl.col("busy_us").sum() / _TRACED_US.clip(1),
}
_ANALYSED_FIELDS = ("util", "tensor_active", "sm_active", "engine_active", "sm_clock_mhz")
# A change with an end has brought progress, unless it is of GPU samples.
_DATES = {
    GPU_SAMPLES: _EXTENT,
    COLLECTIVES: _EXTENT,
    LOG_FACTS: (pl.col("observed").filter(pl.col("kind") == Kind.STEP).max().alias("end"),),
    JOB_EVENTS: (pl.col("time").filter(pl.col("event") == "step").max().alias("end"),),
    SDK_STEPS: (pl.col("time").filter(pl.col("kind") == "step").max().alias("end"),),
}


def spans_of(facts: Frames) -> pl.DataFrame:
    parts = [SPANS.empty()]
    for table, frame in facts.items():
        if table is COLLECTIVES:
            spans = _traces_spans(frame)
        elif table is RECORDER_ENTRIES:
            spans = frame.group_by("stream").agg(*_EXTENT)
        elif table is RECORDER_GROUPS:
            spans = frame.group_by("stream").agg(mark=pl.col("rank").first())
        elif table is TRACE_EVENTS:
            spans = frame.group_by("stream").agg(
                *_EXTENT, pl.col("host").min(), mark=pl.col("rank").first()
            )
        elif table is PIPELINE_OPS:
            spans = frame.select("stream").unique()
        elif table in (NCCL_LINES, RAS_RANKS):
            spans = _reports_spans(frame)
        elif table is GPU_SAMPLES:
            times_with = (pl.col("time").filter(pl.col(f).is_not_null()) for f in _ANALYSED_FIELDS)
            samples = pl.max_horizontal(times.n_unique() for times in times_with)
            dated = frame.filter(pl.col("page") == 0)
            spans = dated.group_by("stream", "gpu").agg(*_EXTENT, samples=samples)
        else:
            continue
        source = RECORDER_GROUPS if table is RECORDER_ENTRIES else table
        parts.append(SPANS.conform(spans.with_columns(source=pl.lit(source.name))))
    return pl.concat(parts)


def _traces_spans(frame: pl.DataFrame) -> pl.DataFrame:
    """Text is slow to compare, so the records are first reduced to each stream's communicators."""
    comms = frame.group_by("stream", "comm", "host").agg(
        *_EXTENT, pl.col("comm_size").max(), busy_us=pl.col("duration_us").cast(REAL).sum()
    )
    return comms.group_by("stream").agg(
        pl.col("start", "host").min(), pl.col("end").max(), **_OF_A_TRACE
    )


def _reports_spans(frame: pl.DataFrame) -> pl.DataFrame:
    """The mark is empty where NCCL only said that it started, which makes no job."""
    is_dated = pl.col("time").dt.epoch("us") > DATED_US
    is_news = pl.col("kind").ne(Said.INIT).any() if "kind" in frame.columns else pl.lit(True)
    return (
        frame.with_columns(time=pl.when(is_dated).then("time"))
        .group_by("stream")
        .agg(*_EXTENT, mark=pl.when(is_news).then(pl.lit("job")))
    )


def changes_of(facts: Frames, heard: Collection[tuple[str, int]] = ()) -> pl.DataFrame:
    """`heard` pairs a host with the epoch microseconds that its collector has reached."""
    beats = [{"source": HEARD, "stream": 0, "job": host, "end": at_us} for host, at_us in heard]
    parts = [CHANGES.from_rows(beats)]
    for table, frame in facts.items():
        keys = ("stream", "job") if table in (JOB_EVENTS, SDK_RANKS) else ("stream",)
        touched = frame.group_by(*keys, *_days(table, frame)).agg(_DATES.get(table, ()))
        parts.append(CHANGES.conform(touched.with_columns(source=pl.lit(table.name))))
    return pl.concat(parts).with_columns(write=pl.lit(secrets.randbits(64), ID)).drop("received")


def _days(table: Table, frame: pl.DataFrame) -> list[pl.Expr]:
    """Otherwise one stray record would have all the time up to it read again."""
    if table not in (GPU_SAMPLES, COLLECTIVES):
        return []
    extent = (pl.col("time").max() - pl.col("time").min()).dt.total_days()
    return [pl.col("time").dt.date().alias("day")] if frame.select(extent).item() else []
