"""Slurm's `sacct` as text: any fields, with any delimiter or in fixed columns, header or none."""

from collections.abc import Iterator

import polars as pl

from flopledger.core.frames import Frames
from flopledger.ingest.parsing.line_frames import numbered_lines
from flopledger.ingest.reading import Format, Reading
from flopledger.ingest.schedulers import sacct_layout, slurm_facts, slurm_jobs
from flopledger.ingest.schedulers.sacct_layout import SacctLayout
from flopledger.ingest.schedulers.sacct_records import FREE_TEXT, SHAPES, RecordSplitter
from flopledger.ingest.source import Source

_BLOCK_BYTES = 2**24


def recognises(source: Source) -> bool:
    lines = source.head_text.split("\n", 31)[:31]
    first = next((line for line in lines if line.strip()), "")
    return bool(sacct_layout.first_header(lines) or sacct_layout.headless_delimiter(first[:8192]))


def read(reading: Reading) -> Frames:
    return slurm_facts.facts_of_many(_cells(reading), reading)


def _cells(reading: Reading) -> Iterator[pl.DataFrame]:
    """The sound records as they come, and last those that needed the lines around them."""
    held: list[pl.DataFrame] = []
    ragged: dict[SacctLayout, list[tuple[int, str]]] = {}
    for layout, lines in _batches(reading):
        if not layout.says_much:
            reading.warn("a table with none of the fields that flopledger uses was left out")
            continue
        cells = _split(lines, layout)
        used = [name for name in cells.columns if name in slurm_jobs.SACCT_FIELDS]
        whole = cells.filter("is_whole").select("line", *used)
        # An id that was cut short is told from the lines around it.
        is_cut = "jobid" in used and whole["jobid"].str.ends_with("+").any()
        if held or is_cut or layout.delimiter == " ":
            held.append(whole)
        else:
            yield whole
        ragged.setdefault(layout, []).extend(
            cells.select("line", "text").filter(~cells["is_whole"]).rows()
        )
    for layout, rest in ragged.items():
        held.append(slurm_jobs.cells_of(RecordSplitter(layout).records(rest, reading)))
    cells = pl.concat([slurm_jobs.cells_of([]), *held], how="diagonal").sort("line")
    yield _with_whole_ids(cells, reading)


def _batches(reading: Reading) -> Iterator[tuple[SacctLayout, pl.DataFrame]]:
    """A file can hold the output of several commands, each under its own header."""
    head = reading.source.head_text.split("\n")
    if found := sacct_layout.first_header(head):
        header_line, layout = found
    else:
        header_line, layout = 0, sacct_layout.from_columns(reading.columns, head[:-1] or head)
    for block, following in _with_the_next_line(numbered_lines(reading.source, _BLOCK_BYTES)):
        lines = block.slice(max(header_line + 1 - block["line"][0], 0))
        texts, first = lines["text"], 0
        for at in texts.str.contains("JobID", literal=True).arg_true():
            next_text = texts[at + 1] if at + 1 < len(texts) else following
            if other := sacct_layout.header(texts[at], next_text):
                yield layout, lines[first:at]
                layout, first = other, at + 1
        yield layout, lines[first:]


def _with_the_next_line(blocks: Iterator[pl.DataFrame]) -> Iterator[tuple[pl.DataFrame, str]]:
    block = next(blocks, None)
    while block is not None:
        later = next(blocks, None)
        yield block, "" if later is None else later["text"][0]
        block = later


def _split(lines: pl.DataFrame, layout: SacctLayout) -> pl.DataFrame:
    """Each field that is used or checked, and whether the line `is_whole`: one sound record."""
    text, names, delimiter = pl.col("text"), layout.names, layout.delimiter
    wanted = {n: at for at, n in enumerate(names) if n in SHAPES or n in slurm_jobs.SACCT_FIELDS}
    if layout.spans:
        spans = [*layout.spans[:-1], (layout.spans[-1][0], 2**31)]
        cells = {
            n: text.str.slice(spans[at][0], spans[at][1] - spans[at][0]) for n, at in wanted.items()
        }
        fits = [text.str.slice(end, 1).is_in(("", " ")) for _, end in spans[:-1]]
        fits.append(text.str.len_bytes() == text.str.len_chars())
    elif delimiter == " ":
        return lines.with_columns(is_whole=False)
    else:
        lines = lines.with_columns(parts=text.str.splitn(delimiter, len(names)))
        cells = {name: pl.col("parts").struct[at] for name, at in wanted.items()}
        found = text.str.count_matches(delimiter, literal=True)
        is_last_alone = [name for name in names if name in FREE_TEXT] == [names[-1]]
        takes_surplus = is_last_alone and delimiter != ","
        fits = [found >= len(names) - 1 if takes_surplus else found == len(names) - 1]
        fits += [~text.str.contains('"', literal=True)] if delimiter in ",;\t" else []
    fits += [
        pl.col(name).str.contains(f"^(?:{SHAPES[name]})$") for name in wanted if name in SHAPES
    ]
    return lines.select(
        "line", "text", *(cell.str.strip_chars().alias(name) for name, cell in cells.items())
    ).with_columns(is_whole=pl.all_horizontal(fits).fill_null(False))


def _with_whole_ids(cells: pl.DataFrame, reading: Reading) -> pl.DataFrame:
    """In a narrow column a step can lose its dot, and two jobs the digits that tell them apart."""
    jobid = pl.col("jobid")
    if not cells["jobid"].str.ends_with("+").any():
        return cells
    is_cut = jobid.str.ends_with("+") & ~jobid.str.contains(".", literal=True)
    stem, above = jobid.str.strip_suffix("+"), pl.when(~is_cut).then(jobid).forward_fill()
    # Only allocations have these.
    if own := [n for n in ("partition", "user", "timelimit") if cells[n].replace("", None).count()]:
        is_step = pl.col(own[0]) == ""
    else:
        is_step = pl.col("jobname").is_in(("batch", "extern")) | above.str.starts_with(stem)
    is_step = (is_step | pl.col("jobidraw").str.contains(".", literal=True)).fill_null(False)
    cells = cells.with_columns(is_lost=is_cut & ~is_step, is_step=is_cut & is_step)
    lost = pl.col("is_lost") & ~jobid.str.contains("[", literal=True)
    if cells.select((lost & pl.col("jobidraw").is_null()).any()).item():
        reading.warn("job ids are cut short, and were numbered; run sacct with --parsable2")
    number = pl.col("is_lost").cum_sum().over("jobid")
    named = pl.when("is_lost").then(pl.coalesce("jobidraw", pl.format("{}#{}", jobid, number)))
    cells = cells.with_columns(jobid=pl.when(~pl.col("is_step")).then(named.otherwise(jobid)))
    owner = jobid.forward_fill().str.split(".").list.first().fill_null("unknown")
    return cells.with_columns(jobid=jobid.fill_null(owner + ".step"))


FORMAT = Format("sacct", recognises, read)
