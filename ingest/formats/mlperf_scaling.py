"""MLPerf's `scaling.json`: the factor between a result's elapsed time and its score."""

from flopledger.core.frames import Frames
from flopledger.ingest.parsing.json_values import is_json_with, json_object
from flopledger.ingest.parsing.side_files import settings_frames
from flopledger.ingest.parsing.values import amount
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source


def recognises(source: Source) -> bool:
    return is_json_with(source, "scaling_factor") and source.head_text.count(":") == 1


def read(reading: Reading) -> Frames:
    factor = json_object(reading.source.read_text()).get("scaling_factor")
    return settings_frames(reading, {"score_factor": amount(factor, "scaling_factor", 100)})


FORMAT = Format("mlperf_scaling", recognises, read, is_side_file=True)
