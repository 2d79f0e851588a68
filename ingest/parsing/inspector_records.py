"""The Inspector's JSON records, and the rows of `collectives` that they make."""

from dataclasses import dataclass, field
from typing import Annotated

import msgspec
import numpy as np
import polars as pl

from flopledger.core.frames import FLAG, INT, TEXT, US_PER_S
from flopledger.ingest.parsing.times import LATEST_US
from flopledger.ingest.parsing.values import MAX_COUNT

# NCCL can stamp an operation with another's clock, which makes its length wrap around.
_MAX_DURATION_US = 86_400 * US_PER_S
_CLOCK_SLACK_US = US_PER_S // 10
_NAMELESS = ("unknown", "")

_Count = Annotated[int, msgspec.Meta(ge=0, lt=MAX_COUNT)]


class _Header(msgspec.Struct, gc=False):
    id: str
    rank: _Count
    n_ranks: Annotated[int, msgspec.Meta(ge=1, le=2**22)]
    comm_name: str | None = None


class _Metadata(msgspec.Struct, gc=False):
    dump_timestamp_us: Annotated[int, msgspec.Meta(ge=0, lt=LATEST_US)]
    hostname: str
    pid: _Count


class _Channel(msgspec.Struct, gc=False):
    kernel_start_ts: int = 0
    kernel_stop_ts: int = 0


class _Times(msgspec.Struct, gc=False):
    coll_start_ts: int = 0
    p2p_start_ts: int = 0
    kernel_events: tuple[_Channel, ...] = ()


class _Collective(msgspec.Struct, gc=False):
    op: str = msgspec.field(name="coll")
    seq: _Count = msgspec.field(name="coll_sn")
    size_bytes: _Count = msgspec.field(name="coll_msg_size_bytes")
    duration_us: float | None = msgspec.field(name="coll_exec_time_us")
    timer: str = msgspec.field(name="coll_timing_source", default="")
    times: _Times | None = msgspec.field(name="event_trace_ts", default=None)


class _Transfer(msgspec.Struct, gc=False):
    op: str = msgspec.field(name="p2p")
    seq: _Count = msgspec.field(name="p2p_sn")
    size_bytes: _Count = msgspec.field(name="p2p_msg_size_bytes")
    duration_us: float | None = msgspec.field(name="p2p_exec_time_us")
    timer: str = msgspec.field(name="p2p_timing_source", default="")
    times: _Times | None = msgspec.field(name="event_trace_ts", default=None)
    peer: _Count | None = msgspec.field(name="p2p_peer", default=None)


class _Losses(msgspec.Struct, gc=False):
    coll_dropped_total: _Count = 0
    p2p_dropped_total: _Count = 0


class Record(msgspec.Struct, gc=False):
    header: _Header | None = None
    metadata: _Metadata | None = None
    coll_perf: _Collective | None = None
    p2p_perf: _Transfer | None = None
    dump_stats: _Losses | None = None


DECODER = msgspec.json.Decoder(Record, strict=False)


@dataclass
class Operations:
    """Lists of one length: each operation, with the header and metadata that hold for it."""

    headers: list[_Header] = field(default_factory=list)
    metadata: list[_Metadata] = field(default_factory=list)
    timings: list[_Collective | _Transfer] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.timings)

    def extend(self, more: "Operations") -> None:
        self.headers += more.headers
        self.metadata += more.metadata
        self.timings += more.timings

    def frame(self) -> pl.DataFrame:
        """It runs no query, whose fixed cost would be most of a small file's."""
        headers, metadata, timings = self.headers, self.metadata, self.timings
        durations_us = [one.duration_us for one in timings]
        times_us = [one.dump_timestamp_us for one in metadata]
        starts_us: list[int | None] = [None] * len(timings)
        for at, times in [(at, one.times) for at, one in enumerate(timings) if one.times]:
            starts_us[at], times_us[at], durations_us[at] = _timed(
                times, times_us[at], durations_us[at]
            )
        names = [None if one.comm_name in _NAMELESS else one.comm_name for one in headers]
        peers = [one.peer if type(one) is _Transfer else None for one in timings]
        return pl.DataFrame(
            [
                pl.Series("comm", [one.id for one in headers], TEXT),
                pl.Series("comm_rank", [one.rank for one in headers], INT),
                pl.Series("comm_size", [one.n_ranks for one in headers], INT),
                pl.Series("description", names, TEXT),
                pl.Series("op", [one.op for one in timings], TEXT),
                pl.Series("seq", [one.seq for one in timings], INT),
                pl.Series("host", [one.hostname for one in metadata], TEXT),
                pl.Series("pid", [one.pid for one in metadata], INT),
                pl.Series("time", times_us, INT),
                pl.Series("start", starts_us, INT),
                _possible_us(durations_us),
                pl.Series("size_bytes", [one.size_bytes for one in timings], INT),
                pl.Series("is_p2p", [type(one) is _Transfer for one in timings], FLAG),
                pl.Series("peer", peers, INT),
                pl.Series("gpu_timed", [one.timer != "collective_cpu" for one in timings], FLAG),
            ]
        )


def _possible_us(durations_us: list[float | None]) -> pl.Series:
    given_us = np.array(durations_us, np.float64)
    is_possible = (given_us >= 0) & (given_us <= _MAX_DURATION_US)
    whole_us = pl.Series(
        "duration_us", np.rint(np.where(is_possible, given_us, 0)).astype(np.int64)
    )
    return whole_us if is_possible.all() else whole_us.scatter(np.flatnonzero(~is_possible), None)


def _timed(
    times: _Times, written_us: int, duration_us: float | None
) -> tuple[int | None, int, float | None]:
    """A verbose record's start, end and duration. Its stamps can be another operation's."""
    channels = [one for one in times.kernel_events if one.kernel_start_ts and one.kernel_stop_ts]
    if not channels:
        return None, written_us, duration_us
    start_us = min([one.kernel_start_ts for one in channels])
    end_us = max([one.kernel_stop_ts for one in channels])
    called_us = times.coll_start_ts or times.p2p_start_ts or start_us
    earliest_us, latest_us = max(called_us - _CLOCK_SLACK_US, 0), written_us + _CLOCK_SLACK_US
    if not earliest_us <= start_us <= end_us <= latest_us:
        return None, written_us, None
    is_possible = (duration_us or 0) <= end_us - called_us + _CLOCK_SLACK_US
    return start_us, end_us, duration_us if is_possible else None
