"""What NCCL and PyTorch's watchdog print, wherever it lies. No line depends on another."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

import polars as pl

from flopledger.core.errors import InputError
from flopledger.core.frames import INT, TEXT, US_PER_S
from flopledger.core.operations import NCCL_TYPE_BYTES, nccl_name
from flopledger.core.traces import FATAL, NCCL_LINES, YEARLESS, Said
from flopledger.ingest.parsing.launcher import stamp_us
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Fact
from flopledger.ingest.source import Source

_NUMBER = r"\d{1,15}"
_PROCESS = r"(?P<host>[A-Za-z0-9][\w.-]{0,252}):(?P<pid>\d{1,9}):\d{1,9} \[-?\d{1,3}\] "
# Processes that share a file tear one another's lines, and a table's row can come before one.
_CALL = (
    "(?-u)"
    + _PROCESS
    + r"NCCL INFO (?P<op>[A-Za-z]+): opCount (?P<seq>[0-9a-f]{1,15}) sendbuff [!-~]+ "
    rf"recvbuff [!-~]+ (?:acc [!-~]+ )?count (?P<elements>{_NUMBER}) datatype "
    r"(?P<type>\d\d?) op \d+ root -?\d+ comm (?P<comm>0x[0-9a-f]+) "
    r"\[nranks=(?P<comm_size>\d{1,7})\] stream "
)
_INIT = re.compile(
    _PROCESS + r"NCCL INFO (?:\w+ )?comm (?P<comm>0x[0-9a-f]+) rank (?P<comm_rank>\d{1,7}) "
    r"nranks (?P<comm_size>\d{1,7}) cudaDev \d+ (?:nvmlDev (?P<gpu_index>\d{1,3}) )?"
    r"(?:busId \w+ )?(?:commId (?P<comm_id>0x[0-9a-f]+) |(?P<split>parent [\w -]{1,120}? ))?"
    r"[\w ]{0,60}?- Init (?:START|COMPLETE)"
)
_NET_ERROR = re.compile(
    r"NET/(?:IB\S*|Socket|OFI) ?:? (?P<what>Got (?:completion|async event|async error)"
    r"|Request \S+ completed with error)(?: from peer (?P<peer>[\w.:%-]+))?(?P<rest>.{0,200})"
)
_WARNER = re.compile(_PROCESS)
_TIMEOUT = re.compile(
    r"\[Rank (?P<comm_rank>\d{1,7})\] (?:Watchdog c|C)aught collective operation timeout:\s+"
    rf"WorkNCCL\((?:SeqNum=(?P<seq>{_NUMBER}), )?OpType=(?P<op>\w+)"
    rf"(?:, NumelIn=(?P<elements>{_NUMBER}))?.{{0,200}}?\) ran for (?P<ms>\d{{1,10}}) milli"
)
_PROGRESS = re.compile(
    rf"(?i)(?:work(?: sequence id)?: (?P<seq>{_NUMBER}),? (?:PG status: )?)?"
    r"last enqueued (?:NCCL )?work: (?P<enqueued>-?\d+), "
    r"last completed (?:NCCL )?work: (?P<completed>-?\d+)"
)
_GROUP = re.compile(
    r"\[PG (?:ID (?P<id>\d+) PG GUID )?(?P<name>[\w-]+) ?(?:\((?P<description>[^)]{0,100})\))? "
    r"Rank (?P<comm_rank>\d{1,7})\]"
)
_GLOBAL_RANK = re.compile(r"\[rank(\d{1,7})\]")
_GLOG_STAMP = re.compile(r"\[?[EWIF](\d\d?)(\d\d) (\d\d):(\d\d):(\d\d)")
_NEXT_MESSAGE = re.compile(r"(?=\[rank\d+\]: ?\[[EWIF])")
_CLUES = ("- Init ", "NET/", "collective operation timeout", "ast enqueued ")
_MAX_SEQ = 2**40
_MAX_PREFIX_CHARS = 300


def is_nccl_text(text: str) -> bool:
    return "NCCL INFO " in text or "NCCL WARN " in text or "ProcessGroupNCCL.cpp" in text


def read_source(source: Source, times: TimeReader) -> pl.DataFrame:
    parts, first = [NCCL_LINES.empty()], 1
    for block in source.blocks():
        if b"NCCL" in block:
            texts = pl.Series([block.decode(errors="replace")]).str.split("\n").explode()
            lines = texts.to_frame("text").with_row_index("line", first)
            parts.append(read_lines(lines.with_columns(digest=0), times))
        first += block.count(b"\n")
    return pl.concat(parts)


def read_lines(lines: pl.DataFrame, times: TimeReader) -> pl.DataFrame:
    """`lines` have a `line`, a `text`, and a `digest` that tells two texts of one line apart."""
    text = pl.col("text")
    rows = [
        fact | {"line": line, "part": digest + part}
        for line, digest, one in lines.filter(text.str.contains_any(list(_CLUES)))
        .select("line", "digest", "text")
        .iter_rows()
        for part, fact in enumerate(_facts(one, times))
    ]
    calls = _calls(lines.filter(text.str.contains(": opCount ", literal=True)))
    return pl.concat([NCCL_LINES.from_rows(rows), NCCL_LINES.conform(calls)])


def _calls(lines: pl.DataFrame) -> pl.DataFrame:
    """There can be millions, so these are parsed in bulk."""
    if lines.is_empty():
        return lines
    width = pl.col("type").cast(INT).replace_strict(dict(enumerate(NCCL_TYPE_BYTES)), default=None)
    calls = (
        lines.select("line", "digest", call=pl.col("text").str.extract_all(_CALL))
        .explode("call", empty_as_null=False)
        .with_columns(pl.col("call").cast(TEXT).str.extract_groups(_CALL))
        .unnest("call")
    )
    return calls.with_columns(
        pl.col("op").replace({op: nccl_name(op) for op in calls["op"].unique()}),
        kind=pl.lit(Said.CALL.value),
        part=pl.col("digest") + pl.int_range(pl.len()).over("line", "digest"),
        seq=pl.col("seq").str.to_integer(base=16),
        size_bytes=pl.col("elements").cast(INT) * width,
    )


def _facts(line: str, times: TimeReader) -> Iterator[Fact]:
    for init in _INIT.finditer(line) if "- Init " in line else ():
        yield _fields(init, "pid", "comm_rank", "comm_size", "gpu_index") | {
            "kind": Said.INIT.value,
            "host": init["host"],
            "comm": init["comm"],
            "comm_id": init["comm_id"],
            "detail": init["split"],
        }
    if "NCCL WARN" in line and (error := _NET_ERROR.search(line)):
        prefix = line[max(error.start() - _MAX_PREFIX_CHARS, 0) : error.start()]
        process = _WARNER.search(prefix)
        yield {
            "kind": Said.NET_ERROR.value,
            "time": _time_us(prefix, times),
            "host": process and process["host"],
            "pid": process and int(process["pid"]),
            "peer_address": error["peer"],
            "detail": error[0].strip(),
        }
    for message in _NEXT_MESSAGE.split(line) if "Rank " in line else ():
        yield from _watchdogs(message, times)


def _watchdogs(message: str, times: TimeReader) -> Iterator[Fact]:
    timeout, group = _TIMEOUT.search(message), _GROUP.search(message)
    progress = _PROGRESS.search(message) if "periodically" not in message else None
    if not (first := group or timeout):
        return
    prefix = message[max(first.start() - _MAX_PREFIX_CHARS, 0) : first.start()]
    ranks = _GLOBAL_RANK.findall(prefix)
    who = {
        "time": _time_us(prefix, times),
        "rank": int(ranks[-1]) if ranks else None,
        "comm_rank": int(first["comm_rank"]),
        "comm": group and group["name"],
        "description": group and group["description"],
    }
    if timeout:
        is_fatal = "terminated with exception" in message or "what():" in prefix
        yield (
            who
            | _fields(timeout, "seq", "elements")
            | {
                "kind": Said.TIMEOUT.value,
                "op": nccl_name(timeout["op"]),
                "duration_us": int(timeout["ms"]) * 1000,
                "detail": FATAL if is_fatal else None,
            }
        )
    elif progress and group:
        enqueued, completed = (int(progress[name][:20]) for name in ("enqueued", "completed"))
        yield (
            who
            | _fields(progress, "seq")
            | {
                "kind": Said.PROGRESS.value,
                "enqueued": enqueued if -1 <= enqueued < _MAX_SEQ else None,
                # Some builds print memory that was never set.
                "completed": completed if -1 <= completed <= enqueued < _MAX_SEQ else None,
            }
        )


def _fields(match: re.Match[str], *names: str) -> Fact:
    return {name: int(match[name]) if match[name] else None for name in names}


def _time_us(prefix: str, times: TimeReader) -> int | None:
    with suppress(InputError, ValueError):
        if (dated_us := stamp_us(prefix, times)) or not (stamp := _GLOG_STAMP.search(prefix)):
            return dated_us
        month, day, hour, minute, second = map(int, stamp.groups())
        moment = datetime(YEARLESS, month, day, hour, minute, second, tzinfo=UTC)
        return int(moment.timestamp()) * US_PER_S
    return None
