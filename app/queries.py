"""`sql`: a user's query, printed in the format that they ask for."""

import re
import sys
from collections.abc import Mapping

from flopledger.dashboards.wording import printable
from flopledger.sql.connection import connect
from flopledger.sql.limits import Limits
from flopledger.sql.read_only import Reader

_SHORT_NAMES = {
    "table": "PrettyCompactNoEscapes",
    "csv": "CSVWithNames",
    "tsv": "TSVWithNames",
    "json": "JSON",
    "jsonl": "JSONEachRow",
}
# ClickHouse quotes text and leaves numbers bare, so this meets only text, at a field's start.
_QUOTED_FIELD = re.compile(rb'"((?:[^"]|"")*)"')
_FORMULA_STARTS = (b"=", b"+", b"-", b"@", b"\t", b"\r")


def run(
    location: str, query: str, output_format: str | None, parameters: Mapping[str, str]
) -> None:
    name = output_format or ("table" if sys.stdout.isatty() else "tsv")
    name = _SHORT_NAMES.get(name, name)
    limits = Limits.from_environment()
    values = {key: _as_parameter(key, value, query) for key, value in parameters.items()}
    with connect(location, create=False) as client:
        answer = Reader(client, limits).run(query, name, values)
    output, name = answer.body, answer.output_format
    if name.lower().startswith("csv"):
        output = _QUOTED_FIELD.sub(_without_formula, output)
    if name.lower().startswith("pretty") or sys.stdout.isatty():
        lines = output.decode(errors="replace").split("\n")
        output = "\n".join("\t".join(map(printable, line.split("\t"))) for line in lines).encode()
    sys.stdout.buffer.write(output)
    sys.stdout.flush()


def _as_parameter(name: str, value: str, query: str) -> str:
    """ClickHouse reads escapes in a text parameter. An array or a tuple has its own quoting."""
    if not re.search(rf"\{{\s*{re.escape(name)}\s*:\s*String\s*\}}", query):
        return value
    return value.replace("\\", "\\\\").replace("\t", "\\t").replace("\n", "\\n")


def _without_formula(field: re.Match[bytes]) -> bytes:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    return b"\"'" + field[1] + b'"' if field[1].startswith(_FORMULA_STARTS) else field[0]
