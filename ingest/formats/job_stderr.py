"""A job's error stream, which often holds the only word on how it ended."""

from flopledger.core.facts import LOG_FACTS
from flopledger.core.frames import Frames
from flopledger.ingest.parsing import launcher
from flopledger.ingest.parsing.logs import read_log
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source


def recognises(source: Source) -> bool:
    return any(launcher.shows_an_end(text) for _, text in source.lines())


def read(reading: Reading) -> Frames:
    return {LOG_FACTS: read_log(reading, launcher.parse_line)}


FORMAT = Format("job_stderr", recognises, read, is_side_file=True)
