"""What every reader must do."""

import csv
import gzip
import io
import lzma
import random
import re
from datetime import UTC, datetime

import polars.selectors as cs
import pytest
from reading_support import assert_same_facts, read

from flopledger.core.errors import InputError
from flopledger.core.facts import FACT_TABLES, LOG_FACTS
from flopledger.ingest.formats import FORMATS, line_formats
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.source import zstd

from samples import SAMPLES, TEXT_SAMPLES
from support import run, write

each_sample = pytest.mark.parametrize(("name", "data"), SAMPLES, ids=[name for name, _ in SAMPLES])


def test_every_format_has_a_sample():
    assert {found.name for found in FORMATS} == {name for name, _ in SAMPLES}


@each_sample
def test_is_detected_from_content_and_gives_facts(tmp_path, name, data):
    found, reading, frames = read(tmp_path, data)
    assert found == name
    assert (reading.skipped, reading.warnings()) == (0, [])
    assert reading.records > 0
    assert set(frames) <= set(FACT_TABLES)
    assert all(not frame.is_empty() for frame in frames.values())


@each_sample
@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress, lzma.compress])
def test_compression_is_transparent(tmp_path, name, data, compress):
    assert_same_facts(read(tmp_path, compress(data))[2], read(tmp_path, data)[2])


SAVED = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-le"),
    "empty rows": lambda text: ("\n" + text.replace("\n", "\n\n") + "\n \n").encode(),
    "colour": lambda text: re.sub(r".+", "\x1b[32m\\g<0>\x1b[0m", text).encode(),
    "title": lambda text: f"Our run of May\n\n{text}".encode(),
    "prompt": lambda text: f"ann@login1:~$ cat out\n{text.rstrip()}\nann@login1:~$ ".encode(),
    "code fence": lambda text: f"```\n{text.rstrip()}\n```\n".encode(),
}
each_text = pytest.mark.parametrize("name", TEXT_SAMPLES)


@each_text
def test_how_text_was_saved_does_not_matter(tmp_path, name, subtests):
    text = TEXT_SAMPLES[name]
    clean = read(tmp_path, text.encode())[2]
    for how, save in SAVED.items():
        with subtests.test(how):
            assert_same_facts(read(tmp_path, save(text))[2], clean)


@each_text
def test_latin_1_is_read_as_its_letters(tmp_path, name):
    text = "Résumé\n" + re.sub(r"\b(n1|u1|east|llama|train)\b", r"\1é", TEXT_SAMPLES[name])
    assert_same_facts(read(tmp_path, text.encode("latin-1"))[2], read(tmp_path, text.encode())[2])


def figures(frames):
    return {
        (table.name, column.name, value)
        for table, frame in frames.items()
        for column in frame.select(cs.numeric(), cs.temporal()).drop("page", strict=False)
        for value in column.drop_nulls()
    }


@each_text
def test_a_last_line_cut_short_makes_up_no_figure(tmp_path, name):
    text = TEXT_SAMPLES[name]
    above, _, last = text.rstrip().rpartition("\n")
    cut = f"{above}\n{last[: len(last) // 3]}".lstrip().encode()
    # A document is of no use in part, and a price must not go missing.
    if not above or above.startswith("{\n") or name in ("bytedance_meta", "contract_table"):
        with pytest.raises(InputError):
            read(tmp_path, cut)
        return
    found, whole, shorter = (
        figures(read(tmp_path, data)[2]) for data in (cut, text.encode(), f"{above}\n".encode())
    )
    assert found <= whole | shorter
    assert len(found) >= len(shorter) > 0


TABLES = ("contract_table", "dcgm_table", "event_table", "grafana_csv", "inventory", "nvidia_smi")


def rows_of(name):
    """With figures of three decimals, which a comma makes ambiguous, and with dates."""
    delimiter = "|" if name == "sacct" else ","
    text = re.sub(r"(\d\.\d\d?)(?=\n| W)", lambda m: f"{float(m[1]):.3f}", TEXT_SAMPLES[name])
    text = re.sub(
        r"\b178\d{7}\b", lambda m: f"{datetime.fromtimestamp(int(m[0]), UTC):%F %T}", text
    )
    return list(csv.reader(text.splitlines(), delimiter=delimiter, skipinitialspace=True))


def saved(rows, delimiter=",", cell=str):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([rows[0], *(map(cell, r) for r in rows[1:])])
    return out.getvalue().encode()


def dates_as(spelling):
    def respell(match):
        clock = match[4] and f" {match[4]}"
        return f"{datetime(*map(int, match.group(1, 2, 3)), tzinfo=UTC):{spelling}}{clock or ''}"

    return lambda cell: re.sub(r"(\d{4})[-/](\d\d)[-/](\d\d)(?:[T ](.+))?", respell, cell)


def capitals(title):
    name, brace, labels = title.partition("{")
    return name.upper() + brace + labels


def with_decimal_comma(cell):
    return re.sub(r"^(\d+)\.(\d+)", r"\1,\2", cell)


