"""The Inspector's Prometheus mode: one file of averages for each GPU."""

import re

from flopledger.ingest.parsing.exporter_pages import read_pages
from flopledger.ingest.reading import Format
from flopledger.ingest.source import Source

_SERIES = re.compile(r"(?m)^[ \t]*nccl_\w+_(?:bandwidth_gbs|exec_time_microseconds) *\{")


def recognises(source: Source) -> bool:
    return bool(_SERIES.search(source.head_text))


FORMAT = Format("nccl_inspector_metrics", recognises, read_pages)
