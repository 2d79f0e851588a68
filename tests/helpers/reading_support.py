"""Bytes through detection and their reader, as an import takes them."""

from polars.testing import assert_frame_equal

from flopledger.ingest.formats import detect, nccl_log
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Reading
from flopledger.ingest.source import Source


def read(folder, data, zone=None, date_order=None):
    """The format's name, the reading and the frames."""
    path = folder / "misleading.csv_1"
    path.write_bytes(data)
    source = Source(path)
    found = detect(source)
    reading = Reading(source, TimeReader(zone, date_order))
    frames = found.read(reading)
    if found.parse_line or found.name in nccl_log.HOSTING_FORMATS:
        frames = nccl_log.within(reading, frames)
    return found.name, reading, {table: table.conform(frame) for table, frame in frames.items()}


def assert_same_facts(one, other):
    assert one.keys() == other.keys()
    for table in one:
        # An undated page is told from others by its bytes.
        frames = [facts[table].drop("page", "line", strict=False) for facts in (one, other)]
        assert_frame_equal(*frames, check_row_order=False)