EXPORTED = {
    "semicolons and decimal commas": lambda rows: saved(rows, ";", with_decimal_comma),
    "tabs": lambda rows: saved(rows, "\t"),
    "capitals": lambda rows: saved([[capitals(cell) for cell in rows[0]], *rows[1:]]),
    "small letters": lambda rows: saved([[cell.lower() for cell in rows[0]], *rows[1:]]),
    "repeated header": lambda rows: saved([*rows[:2], rows[0], *rows[2:]]),
    "empty cells": lambda rows: saved([*rows[:2], [""] * len(rows[0]), *rows[2:]]),
    "dates with dots": lambda rows: saved(rows, ";", dates_as("%d.%m.%Y")),
    "named months": lambda rows: saved(rows, "\t", dates_as("%d %b %Y")),
}
each_table = pytest.mark.parametrize("name", [*TABLES, "sacct"])


@each_table
def test_how_a_table_was_exported_does_not_matter(tmp_path, name, subtests):
    rows = rows_of(name)
    clean = read(tmp_path, saved(rows))[2]
    for how, save in EXPORTED.items():
        with subtests.test(how):
            found, reading, frames = read(tmp_path, save(rows))
            assert (found, reading.warnings()) == (name, [])
            assert_same_facts(frames, clean)


@pytest.mark.parametrize("name", sorted({*TABLES, "sacct"} - {"inventory"}))
@pytest.mark.parametrize(("order", "spelling"), [("dmy", "%d/%m/%Y"), ("mdy", "%m/%d/%Y")])
def test_a_date_that_could_be_two_days_names_the_flag_that_settles_it(
    tmp_path, name, order, spelling
):
    def on_day(day):
        rows = rows_of(name)
        rows[-1] = [re.sub(r"(?<=2026[-/]05[-/])\d\d", day, cell) for cell in rows[-1]]
        rows = [[cell.replace("-05-28", "-05-01") for cell in row] for row in rows]
        return saved(rows, cell=dates_as(spelling)), read(tmp_path, saved(rows))[2]

    data, clean = on_day("12")
    with pytest.raises(InputError, match="--date-order"):
        read(tmp_path, data)
    assert_same_facts(read(tmp_path, data, date_order=order)[2], clean)
    data, clean = on_day("13")  # in the last row, and no month
    assert_same_facts(read(tmp_path, data)[2], clean)


@pytest.mark.system
def test_the_flags_settle_a_table_that_was_imported_without_them(tmp_path, store):
    rows = ["job\ttime\tevent\tgpus\tstep\tduration_s", "a\t2026-05-01 00:00\tstart\t1\t\t"]
    rows += ["a\t2026-05-01 00:01\tstep\t\t1\t2", "a\t01/05/2026 01:00\tstep\t\t2\t1,500"]
    path = write(tmp_path / "events.tsv", "\n".join(rows))
    assert "--date-order" in run("import", path, "--store", store).stderr
    assert "--decimal-mark" in run("import", path, "--store", store, "--date-order=dmy").stderr
    for mark, seconds in (("comma", "1.5"), ("point", "1500")):
        run("import", path, "--store", store, "--decimal-mark", mark)
        query = "SELECT duration_s FROM job_events WHERE step = 2"
        assert run("sql", query, "--format", "TSV", "--store", store).stdout.split() == [seconds]


def write_each_sample(folder, save):
    for n, (_, data) in enumerate(SAMPLES):
        (folder / str(n)).mkdir()
        (folder / str(n) / "file_1").write_bytes(save(data))


def test_a_cut_short_gzip_is_refused_and_stores_nothing(tmp_path, store):
    write_each_sample(tmp_path, lambda data: gzip.compress(data)[:-12])
    result = run("import", tmp_path, "--store", store)
    assert result.exit_code == 1
    assert result.stderr.count("file_1: the compressed data is damaged") == len(SAMPLES)
    counts = " + ".join(f"(SELECT count() FROM {table.name})" for table in FACT_TABLES)
    assert run("sql", f"SELECT {counts}", "--format", "TSV", "--store", store).stdout == "0\n"


def test_importing_twice_changes_nothing(tmp_path, store):
    write_each_sample(tmp_path, lambda data: data)
    tables = [*(table.name for table in FACT_TABLES), "streams", "jobs", "ledger", "steps"]
    query = "SELECT " + ", ".join(
        f"(SELECT sum(cityHash64(toString(tuple(*)))) FROM {t})" for t in tables
    )
    states = []
    for _ in range(2):
        result = run("import", tmp_path, "--store", store)
        assert (result.exit_code, "not read" in result.output, "failed" in result.output) == (
            0,
            False,
            False,
        )
        states.append(run("sql", query, "--store", store).stdout)
    assert states[0] == states[1] != ""


@pytest.mark.parametrize("found", line_formats(), ids=lambda found: found.name)
def test_log_parsers_keep_no_state(tmp_path, found):
    text = TEXT_SAMPLES[found.name]
    lines = list(enumerate(text.splitlines(), 1))
    random.Random(1).shuffle(lines)
    apart = [f | {"line": n} for n, line in lines for f in found.parse_line(line, TimeReader())]
    assert_same_facts({LOG_FACTS: LOG_FACTS.from_rows(apart)}, read(tmp_path, text.encode())[2])
