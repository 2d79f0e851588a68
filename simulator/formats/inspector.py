"""JSON lines as NCCL's Inspector plugin writes them, one file for each process."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
import polars as pl

from flopledger.simulator.arrays import Ints, generator
from flopledger.simulator.recording import Recording
from flopledger.simulator.run import Attempt

_ROWS_AT_ONCE = 250_000
_ROUNDING_S = 1e-5
_ENQUEUED_EARLIER_US = 150
_P2P = pl.col("peer") >= 0


class InspectorFiles:
    """Of one attempt. The latest batch is kept, because a live run asks for it many times."""

    def __init__(self, attempt: Attempt, recording: Recording) -> None:
        self._attempt, self._recording = attempt, recording
        self._latest: dict[int, pl.DataFrame] = {}

    def lines(self, from_s: float, to_s: float) -> Iterator[pl.DataFrame]:
        """Frames of `path`, `host`, `time_s` and `text`, with each file's lines in order."""
        late_s = self._recording.dump_interval_us / 1e6
        for number, (first_s, last_s) in enumerate(self._attempt.batches):
            if first_s < to_s and last_s + late_s + _ROUNDING_S >= from_s:
                due = self._batch(number).filter(pl.col("time_s").is_between(from_s, to_s, "left"))
                yield from map(self._written, due.iter_slices(_ROWS_AT_ONCE))

    def _batch(self, number: int) -> pl.DataFrame:
        if number not in self._latest:
            operations = self._attempt.batch(number)
            dumped = _dumped(self._attempt, operations, self._processes, self._recording)
            self._latest = {number: dumped}
        return self._latest[number]

    def _written(self, dumped: pl.DataFrame) -> pl.DataFrame:
        return (
            dumped.lazy()
            .with_columns(pl.col("role").cast(pl.String))
            .join(self._groups.lazy(), on=("role", "group"), maintain_order="left")
            .join(self._processes.lazy(), on="rank", maintain_order="left")
            .select("path", "host", "time_s", text=_text(self._recording))
            .collect()
        )

    @cached_property
    def _processes(self) -> pl.DataFrame:
        return _processes(self._attempt, self._recording)

    @cached_property
    def _groups(self) -> pl.DataFrame:
        return _groups(self._attempt)


def pids(attempt: Attempt) -> Ints:
    """By rank. A launcher's children on one host have neighbouring pids."""
    launch, cluster = attempt.launch, attempt.launch.seats.cluster
    chance = generator(launch.job.seed, launch.job.job_id, launch.attempt, "pids")
    first = chance.integers(2_000, 4_000_000, cluster.hosts)
    return first[launch.seats.hosts] + launch.seats.gpus % cluster.hardware.gpus_per_host


def _processes(attempt: Attempt, recording: Recording) -> pl.DataFrame:
    launch, seats = attempt.launch, attempt.launch.seats
    chance = generator(launch.job.seed, launch.attempt, "dump threads")
    folder = f"nccl-inspector-{launch.job.job_id}"
    return pl.DataFrame(
        {
            "rank": np.arange(len(seats.gpus), dtype=np.int32),
            "host": pl.Series(seats.cluster.host_names).gather(seats.hosts),
            "pid": pids(attempt),
            "phase_us": chance.integers(max(recording.dump_interval_us, 1), size=len(seats.gpus)),
            "error_us": (recording.clock_errors_s(seats.cluster)[seats.hosts] * 1e6).astype(int),
        }
    ).with_columns(path=pl.format(folder + "/{}-pid{}.log", "host", "pid"))


def _groups(attempt: Attempt) -> pl.DataFrame:
    launch, frames = attempt.launch, []
    layout = launch.job.layout
    for role in dict.fromkeys(layout.roles.values()):
        ranks = np.arange(layout.ranks)
        if role.name == "embedding":
            ranks = np.union1d(ranks[: layout.stage_ranks], ranks[-layout.stage_ranks :])
        members = pl.DataFrame({"group": role.group_of(ranks), "host": launch.seats.hosts[ranks]})
        own = members.group_by("group").agg(nodes=pl.col("host").n_unique()).sort("group")
        chance = generator(launch.job.seed, launch.job.job_id, launch.attempt, role.name)
        # Inspector's buffer cuts the hash to 14 digits.
        ids = [f"{n:#x}" for n in chance.integers(2**52, 2**56, len(own)).tolist()]
        frames.append(own.with_columns(role=pl.lit(role.name), size=role.size, id=pl.Series(ids)))
    return pl.concat(frames).with_columns(pl.col("group").cast(pl.Int32))


