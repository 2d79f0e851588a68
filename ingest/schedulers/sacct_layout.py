"""How a saved sacct table is laid out: by a delimiter, in fixed columns, or by spaces."""

import re
from dataclasses import dataclass

from flopledger.core.errors import InputError
from flopledger.ingest.schedulers.slurm_jobs import SACCT_FIELDS
from flopledger.ingest.schedulers.slurm_values import JOB_ID, STATES

_IDS = {"jobid", "jobidraw"}
_ANY_STATE = "|".join(state[:9] for state in STATES)
_RULER = re.compile(r" *-+( +-+)+ *")
_NEXT_FIELD = re.compile(rf"(?i)jobid(?:raw)?(.{{1,40}}?)(?:{'|'.join(SACCT_FIELDS)})")
_STATE_CELL = re.compile(
    rf"([^\w\s\]]{{0,40}}+\s{{0,200}}+)\b(?:{_ANY_STATE})\w*(?: by \w+|\+)?([^\w\s\[]*\s*)"
)
# squeue's and seff's tables name a job too.
_NOT_SACCT = {"sacct", "st", "time", "time_limi", "time_limit", "name"}


@dataclass(frozen=True)
class SacctLayout:
    names: tuple[str, ...]
    """In lower case."""
    delimiter: str
    """A space where columns are aligned."""
    spans: tuple[tuple[int, int], ...] = ()
    """Each fixed column's first character, and the one after its last."""

    @property
    def says_much(self) -> bool:
        """A table of memory or disk use has nothing for a ledger but the id."""
        return len({*SACCT_FIELDS} & {*self.names}) > 1


def header(line: str, next_line: str) -> SacctLayout | None:
    if "jobid" not in line.lower() or line.lstrip()[:1] in "{[" or len(line) > 20_000:
        return None
    spans = tuple(one.span() for one in re.finditer("-+", next_line))
    if _RULER.fullmatch(next_line) and len(spans) == len(words := line.lower().split()):
        names = [_uncut(word, end - at) for word, (at, end) in zip(words, spans, strict=True)]
        return SacctLayout(tuple(names), " ", spans) if not _IDS.isdisjoint(names) else None
    line = line.replace('"', "").strip(" ")
    after_id = _NEXT_FIELD.search(line)
    for found in (*re.findall(r"(?<=\w)\W+", line)[:1], *(after_id.groups() if after_id else ())):
        delimiter = found.strip(" ") or " "
        cells = line.split(None if delimiter == " " else delimiter)
        if _are_fields(names := [cell.strip().lower() for cell in cells]):
            return SacctLayout(tuple(names), delimiter)
    return None


def _uncut(title: str, width: int) -> str:
    """A column can be narrower than its title, as `TimelimitR`."""
    meant = [name for name in SACCT_FIELDS if name.startswith(title)]
    return meant[0] if len(title) == width and len(meant) == 1 else title


def _are_fields(names: list[str]) -> bool:
    return (
        all(re.fullmatch(r"\w*", name) for name in names)
        and _NOT_SACCT.isdisjoint(names)
        and not _IDS.isdisjoint(names)
        and len({*SACCT_FIELDS} & {*names}) > 1
    )


def first_header(lines: list[str]) -> tuple[int, SacctLayout] | None:
    """With its line number. A title or the command may stand above it."""
    for number, (line, next_line) in enumerate(
        zip(lines[:30], [*lines[1:31], ""], strict=False), 1
    ):
        if (layout := header(line, next_line)) and layout.says_much:
            return number, layout
    return None


def headless_delimiter(line: str) -> str | None:
    """That of a line which looks like one of sacct's records."""
    if line.lstrip()[:1] in "{[" or not (state := _STATE_CELL.search(line)):
        return "|" if re.match(rf"{JOB_ID}\|.*\bcpu=\d", line) else None
    before, after = (side.strip(" ") for side in state.groups())
    if "|" in before + after and not (before + after).strip("|"):
        delimiter = "|"
    else:
        # Empty fields beside the state repeat the delimiter.
        delimiter = re.sub(
            r"^(.+?)\1*$", r"\1", min(filter(None, (before, after)), key=len, default=" ")
        )
    if delimiter == " ":
        is_aligned = re.match(rf" *{JOB_ID}\+? +\S", line) and re.search(r" \d+:\d+", line)
        return " " if is_aligned and "  " in line else None
    cells = [cell.strip() for cell in line.split(delimiter)]
    has_id = any(re.fullmatch(JOB_ID, cell) for cell in (cells if "|" in delimiter else cells[:1]))
    has_state = any(re.fullmatch(rf"({_ANY_STATE})\w*( by \w+)?", cell) for cell in cells)
    return delimiter if has_id and has_state and delimiter not in ":=-." else None


def from_columns(columns: list[str] | None, lines: list[str]) -> SacctLayout:
    """`columns` are what sacct was given as --format, and `lines` the first of its output."""
    names = tuple(name.partition("%")[0].strip().lower() for name in columns or [])
    if _IDS.isdisjoint(names):
        raise InputError("sacct output with no header; pass its --format fields as --columns", 1)
    lines = [line for line in lines if line.strip()]
    delimiter = headless_delimiter(lines[0]) or "|"
    if delimiter == " ":
        return SacctLayout(names, " ", _between_gutters(lines, len(names)))
    # `--parsable` ends each line with the delimiter.
    has_closing = lines[0].count(delimiter) == len(names) and lines[0].endswith(delimiter)
    return SacctLayout((*names, "") if has_closing else names, delimiter)


def _between_gutters(lines: list[str], columns: int) -> tuple[tuple[int, int], ...]:
    """A gutter is blank in every line. sacct sets its fields to the right, but for the job's id."""
    filled = {at for line in lines[:500] for at, char in enumerate(line[:5000]) if char != " "}
    ends = sorted(at + 1 for at in filled if at + 1 not in filled)
    if len(ends) != columns:
        return ()
    # Later lines can hold longer values than these do.
    starts = sorted(at for at in filled if at - 1 not in filled)
    cuts = [starts[1] - 1 if columns > 1 else ends[0], *ends[1:]]
    return tuple(zip([0, *(cut + 1 for cut in cuts[:-1])], cuts, strict=True))
