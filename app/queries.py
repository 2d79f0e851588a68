"""`sql`: a user's query, printed in the format that they ask for."""

import sys
from collections.abc import Mapping

from flopledger.dashboards.spreadsheet import without_formulas
from flopledger.dashboards.wording import printable
from flopledger.sql.connection import connect
from flopledger.sql.limits import Limits
from flopledger.sql.read_only import Reader, text_parameters

_SHORT_NAMES = {
    "table": "PrettyCompactNoEscapes",
    "csv": "CSVWithNames",
    "tsv": "TSVWithNames",
    "json": "JSON",
    "jsonl": "JSONEachRow",
}


def run(
    location: str, query: str, output_format: str | None, parameters: Mapping[str, str]
) -> None:
    name = output_format or ("table" if sys.stdout.isatty() else "tsv")
    name = _SHORT_NAMES.get(name, name)
    limits = Limits.from_environment()
    values = text_parameters(query, parameters)
    with connect(location, create=False) as client:
        answer = Reader(client, limits).run(query, name, values)
    output, name = answer.body, answer.output_format
    if name.lower().startswith("csv"):
        output = without_formulas(output)
    if name.lower().startswith("pretty") or sys.stdout.isatty():
        lines = output.decode(errors="replace").split("\n")
        output = "\n".join("\t".join(map(printable, line.split("\t"))) for line in lines).encode()
    sys.stdout.buffer.write(output)
    sys.stdout.flush()
