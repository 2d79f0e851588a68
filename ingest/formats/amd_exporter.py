"""Pages of AMD's device-metrics-exporter, and of its older amd_smi_exporter."""

import re

from flopledger.core.gpu_fields import is_gpu_field
from flopledger.ingest.parsing.exporter_pages import read_pages
from flopledger.ingest.reading import Format
from flopledger.ingest.source import Source

# Names such as gpu_usage are common in home-made exporters, whose units are anyone's guess.
_SERIES = re.compile(
    r'(?im)^[ \t]*(?:\{[^{\n]*__name__=")?((?:amd_)?gpu_\w+)[{"].*'
    r"\b(?:serial_number|card_model|card_series|gpu_partition_id|productname)="
)


def recognises(source: Source) -> bool:
    return any(map(is_gpu_field, _SERIES.findall(source.head_text)))


FORMAT = Format("amd_exporter", recognises, read_pages)
