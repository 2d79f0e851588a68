"""dcgm-exporter's series as Prometheus text: one page, or several in a row."""

import re

from flopledger.ingest.parsing.exporter_pages import read_pages
from flopledger.ingest.reading import Format
from flopledger.ingest.source import Source

_SERIES = re.compile(r'(?im)^[ \t]*(?:dcgm_\w+ *\{|\{[^{\n]*__name__="dcgm_)')


def recognises(source: Source) -> bool:
    return bool(_SERIES.search(source.head_text))


FORMAT = Format("dcgm_exporter", recognises, read_pages)
