"""Split sacct's output into records. It escapes nothing: a field can hold `|` or a newline."""

import re
from collections.abc import Iterator
from itertools import combinations_with_replacement, islice

from flopledger.ingest.reading import Reading

JOB_ID = r"\d+(?:_\d+|_\[[^\]|]*\]?|\+\d+)?(?:\.[\w+-]+)?"
_FREE_TEXT = (
    *("submitline", "jobname", "constraints", "workdir", "comment", "admincomment"),
    *("systemcomment", "extra", "container", "stdin", "stdout", "stderr", "wckey"),
)
_TIME = r"(Unknown|None|\d[\d\s./:TZ+-]*|.*\d:\d\d.*)?"
_SHAPES = {
    name: re.compile(pattern)
    for names, pattern in (
        (("jobid", "jobidraw"), JOB_ID),
        (("state",), r"(?i:[A-Z_]+\+?( by \S+)?)?"),
        (("submit", "start", "end", "eligible"), _TIME),
        (("elapsed", "suspended", "cputime"), r"[\d:.-]*|INVALID"),
        (("elapsedraw", "nnodes", "ncpus", "alloccpus", "reqcpus", "uid", "gid"), r"[\d.,KM]*"),
        (("exitcode", "derivedexitcode"), r"(\d+:\d+)?"),
        (("alloctres", "reqtres"), r"(\S+=\S+)?"),
        (("nodelist",), r"None assigned|[\w.,\[\]-]*"),
    )
    for name in names
}
_MAX_REPAIRS = 5000
_MAX_LINES_IN_A_RECORD = 500


class RecordSplitter:
    def __init__(self, names: list[str], delimiter: str, used: frozenset[str]) -> None:
        """`used` are the fields on which two ways to repair a record must agree."""
        self._names = names
        self._delimiter = delimiter
        self._used = used
        self._free = [at for at, name in enumerate(names) if name in _FREE_TEXT]
        self._shapes = [(at, _SHAPES[name]) for at, name in enumerate(names) if name in _SHAPES]

    def records(self, reading: Reading, after_line: int) -> Iterator[tuple[int, dict[str, str]]]:
        held: list[str] = []
        first_line = 0
        for line, text in reading.source.lines():
            if line <= after_line or (not held and self._is_filler(text)):
                continue
            if held and (self._split(text) or len(held) > _MAX_LINES_IN_A_RECORD):
                reading.skip(first_line, self._fault(held))
                held = []
            if not held:
                first_line = line
            held.append(text)
            whole = "\n".join(held)
            if record := self._split(whole):
                yield first_line, record
                held = []
            elif whole.count(self._delimiter) >= len(self._names) - 1:
                reading.skip(first_line, self._fault(held))
                held = []
        if held:
            reading.skip(first_line, self._fault(held))

    def _is_filler(self, text: str) -> bool:
        cells = (cell.strip().lower() for cell in text.split(self._delimiter))
        return all(cell in ("", name) for cell, name in zip(cells, self._names, strict=False))

    def _split(self, text: str) -> dict[str, str] | None:
        cells = text.split(self._delimiter)
        surplus = len(cells) - len(self._names)
        if surplus < 0:
            return None
        fitting = []
        for owners in islice(combinations_with_replacement(self._free, surplus), _MAX_REPAIRS):
            joined = list(cells)
            for at in owners:
                joined[at : at + 2] = [self._delimiter.join(joined[at : at + 2])]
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
                if name in self._used
            }
            for filled, joined in fitting
            if filled == most_filled
        ]
        differing = {
            name for other in readings for name in other if other[name] != readings[0][name]
        }
        return readings[0] if differing.issubset(_FREE_TEXT) else None

    def _misfit(self, cells: list[str]) -> int | None:
        return next(
            (at for at, shape in self._shapes if not shape.fullmatch(cells[at].strip())), None
        )

    def _fault(self, held: list[str]) -> str:
        cells = "\n".join(held).split(self._delimiter)
        if len(cells) == len(self._names) and (at := self._misfit(cells)) is not None:
            return f"{cells[at][:40]!r} is not a valid {self._names[at]}"
        fault = f"{len(cells)} fields where the header has {len(self._names)}"
        if len(cells) > len(self._names):
            fault += "; a field holds the delimiter, so choose a rarer one with sacct --delimiter"
        return fault
