"""CSV that a spreadsheet can open: it runs a cell that starts like a formula."""

import csv
import io
import re
from collections.abc import Sequence
from datetime import datetime

from flopledger.dashboards.blocks import Row
from flopledger.dashboards.document import plain

# ClickHouse quotes text and leaves numbers bare, so this meets only text, at a field's start.
_QUOTED_FIELD = re.compile(rb'"((?:[^"]|"")*)"')
_FORMULA_STARTS = (b"=", b"+", b"-", b"@", b"\t", b"\r", b"\n")


def without_formulas(quoted_csv: bytes) -> bytes:
    def as_text(field: re.Match[bytes]) -> bytes:
        return b"\"'" + field[1] + b'"' if field[1].startswith(_FORMULA_STARTS) else field[0]

    return _QUOTED_FIELD.sub(as_text, quoted_csv)


def csv_of(rows: Sequence[Row]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([rows[0]] if rows else [])
    writer.writerows(map(_cell, row.values()) for row in rows)
    return without_formulas(text.getvalue().encode())


def _cell(value: object) -> object:
    if isinstance(value, list):
        return "; ".join(map(str, value))
    return plain(value) if isinstance(value, datetime | float) else value
