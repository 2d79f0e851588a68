"""Prometheus series: their names and labels as text, and the GPU that each is about."""

import re
from collections.abc import Mapping

from flopledger.core.errors import InputError
from flopledger.core.gpu_fields import is_gpu_field
from flopledger.ingest.parsing.gpu_labels import names_a_gpu
from flopledger.ingest.reading import Reading

_LABEL = re.compile(r"""(?<![\w.])([\w.]++)["']?\s*[=:]\s*(?:"((?:[^"\\]|\\.)*)"|'([^']*)')""")
_ESCAPE = re.compile(r"\\(.)")
_EXPORTED = re.compile(r"dcgm_|(amd_)?(gpu|pcie)_", re.IGNORECASE)
_NO_NAME = "a series has no metric name; name its field, as in --columns DCGM_FI_DEV_GPU_UTIL"


def parse_labels(text: str) -> dict[str, str]:
    """`a="b"`, or the same as JSON or a Python dictionary. Names become lower case."""
    return {
        name.lower(): _ESCAPE.sub(lambda m: "\n" if m[1] == "n" else m[1], double) or single
        for name, double, single in _LABEL.findall(text)
    }


def is_gpu_metric(name: str) -> bool:
    """Among a server's series, a bare `power` or `util` could be anything's."""
    return bool(_EXPORTED.match(name)) and is_gpu_field(name)


def queried_field(reading: Reading, name: str | None, labels: Mapping[str, str]) -> str | None:
    """The field that a query's series holds, or None if it is not one that is stored."""
    if not name:
        # PromQL drops the name from the result of any function.
        if not reading.columns or len(reading.columns) != 1:
            raise InputError(_NO_NAME)
        name = reading.columns[0].strip()
        if not is_gpu_field(name):
            raise InputError(f"--columns names {name[:60]!r}, which is not a GPU field")
    elif not is_gpu_metric(name):
        return None
    if not names_a_gpu(labels):
        raise InputError(f"a series of {name} names no GPU; query it without sum() or avg()")
    return name
