"""One cell of a GPU table: a number, a blank, or a number with its unit."""

import math
import re

from flopledger.core.errors import InputError
from flopledger.core.gpu_fields import PERCENT, meaning
from flopledger.ingest.parsing.values import is_blank, real

_NO_VALUE = re.compile(r"\[.*\]|<<<.*>>>|ERR!|Not Supported|Unknown Error", re.IGNORECASE)
_HEX = re.compile(r"0[xX][0-9a-fA-F]{1,16}")
_WITH_UNIT = re.compile(r"(.*?\d) ?(%|°?C|[kmMG]?(?:W|J|Hz)|[KMGT]iB|[MG]B)")
# Each unit's factor, and the endings of the stored columns that it can be a unit of.
_UNITS: dict[str, tuple[float, str | tuple[str, ...]]] = {
    "%": (PERCENT, ("util", "_active")),
    **dict.fromkeys(("C", "°C"), (1, "_c")),
    **{f"{p}W": (f, "_w") for p, f in (("m", 1e-3), ("", 1), ("k", 1e3))},
    **{f"{p}J": (f, "_j") for p, f in (("m", 1e-3), ("", 1), ("k", 1e3), ("M", 1e6), ("G", 1e9))},
    **{f"{p}Hz": (f, "_mhz") for p, f in (("", 1e-6), ("k", 1e-3), ("M", 1), ("G", 1e3))},
    **{f"{p}iB": (f, "_mib") for p, f in (("K", 2**-10), ("M", 1), ("G", 2**10), ("T", 2**20))},
    # Grafana's "megabytes" is the unit that panels give to DCGM's MiB.
    **{f"{p}B": (f, "_mib") for p, f in (("M", 1), ("G", 1e3))},
}


def cell_reading(name: str, cell: str) -> tuple[str, float]:
    """NaN for a blank. Where a written unit settles an ambiguous name, the name changes."""
    try:
        return name, float(cell)
    except ValueError:
        if is_blank(cell) or _NO_VALUE.fullmatch(cell):
            return name, math.nan
    if _HEX.fullmatch(cell):
        return name, float(int(cell, 16))
    if not (match := _WITH_UNIT.fullmatch(cell)):
        return name, real(cell, name)
    factor, endings = _UNITS.get(match[2], (1, ()))
    if not (known := meaning(name)):
        return name, real(match[1], name)
    if not known.field.column.endswith(endings):
        raise InputError(f"{name} is {cell[:40]!r}, which is in the wrong unit")
    if not known.is_either_unit:
        return name, real(match[1], name) * factor / known.factor
    return f"dcgm_{known.field.column}", real(match[1], name) * factor
