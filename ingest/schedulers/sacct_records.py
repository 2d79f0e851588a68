"""Repair the records that do not split cleanly. sacct escapes nothing in a field."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import combinations_with_replacement, islice

from flopledger.ingest.parsing.tables import split_line
from flopledger.ingest.reading import Reading
from flopledger.ingest.schedulers.sacct_layout import SacctLayout
from flopledger.ingest.schedulers.slurm_jobs import SACCT_FIELDS, Record
from flopledger.ingest.schedulers.slurm_values import JOB_ID, STATES

FREE_TEXT = (
    *("submitline", "jobname", "constraints", "workdir", "comment", "admincomment"),
    *("systemcomment", "extra", "container", "stdin", "stdout", "stderr", "wckey"),
)
_COMMA_LISTS = ("nodelist", "partition", "flags", "allocgres", "reqgres", "licenses")
_TIME = r"(Unknown|None|N/A|[0-9][0-9\s./:TZ+-]*|.*[0-9]:[0-9][0-9].*|[0-9]+ [A-Z][a-z]+ [0-9]+)?"
# In the syntax that Python and Polars share.
SHAPES = {
    name: pattern
    for names, pattern in (
        (("jobid", "jobidraw"), rf"{JOB_ID}|[0-9][0-9_.+\[,%-]*\+"),
        (("state",), rf"(([A-Z_]+|(?i:{'|'.join(STATES)}))\+?( by \S*| b?y?\+)?)?"),
        (("submit", "start", "end", "eligible"), _TIME),
        (("elapsed", "suspended", "cputime"), r"[0-9:.+-]*|INVALID"),
        (("elapsedraw", "nnodes", "ncpus", "alloccpus", "reqcpus", "uid", "gid"), r"[0-9.,KM+]*"),
        (("exitcode", "derivedexitcode"), r"([0-9]+:[0-9]+\+?)?"),
        (("alloctres", "reqtres"), r"(\S+=\S+|\S+\+)?"),
        (("nodelist",), r"None assigned|None\b.*\+|[\w.,\[\]-]*\+?"),
    )
    for name in names
}
_TWO_WORDS = re.compile(r"CANCELLED by \S+|None assigned|\d{4}-\d\d-\d\d \d\d:\S+|\S+")
_TRES_ENTRY = re.compile(r"([a-z][\w/:.-]*)=[\w.:-]*")
_MAX_REPAIRS, _MAX_REPAIRED_CELLS = 5000, 10**6
_MAX_LINES_IN_A_RECORD = 500


class RecordSplitter:
    def __init__(self, layout: SacctLayout) -> None:
        self._names, self._delimiter = layout.names, layout.delimiter
        self._spans = layout.spans
        free = FREE_TEXT + _COMMA_LISTS if layout.delimiter == "," else FREE_TEXT
        self._free = [at for at, name in enumerate(self._names) if name in free]
        self._shapes = [
            (at, re.compile(SHAPES[name])) for at, name in enumerate(self._names) if name in SHAPES
        ]

    def records(
        self, lines: Iterable[tuple[int, str]], reading: Reading
    ) -> Iterator[tuple[int, Record]]:
        """`lines` are numbered, and leave out those that were whole records."""
        held: list[str] = []
        first_line = 0
        for line, text in lines:
            is_next = line == first_line + len(held) and len(held) <= _MAX_LINES_IN_A_RECORD
            if held and (not is_next or self._split(text)):
                self._give_up(first_line, held, reading)
            if not held and self._is_filler(text):
                continue
            if not held:
                first_line = line
            held.append(text)
            whole = "\n".join(held)
            if record := self._split(whole):
                yield first_line, record
                held.clear()
            elif self._delimiter == " " or len(self._cells(whole)) >= len(self._names):
                self._give_up(first_line, held, reading)
        if held:
            self._give_up(first_line, held, reading)

    def _give_up(self, line: int, held: list[str], reading: Reading) -> None:
        cells = self._cells(held[0])
        first_id = cells[0].strip() if cells else ""
        if self._delimiter == " " and re.fullmatch(r"\d[\d_+]*\.\S*", first_id):
            reading.records += 1  # a step, whose blank fields cannot be placed and are not needed
        elif self._names[-1] in FREE_TEXT and self._is_tail(cells) and self._delimiter != " ":
            reading.warn(f"lines that are no record were taken as part of a {self._names[-1]}")
        else:
            reading.skip(line, self._fault("\n".join(held)))
        held.clear()

    def _is_tail(self, cells: list[str]) -> bool:
        """A record that was cut short begins as any other does."""
        begins_well = all(
            shape.fullmatch(cells[at]) for at, shape in self._shapes if at < len(cells)
        )
        is_short = len(cells) < len(self._names) / 2
        return is_short and (not begins_well or (len(cells) == 1 and not cells[0].isdigit()))

    def _is_filler(self, text: str) -> bool:
        cells = (cell.strip().lower() for cell in text.split(self._delimiter))
        is_header = all(cell in ("", name) for cell, name in zip(cells, self._names, strict=False))
        return not text.strip(f"-{self._delimiter} \t") or (is_header and self._delimiter != " ")

    def _cells(self, text: str) -> list[str]:
        if self._delimiter == " ":
            return self._in_columns(text) or _TWO_WORDS.findall(text)
        # A spreadsheet quotes what holds its delimiter.
        is_quoted = '"' in text and len(self._delimiter) == 1
        if is_quoted and len(cells := split_line(text, self._delimiter)) == len(self._names):
            return cells
        cells = text.split(self._delimiter)
        return _rejoin_lists(cells) if self._delimiter == "," else cells

    def _in_columns(self, text: str) -> list[str] | None:
        """sacct pads a field to a number of bytes, and an editor to a number of characters."""
        ends = [end for _, end in self._spans[:-1]]
        cuts = list(zip([0, *ends], [*ends, None], strict=True))
        as_bytes = text.encode(errors="replace").decode("latin-1")
        for line in (as_bytes, text) if self._spans else ():
            if all(line[end : end + 1] in ("", " ") for end in ends):
                cells = [line[start:end] for start, end in cuts]
                if line is as_bytes:
                    cells = [cell.encode("latin-1").decode(errors="replace") for cell in cells]
                if self._misfit(cells) is None:
                    return cells
        return None

    def _split(self, text: str) -> Record | None:
        cells = self._cells(text)
        surplus = len(cells) - len(self._names)
        if surplus < 0:
            return None
        fitting = []
        tries = min(_MAX_REPAIRS, _MAX_REPAIRED_CELLS // len(cells) + 1)
        for owners in islice(combinations_with_replacement(self._free, surplus), tries):
            joined = list(cells)
            for at, more in Counter(owners).items():
                joined[at : at + more + 1] = [self._delimiter.join(joined[at : at + more + 1])]
            if self._misfit(joined) is None:
                fitting.append((sum(bool(joined[at]) for at, _ in self._shapes), joined))
        if not fitting:
            return None
        # An empty cell fits any shape, so a repair that leaves more of them empty explains less.
        most_filled = max(filled for filled, _ in fitting)
        readings = [
            {
                name: cell.strip()
                for name, cell in zip(self._names, joined, strict=True)
                if name in SACCT_FIELDS
            }
            for filled, joined in fitting
            if filled == most_filled
        ]
        differing = {
            name for other in readings for name in other if other[name] != readings[0][name]
        }
        return readings[0] if differing.issubset((*FREE_TEXT, "partition")) else None

    def _misfit(self, cells: list[str]) -> int | None:
        return next(
            (at for at, shape in self._shapes if not shape.fullmatch(cells[at].strip())), None
        )

    def _fault(self, text: str) -> str:
        cells = self._cells(text)
        if len(cells) == len(self._names) and (at := self._misfit(cells)) is not None:
            return f"{cells[at][:40]!r} is not a valid {self._names[at]}"
        fault = f"{len(cells)} fields where the header has {len(self._names)}"
        if self._delimiter == " ":
            fault += ", and they are not in its columns; run sacct with --parsable2"
        elif len(cells) > len(self._names):
            fault += "; a field holds the delimiter, so choose a rarer one with sacct --delimiter"
        return fault


def _rejoin_lists(cells: list[str]) -> list[str]:
    """With --delimiter=, a TRES list and a host list fall apart. A TRES list is in ABC order."""
    joined: list[str] = []
    last_key = ""
    for cell in cells:
        key = entry[1].partition(":")[0] if (entry := _TRES_ENTRY.fullmatch(cell)) else ""
        is_same_tres = bool(last_key) and (key > last_key or key == last_key == "gres/gpu")
        if is_same_tres or (joined and joined[-1].count("[") > joined[-1].count("]")):
            joined[-1] += f",{cell}"
        else:
            joined.append(cell)
        last_key = key
    return joined
