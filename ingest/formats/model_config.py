"""A Hugging Face `config.json`, for the jobs beside it whose logs do not give their model."""

from flopledger.core.frames import Frames
from flopledger.ingest.parsing.json_values import is_json_with, json_object
from flopledger.ingest.parsing.side_files import model_config, settings_frames
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.source import Source


def recognises(source: Source) -> bool:
    sizes = ("hidden_size", "n_embd", "n_embed", "d_model")
    return any(is_json_with(source, "model_type", size) for size in sizes)


def read(reading: Reading) -> Frames:
    config = json_object(reading.source.read_text())
    return settings_frames(reading, {"model_config": model_config(config, is_named=True)})


FORMAT = Format("model_config", recognises, read, is_side_file=True)
