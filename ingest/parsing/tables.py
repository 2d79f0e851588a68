"""Delimited tables as people save them: with a title, blank rows or a repeated header."""

import csv
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache

from flopledger.core.errors import InputError
from flopledger.ingest.reading import Reading
from flopledger.ingest.source import Source

DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 30
_MAX_NAME_CHARS = 500
_SAMPLED_CHARS = 2**14
# Three digits after one comma could be decimals or a group of thousands.
_EITHER_COMMA = re.compile(r"([$€£¥] ?)?([1-9]\d{0,2}),(\d{3})( ?[^\d,.]{1,4})?")
_DECIMAL_COMMA = re.compile(r'(?m)(?:^|[\t|"])(?:0,\d+|\d+,\d{4,}|\d+,\d\d)(?:$|[\t|"])')
_EITHER_POINT = re.compile(r"(?:[$€£¥] ?)?[1-9]\d{0,2}\.\d{3}(?: ?[^\d,.]{1,4})?")
_SURE_DECIMALS = (
    r'(?m)(?:^|[;"])[$€£¥ ]*(?:0{0}\d+|\d+{0}(?:\d\d?|\d{{4,}}))(?: ?[^\d,.;\n]{{1,4}})?(?:$|[;"])'
)
_PROMPT_OR_FENCE = re.compile(r"```\w*|.{0,200}[$#]")
_QUOTED = re.compile(r'"[^"]*"')


@dataclass(frozen=True)
class Layout:
    names: list[str]
    delimiter: str
    header_line: int
    """0 when the table has no header."""
    titles: tuple[str, ...] = ()
    """The header's cells as written."""


def column_name(cell: str) -> str:
    """`Power.Draw [W]` becomes `power_draw`."""
    return _name(cell[:_MAX_NAME_CHARS])


@lru_cache(maxsize=4096)
def _name(title: str) -> str:
    """Each format that could be a table asks about the same cells."""
    without_unit = re.sub(r"[\[(].*[\])]\s*$", "", title)
    return re.sub(r"[^a-z0-9]+", "_", without_unit.lower()).strip("_")


def split_line(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def is_prompt_or_fence(line: str) -> bool:
    return bool(_PROMPT_OR_FENCE.fullmatch(line))


def find_header(source: Source, is_header: Callable[[list[str]], bool]) -> Layout | None:
    """The first line whose cells, as written, satisfy `is_header`."""
    for number, line in enumerate(
        source.head_text.split("\n", _MAX_TITLE_LINES)[:_MAX_TITLE_LINES], 1
    ):
        delimiter = max(DELIMITERS, key=_QUOTED.sub("", line).count)
        cells = [cell.strip() for cell in split_line(line, delimiter)]
        if cells and not line.lstrip().startswith("{") and is_header(cells):
            return Layout([column_name(cell) for cell in cells], delimiter, number, tuple(cells))
    return None


def rows(reading: Reading, layout: Layout) -> Iterator[tuple[int, list[str]]]:
    """Each data row with its line number, and a cell for every name."""
    lines = (text + "\n" for number, text in reading.source.lines() if number > layout.header_line)
    reader = csv.reader(lines, delimiter=layout.delimiter, skipinitialspace=True)
    width = len(layout.names)
    needed = max((i + 1 for i, name in enumerate(layout.names) if name), default=0)
    previous_line = layout.header_line
    mark = reading.decimal_mark or _decimal_mark(reading.source, layout)
    groups_by_points = reading.decimal_mark == "comma" or _has_only_commas(reading.source, layout)
    try:
        for raw in reader:
            line, previous_line = previous_line + 1, layout.header_line + reader.line_num
            cells = [cell.strip() for cell in raw]
            if not any(cells) or cells[0].startswith("#") or _repeats_header(cells, layout):
                continue
            if len(cells) == 1 < needed and is_prompt_or_fence(cells[0]):
                continue
            if groups_by_points:
                cells = [c.replace(".", "", 1) if _EITHER_POINT.fullmatch(c) else c for c in cells]
            if mark:
                cells = [_unambiguous(cell, mark) if "," in cell else cell for cell in cells]
            if len(cells) < needed or any(cells[width:]):
                reading.skip(line, f"{len(cells)} fields where the header has {needed}")
            else:
                yield line, cells[:width] + [""] * (width - len(cells))
    except csv.Error as error:
        raise InputError(f"an unclosed quote or bad CSV: {error}", previous_line + 1) from None


def _decimal_mark(source: Source, layout: Layout) -> str | None:
    """Spreadsheets part cells with semicolons where the comma is taken."""
    sample = source.head_text[:_SAMPLED_CHARS]
    if layout.delimiter == ",":
        sample = "\n".join(_QUOTED.findall(sample))
    return "comma" if layout.delimiter == ";" or _DECIMAL_COMMA.search(sample) else None


def _has_only_commas(source: Source, layout: Layout) -> bool:
    """Beside `2,5`, a spreadsheet's `2.048` is a whole number. Scripts join points with `;` too."""
    sample = source.head_text[:_SAMPLED_CHARS] if layout.delimiter == ";" else ""
    comma, point = (re.search(_SURE_DECIMALS.format(mark), sample) for mark in (",", r"\."))
    return bool(comma and not point)


def _unambiguous(cell: str, mark: str) -> str:
    if not (match := _EITHER_COMMA.fullmatch(cell)):
        return cell
    sign, whole, rest, unit = match.groups("")
    return f"{sign}{whole}{'.' * (mark == 'comma')}{rest}{unit}"


def _repeats_header(cells: list[str], layout: Layout) -> bool:
    if cells[0][:1].isdigit():
        return False
    return all(column_name(cell) == name for cell, name in zip(cells, layout.names, strict=False))
