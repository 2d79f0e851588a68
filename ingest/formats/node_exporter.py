"""node-exporter's InfiniBand and RoCE counters as Prometheus text: one page, or several."""

import re

from flopledger.ingest.parsing.exporter_pages import read_pages
from flopledger.ingest.reading import Format
from flopledger.ingest.source import Source

_SERIES = re.compile(r'(?m)^[ \t]*(?:node_infiniband_\w+ *\{|\{[^{\n]*__name__="node_infiniband_)')
# On a large machine, the processors' series alone can fill the head.
_EARLIER_SERIES = re.compile(r"(?m)^node_(?:cpu|disk|filesystem)_\w+\{")


def recognises(source: Source) -> bool:
    if _SERIES.search(source.head_text):
        return True
    is_its_page = _EARLIER_SERIES.search(source.head_text)
    return bool(is_its_page) and any(b"\nnode_infiniband_" in block for block in source.blocks())


FORMAT = Format("node_exporter", recognises, read_pages, is_side_file=True)
