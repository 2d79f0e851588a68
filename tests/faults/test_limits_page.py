from dataclasses import asdict
from datetime import UTC, datetime

from flopledger.core.hosts import MAX_HELD_GPUS, MAX_HOST_CHARS, MAX_HOSTS
from flopledger.ingest import source
from flopledger.ingest.otlp import dates, limits, receiver
from flopledger.ingest.parsing import plain_pickle, ras_text
from flopledger.ingest.schedulers.slurm_nodes import MAX_NODE_STATES
from flopledger.sql.http_requests import MAX_REQUEST_BYTES
from flopledger.sql.limits import Limits

from support import ROOT


def mib(size_bytes):
    return f"{size_bytes / 2**20:,g} MiB"


def test_the_page_states_the_limits_that_hold():
    expansion = f"{mib(source.FREE_EXPANSION_BYTES)}, or {source.MAX_EXPANSION} times the file"
    earliest = datetime.fromtimestamp(dates.EARLIEST_TELEMETRY_US / 1e6, UTC)
    values = {
        "A line": f"{source.MAX_LINE_CHARS:,} characters",
        "One that is read whole": mib(source.MAX_DOCUMENT_BYTES),
        "Unpacked size": f"{expansion} if that is more",
        "Nesting,": f"{limits.MAX_NESTING} messages",
        "Nesting": "About 1,000 levels",  # Python's and orjson's own
        "Hosts": f"{MAX_HOSTS:,}",
        "A host's name": f"{MAX_HOST_CHARS} characters",
        "GPUs in one": f"{MAX_HELD_GPUS:,}",
        "Nodes' states": f"{MAX_NODE_STATES:,}",
        "Ranks of all": f"{ras_text.MAX_RANKS:,}",
        "A pickle's levels": str(plain_pickle.MAX_DEPTH),
        "A pickle with": f"{mib(plain_pickle.FREE_EXPANSION_BYTES)}, or "
        f"{plain_pickle.MAX_EXPANSION} times the file if that is more",
        "A body": mib(receiver.MAX_BODY_BYTES),
        "Members": f"{limits.MAX_PACKED_MEMBERS:,}",
        "Points": f"{limits.MAX_RECORDS:,}",
        "Series": f"{limits.MAX_SERIES:,}",
        "Different days": f"{limits.MAX_DAYS:,}",
        "Objects": f"{limits.MAX_JSON_CONTAINERS:,}",
        "Requests": f"{receiver.MAX_REQUESTS:,}, or {mib(receiver.MAX_HELD_BYTES)}",
        "A record's time": f"{dates.MOST_DAYS_AHEAD} days",
        "The earliest": str(earliest.year),
        "A request": mib(MAX_REQUEST_BYTES),
        **{f"`FLOPLEDGER_SQL_MAX_{k.upper()}`": f"{v:,}" for k, v in asdict(Limits()).items()},
    }
    lines = (ROOT / "docs" / "limits.md").read_text().splitlines()
    rows = [line.split(" | ")[1:3] for line in lines if line.startswith("| ")][1:]
    stated = {next(filter(limit.startswith, values), limit): value for limit, value in rows}
    assert stated == values
