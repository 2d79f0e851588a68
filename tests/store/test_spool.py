"""A large file's facts wait on disk, and the store gets what it would have got at once."""

import tempfile
from pathlib import Path

import polars as pl
import pytest

from flopledger.app import reporting
from flopledger.core.errors import StoreError
from flopledger.core.facts import ALLOCATIONS, COLLECTIVES, CUT_IMPORT, GPU_SAMPLES
from flopledger.core.options import Options
from flopledger.core.place_facts import PLACE_FACTS
from flopledger.ingest import rank_files, spool
from flopledger.ingest.formats import detect, inspector, sacct
from flopledger.ingest.importer import import_paths
from flopledger.ingest.parsed import parse
from flopledger.ingest.parsing import gpu_samples
from flopledger.ingest.schedulers import slurm_facts
from flopledger.ingest.source import Source

from samples import inspector_line
from support import T0, write

TIMES = "2026-05-01T10:00:00|2026-05-01T12:00:00"
HEADER = "JobID|State|Start|End|AllocTRES\n"
RECORDS = "".join(inspector_line(0, seq) for seq in range(13))
# The step that tells why job 0 failed comes last, and so does the only sign of a GPU.
JOBS = "".join(f"{n}|FAILED|{TIMES}|cpu=1\n" for n in range(12))
LATE_NEWS = f"12|FAILED|{TIMES}|gres/gpu=1\n0.0|OUT_OF_MEMORY|{TIMES}|\n77.0|FAILED|||\n"


@pytest.fixture
def store():
    with reporting.temporary_store() as opened:
        yield opened


def in_pieces(monkeypatch):
    monkeypatch.setattr(spool, "PIECE_ROWS", 4)
    monkeypatch.setattr(slurm_facts, "_ROWS_IN_A_BATCH", 2)
    monkeypatch.setattr(sacct, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(inspector, "_BLOCK_BYTES", 100)


def stored(store, path, table):
    """The outcome and the rows, which are then forgotten."""
    (outcome,) = import_paths(store, [path], Options(tz="UTC"))
    rows = store.read_table(table).sort(pl.all())
    if not outcome.error:
        store.forget_streams(store.read_streams()["stream"])
    return outcome, rows


@pytest.mark.parametrize(
    ("text", "table"),
    [
        (HEADER + JOBS + LATE_NEWS, ALLOCATIONS),
        (HEADER + JOBS, ALLOCATIONS),
        (RECORDS, COLLECTIVES),
    ],
    ids=["sacct", "sacct without GPUs", "inspector"],
)
def test_pieces_give_the_same_facts(store, tmp_path, monkeypatch, text, table):
    path, sizes, insert = write(tmp_path / "saved", text), [], store.insert
    outcome, whole = stored(store, path, table)

    def counting(name, frame):
        sizes.extend([len(frame)] * (name == table.name))
        insert(name, frame)

    in_pieces(monkeypatch)
    monkeypatch.setattr(store, "insert", counting)
    again, pieces = stored(store, path, table)
    assert (again, pieces.rows()) == (outcome, whole.rows())
    assert sum(sizes) == len(whole) >= 12
    assert max(sizes) <= 6


def gpu_series():
    """One series after another. Only its first values show each host's unit, and one is wrong."""
    rows = ["timestamp,Hostname,gpu,namespace,pod,metric_name,value"]
    for host, first in (("n1", 0.5), ("n2", 50)):
        for name in (
            "DCGM_FI_PROF_SM_ACTIVE",
            "DCGM_FI_DEV_GPU_UTIL_RATIO",
            "DCGM_FI_DEV_GPU_TEMP",
        ):
            values = [first, *[1] * 10, -5]
            for pod in ("a", "b"):
                rows += [f"{T0 + s},{host},0,ml,{pod},{name},{v}" for s, v in enumerate(values)]
    return "\n".join(rows) + "\n"


def test_a_gpu_series_in_stretches_gives_the_same_facts(tmp_path, monkeypatch):
    def parsed():
        source = Source(write(tmp_path / "saved.csv", gpu_series()))
        found = parse(source, detect(source), Options())
        pieces = list(found.overflow.get(GPU_SAMPLES, ()))
        samples = map(GPU_SAMPLES.conform, [*pieces, found.frames[GPU_SAMPLES]])
        frames = {**found.frames, GPU_SAMPLES: pl.concat(samples)}
        return {table: f.sort(pl.all()).to_dicts() for table, f in frames.items()}, found, pieces

    whole, at_once, _ = parsed()
    monkeypatch.setattr(spool, "PIECE_ROWS", 5)
    for name, size in (
        ("_CHUNK_READINGS", 7),
        ("_STRETCH_READINGS", 20),
        ("_READINGS_TO_A_TIME", 2),
    ):
        monkeypatch.setattr(gpu_samples, name, size)
    cut, by_stretch, pieces = parsed()
    assert (cut, by_stretch.tally) == (whole, at_once.tally)
    assert len(pieces) >= 3
    assert {row["util"] for row in whole[GPU_SAMPLES]} == {0.5, 1, 0.01, None}
    assert (len(whole[PLACE_FACTS]), len(at_once.tally["warnings"])) == (6, 3)


def test_a_helper_hands_over_all_the_pieces(tmp_path, monkeypatch):
    path = str(write(tmp_path / "saved", RECORDS))
    in_pieces(monkeypatch)
    _, parsed = rank_files.unpacked(rank_files.read_packed([path], Options())[path])
    parts = [*parsed.overflow[COLLECTIVES], parsed.frames[COLLECTIVES]]
    assert [part["seq"].to_list() for part in parts] == [
        [0, 1, 2, 3],
        [4, 5, 6, 7],
        [8, 9, 10, 11],
        [12],
    ]


def test_a_file_that_fails_after_its_first_pieces_writes_none(store, tmp_path, monkeypatch):
    in_pieces(monkeypatch)
    outcome, _ = stored(store, write(tmp_path / "saved", RECORDS + "torn\n" * 20), COLLECTIVES)
    assert "are unreadable" in outcome.error
    assert store.frame("SELECT count() FROM collectives").item() == 0


def test_an_import_cut_between_pieces_is_shown_and_then_mended(store, tmp_path, monkeypatch):
    path, insert, written = write(tmp_path / "saved", RECORDS), store.insert, []

    def failing(name, frame):
        written.append(name)
        if written.count(COLLECTIVES.name) == 2 and name == COLLECTIVES.name:
            raise StoreError("cut")
        insert(name, frame)

    in_pieces(monkeypatch)
    monkeypatch.setattr(store, "insert", failing)
    with pytest.raises(StoreError):
        import_paths(store, [path], Options())
    assert store.read_table(COLLECTIVES).is_empty()
    store.settle_imports()
    assert store.read_streams()["warnings"].to_list() == [[CUT_IMPORT]]
    assert len(store.read_table(COLLECTIVES)) == 4
    import_paths(store, [path], Options())
    assert len(store.read_table(COLLECTIVES)) == 13


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is full")
def test_a_full_temporary_folder_is_named(store, tmp_path, monkeypatch):
    in_pieces(monkeypatch)
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
    outcome, _ = stored(store, write(tmp_path / "saved", RECORDS), COLLECTIVES)
    assert f"{tempfile.gettempdir()} while it is read: No space left" in outcome.error