def _dumped(
    attempt: Attempt, operations: pl.DataFrame, processes: pl.DataFrame, recording: Recording
) -> pl.DataFrame:
    """The records that reach a file, each with the time at which the dump thread woke."""
    launch, interval_us = attempt.launch, max(recording.dump_interval_us, 1)
    chance = generator(launch.job.seed, launch.attempt, int(operations["order"].sum()), "lost")
    end_us = (pl.col("end_s") * 1e6).cast(pl.Int64)
    phase_us = pl.lit(processes["phase_us"]).gather("rank")
    dumped = operations.with_columns(
        end_us=end_us,
        dump_us=end_us + (phase_us - end_us) % interval_us,
        lost=pl.Series(chance.random(len(operations)) < recording.lost_share),
    ).sort("rank", "end_us", "order")
    if recording.nccl == "2.28":
        slot = pl.struct("rank", "role", "dump_us")
        dumped = dumped.filter(~_P2P).filter(slot.is_last_distinct())
    else:
        dumped = dumped.filter(pl.col("size_bytes") >= recording.min_size_bytes)
    return dumped.filter(~pl.col("lost")).with_columns(time_s=pl.col("dump_us") / 1e6)


def _text(recording: Recording) -> pl.Expr:
    duration_us = (pl.col("duration_s") * 1e6).cast(pl.Int64).clip(1)
    size, op = pl.col("size"), pl.col("op")
    gathers = op.is_in(["AllGather", "ReduceScatter"])
    algorithm_gbs = pl.col("size_bytes") * pl.when(gathers).then(size).otherwise(1) / duration_us
    algorithm_gbs /= 1e3
    share = (size - 1) / size
    factor = pl.when(gathers).then(share).when(op == "AllReduce").then(2 * share).otherwise(1)

    def kind(template: str) -> pl.Expr:
        p2p, collective = (pl.lit(template.replace("@", name)) for name in ("p2p", "coll"))
        return pl.when(_P2P).then(p2p).otherwise(collective)

    named = "" if recording.nccl == "2.28" else '"comm_name":"unknown",'
    return pl.concat_str(
        *(pl.lit('{"header":{"id":"'), "id", pl.lit(f'",{named}"rank":'), "place"),
        *(pl.lit(',"n_ranks":'), size, pl.lit(',"nnodes":'), "nodes"),
        pl.lit(
            '},"metadata":{"inspector_output_format_version":"v4.0","git_rev":"",'
            '"rec_mechanism":"nccl_profiler_interface","dump_timestamp_us":'
        ),
        pl.col("dump_us") + pl.col("error_us"),
        *(pl.lit(',"hostname":"'), "host", pl.lit('","pid":'), "pid"),
        *(kind('},"@_perf":{"@":"'), op.cast(pl.String), kind('","@_sn":'), "seq"),
        pl.when(_P2P).then(pl.format(',"p2p_peer":{}', "peer")).otherwise(pl.lit("")),
        *(kind(',"@_msg_size_bytes":'), "size_bytes", kind(',"@_exec_time_us":'), duration_us),
        *(kind(',"@_timing_source":"kernel_gpu","@_algobw_gbs":'), _six_places(algorithm_gbs)),
        *(kind(',"@_busbw_gbs":'), _six_places(algorithm_gbs * factor)),
        *(_event_trace(kind, duration_us) if recording.verbose else ()),
        pl.lit("}}"),
    )


def _event_trace(kind: Callable[[str], pl.Expr], duration_us: pl.Expr) -> list[pl.Expr]:
    """Of one channel. The operation's own start and stop are those of its enqueueing."""
    stop_us = pl.col("end_us") + pl.col("error_us")
    start_us = stop_us - duration_us
    return [
        kind(
            ',"event_trace_sn":{"@_start_sn":1,"@_stop_sn":2,"kernel_events":[{"channel_id":0,'
            '"kernel_start_sn":3,"kernel_stop_sn":5,"kernel_record_sn":4}]},'
            '"event_trace_ts":{"@_start_ts":'
        ),
        *(start_us - _ENQUEUED_EARLIER_US, kind(',"@_stop_ts":')),
        start_us - _ENQUEUED_EARLIER_US + 5,
        *(pl.lit(',"kernel_events":[{"channel_id":0,"kernel_start_ts":'), start_us),
        *(pl.lit(',"kernel_stop_ts":'), stop_us, pl.lit(',"kernel_record_ts":'), stop_us),
        pl.lit("}]}"),
    ]


def _six_places(value: pl.Expr) -> pl.Expr:
    return value.cast(pl.Decimal(18, 6))
