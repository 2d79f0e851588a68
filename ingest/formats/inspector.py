"""JSON lines from NCCL's Inspector plugin, one file for each process."""

import re
from collections.abc import Iterable, Iterator
from typing import Annotated

import msgspec
import polars as pl

from flopledger.core.facts import COLLECTIVES
from flopledger.core.frames import FLAG, INT, REAL, TEXT, US_PER_S, Frames
from flopledger.ingest.parsing.times import LATEST_US
from flopledger.ingest.parsing.values import MAX_COUNT
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source

SIGNATURE = re.compile(r'"(inspector_output_format_version|coll_perf|p2p_perf)"\s*:')
# NCCL can stamp an operation with another's clock, which makes its length wrap around.
_MAX_DURATION_US = 86_400 * US_PER_S
_CLOCK_SLACK_US = US_PER_S // 10
_FAULTS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)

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


class _Record(msgspec.Struct, gc=False):
    header: _Header | None = None
    metadata: _Metadata | None = None
    coll_perf: _Collective | None = None
    p2p_perf: _Transfer | None = None
    dump_stats: _Losses | None = None


_DECODER = msgspec.json.Decoder(_Record, strict=False)


def recognises(source: Source) -> bool:
    # A job has thousands of these files, and decoding each one's head would be most of the work.
    if source.head.startswith(b'{"header"') and b'"inspector_output_f' in source.head[:1024]:
        return True
    return bool(SIGNATURE.search(source.head_text))


def read(reading: Reading) -> Frames:
    collectives = read_blocks(reading, reading.source.blocks())
    reading.require_records("operations")
    return {COLLECTIVES: collectives}


def read_blocks(reading: Reading, blocks: Iterable[bytes]) -> pl.DataFrame:
    """Each block is whole lines. It is decoded at once, and line by line only if that fails."""
    parser = _Parser(reading)
    collectives = pl.concat([parser.frame(block) for block in blocks] or [parser.frame(b"")])
    reading.records += len(collectives)
    if impossible := collectives["duration_us"].null_count():
        reading.warn(f"{impossible:,} operations have an impossible length, which was dropped")
    if dropped := sum(parser.dropped.values()):
        reading.warn(
            f"the Inspector lost {dropped:,} records before it could write them; shorten "
            "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS"
        )
    return collectives


class _Parser:
    def __init__(self, reading: Reading) -> None:
        self.dropped: dict[tuple[str, int], int] = {}
        self._reading = reading
        self._lines = 0
        self._opening = _Record()
        """From format v4.3, one line's header serves the batch of lines that follows it."""

    def frame(self, block: bytes) -> pl.DataFrame:
        opening = self._opening
        try:
            frame = self._framed(_DECODER.decode_lines(block))
        except _FAULTS:
            self._opening = opening
            sound = list(self._sound_records(block))
            self._opening = opening
            frame = self._framed(sound)
        self._lines += block.count(b"\n")
        if self._reading.source.on_read:
            self._reading.source.on_read(self._lines)
        return frame

    def _sound_records(self, block: bytes) -> Iterator[_Record]:
        for line, text in enumerate(block.split(b"\n"), self._lines + 1):
            if not text.strip():
                continue
            try:
                record = _DECODER.decode(text)
                self._operations([record])
                yield record
            except _FAULTS as error:
                is_json = isinstance(error, msgspec.ValidationError)
                self._reading.skip(line, f"{'' if is_json else 'not JSON: '}{error}")
                # The rest of its batch must not be taken for the batch before.
                if text.lstrip().startswith(b'{"h') or b'"header"' in text:
                    self._opening = _Record()

    def _operations(
        self, records: Iterable[_Record]
    ) -> tuple[list[_Header], list[_Metadata], list[_Collective | _Transfer]]:
        headers, metadata, operations = [], [], []
        opening = self._opening
        for record in records:
            if (header := record.header) is not None:
                opening = record
                if header.rank >= header.n_ranks:
                    raise msgspec.ValidationError(
                        f"rank {header.rank} is not in a communicator of {header.n_ranks}"
                    )
                if losses := record.dump_stats:
                    total = losses.coll_dropped_total + losses.p2p_dropped_total
                    self.dropped[header.id, header.rank] = total
            if operation := record.coll_perf or record.p2p_perf:
                if opening.header is None or opening.metadata is None:
                    raise msgspec.ValidationError("the record has no header, nor has its batch")
                headers.append(opening.header)
                metadata.append(opening.metadata)
                operations.append(operation)
        self._opening = opening
        return headers, metadata, operations

    def _framed(self, records: Iterable[_Record]) -> pl.DataFrame:
        headers, metadata, operations = self._operations(records)
        durations_us = [one.duration_us for one in operations]
        times_us = [one.dump_timestamp_us for one in metadata]
        starts_us: list[int | None] = [None] * len(operations)
        for at, one in enumerate(operations):
            if one.times:
                starts_us[at], times_us[at], durations_us[at] = _timed(
                    one.times, times_us[at], one.duration_us
                )
        peers = [one.peer if type(one) is _Transfer else None for one in operations]
        columns = (
            pl.Series("comm", [one.id for one in headers], TEXT),
            pl.Series("op", [one.op for one in operations], TEXT),
            pl.Series("seq", [one.seq for one in operations], INT),
            pl.Series("comm_rank", [one.rank for one in headers], INT),
            pl.Series("comm_size", [one.n_ranks for one in headers], INT),
            pl.Series("description", [one.comm_name for one in headers], TEXT),
            pl.Series("host", [one.hostname for one in metadata], TEXT),
            pl.Series("pid", [one.pid for one in metadata], INT),
            pl.Series("time", times_us, INT),
            pl.Series("start", starts_us, INT),
            pl.Series("duration_us", durations_us, REAL),
            pl.Series("size_bytes", [one.size_bytes for one in operations], INT),
            pl.Series("is_p2p", [type(one) is _Transfer for one in operations], FLAG),
            pl.Series("peer", peers, INT),
            pl.Series("gpu_timed", [one.timer != "collective_cpu" for one in operations], FLAG),
        )
        return pl.DataFrame(columns).with_columns(_POSSIBLE_DURATION, _STATED_NAME)


_DURATION, _NAME = pl.col("duration_us"), pl.col("description")
_POSSIBLE_DURATION = pl.when(_DURATION.is_between(0, _MAX_DURATION_US)).then(
    _DURATION.round().cast(INT, strict=False)
)
_STATED_NAME = pl.when((_NAME != "") & (_NAME != "unknown")).then(_NAME)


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
    if (
        not max(called_us - _CLOCK_SLACK_US, 0)
        <= start_us
        <= end_us
        <= written_us + _CLOCK_SLACK_US
    ):
        return None, written_us, None
    is_possible = (duration_us or 0) <= end_us - called_us + _CLOCK_SLACK_US
    return start_us, end_us, duration_us if is_possible else None


FORMAT = Format("nccl_inspector", recognises, read)
