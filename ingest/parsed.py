"""One file's facts, and the tally of reading it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import polars as pl

from flopledger.core.frames import Frames, Table
from flopledger.core.options import Options
from flopledger.ingest.formats import nccl_log
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source


@dataclass(frozen=True)
class Parsed:
    frames: Frames
    tally: Mapping[str, Any]
    """Columns of its row in `streams`."""
    overflow: Mapping[Table, Iterable[pl.DataFrame]] = field(default_factory=dict)


def parse(source: Source, found: Format, options: Options) -> Parsed:
    columns = options.columns.split(",") if options.columns else None
    times = TimeReader(options.tz, options.date_order)
    reading = Reading(source, times, columns, options.decimal_mark)
    frames = found.read(reading)
    if found.parse_line or found.name in nccl_log.HOSTING_FORMATS:
        frames = nccl_log.within(reading, frames)
    tally = {
        "records": reading.records,
        "skipped": reading.skipped,
        "warnings": reading.warnings(),
        "zone_assumed": reading.times.zone_assumed,
    }
    return Parsed(frames, tally, reading.overflow)
