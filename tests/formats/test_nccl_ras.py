import re

import pytest

from flopledger.core.facts import RAS_RANKS
from flopledger.ingest.formats import detect
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Reading
from flopledger.ingest.source import Source

from samples import ras_snapshot
from support import DATA, needs_data, write


def read(path):
    reading = Reading(Source(path), TimeReader())
    return detect(reading.source).read(reading)[RAS_RANKS], reading


def test_a_missing_rank_has_no_count_even_where_nccl_drops_its_comma(tmp_path):
    text = ras_snapshot(missing=[1]).replace('"nvml_dev": 1,', '"nvml_dev": 1')
    ranks, _ = read(write(tmp_path / "ras", text))
    assert ranks.select("state", "launches").rows() == [("running", 9), ("unresponsive", None)]


def test_appended_snapshots_are_read_and_a_cut_one_is_counted(tmp_path):
    later = ras_snapshot().replace("10:00:00", "10:00:30")
    ranks, reading = read(write(tmp_path / "ras", f"{ras_snapshot()}\n{later}\n{later[:200]}"))
    assert (ranks["time"].n_unique(), reading.records, reading.skipped) == (2, 2, 1)


@pytest.mark.parametrize("spelling", [r': "\1"', r": \1.0"])
def test_numbers_mean_the_same_however_they_are_spelled(tmp_path, spelling):
    plain, _ = read(write(tmp_path / "plain", ras_snapshot()))
    other, _ = read(write(tmp_path / "other", re.sub(r": (\d+)", spelling, ras_snapshot())))
    assert other.equals(plain)


@needs_data
def test_a_real_snapshot():
    ranks, _ = read(DATA / "nccl/ras/ncclras_a10g_mismatch.json")
    assert ranks["launches"].to_list() == [101, 100, 101, 101]
