"""What every reader must do."""

import gzip
import lzma
import random
from contextlib import suppress

import pytest
from polars.testing import assert_frame_equal

from flopledger.core.errors import InputError
from flopledger.core.facts import FACT_TABLES, LOG_FACTS
from flopledger.ingest.formats import FORMATS, detect, line_formats
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Reading
from flopledger.ingest.source import Source, zstd

from samples import SAMPLES, TEXT_SAMPLES
from support import run

each_sample = pytest.mark.parametrize(("name", "data"), SAMPLES, ids=[name for name, _ in SAMPLES])


def read(folder, data):
    path = folder / "misleading.csv_1"
    path.write_bytes(data)
    source = Source(path)
    found = detect(source)
    reading = Reading(source, TimeReader())
    frames = {table: table.conform(frame) for table, frame in found.read(reading).items()}
    return found.name, reading, frames


def assert_same_facts(one, other):
    assert one.keys() == other.keys()
    for table in one:
        # An undated page is told from others by its bytes.
        frames = [facts[table].drop("page", strict=False) for facts in (one, other)]
        assert_frame_equal(*frames, check_row_order=False)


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


@pytest.mark.parametrize("name", TEXT_SAMPLES)
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.encode("utf-16-le"),
        lambda text: (text + "\n\n").encode(),
        lambda text: "".join(f"\x1b[32m{line}\x1b[0m\n" for line in text.splitlines()).encode(),
    ],
    ids=["crlf", "bom", "utf-16", "utf-16-no-mark", "blank-lines", "colour"],
)
def test_how_text_was_saved_does_not_matter(tmp_path, name, save):
    text = TEXT_SAMPLES[name]
    assert_same_facts(read(tmp_path, save(text))[2], read(tmp_path, text.encode())[2])


@pytest.mark.system
@each_sample
def test_damage_gives_facts_or_an_input_error_and_nothing_else(tmp_path, name, data):
    chance = random.Random(name)
    outcomes = set()
    for _ in range(150):
        damaged = bytearray(data[: chance.randrange(len(data))] if chance.random() < 0.3 else data)
        for _ in range(chance.randrange(4) if damaged else 0):
            at = chance.randrange(len(damaged))
            damaged[at : at + chance.randrange(3)] = chance.choice(
                [b"", b"-", b"9" * 25, b'"', b",", b"|", b"\n", b"\xff", b"null", b"[]", b"e999"]
            )
        with suppress(InputError):
            outcomes.add(read(tmp_path, bytes(damaged))[0])
    assert name in outcomes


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
