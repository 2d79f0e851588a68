"""MLPerf's system description, the only trustworthy word on a result's GPUs."""

from flopledger.core.frames import Frames
from flopledger.ingest.parsing.json_values import is_json_with, json_object
from flopledger.ingest.parsing.side_files import settings_frames
from flopledger.ingest.parsing.values import count
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source


def recognises(source: Source) -> bool:
    return is_json_with(source, "number_of_nodes", "accelerators_per_node")


def read(reading: Reading) -> Frames:
    system = json_object(reading.source.read_text())
    nodes = count(system.get("number_of_nodes"), "number_of_nodes", 10**6)
    per_node = count(system.get("accelerators_per_node"), "accelerators_per_node", 10**3)
    settings = {"gpus": nodes * per_node, "gpu_model": system.get("accelerator_model_name")}
    return settings_frames(reading, settings)


FORMAT = Format("mlperf_system", recognises, read, is_side_file=True)
