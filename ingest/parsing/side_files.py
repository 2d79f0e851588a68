"""Small JSON files that describe the jobs beside them."""

from collections.abc import Mapping

from flopledger.core.facts import LOG_FACTS, Kind
from flopledger.core.frames import Frames
from flopledger.ingest.reading import Reading


def settings_frames(reading: Reading, settings: Mapping[str, object]) -> Frames:
    reading.records = 1
    rows = [
        {"line": 1, "kind": Kind.SETTING.value, "name": name, "value": str(value)}
        for name, value in settings.items()
        if value
    ]
    return {LOG_FACTS: LOG_FACTS.from_rows(rows)}
