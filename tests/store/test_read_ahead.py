import sys
import time

import pytest

from flopledger.core.facts import STREAMS
from flopledger.core.options import Options
from flopledger.ingest import read_ahead
from flopledger.ingest.importer import import_paths
from flopledger.ingest.read_ahead import ReadAhead

from samples import TEXT_SAMPLES, inspector_line
from support import write


class Sink:
    def read_streams(self):
        return STREAMS.empty()

    def write_facts(self, facts, streams):
        self.rows = {table: frame.rows() for table, frame in facts.items()}
        self.rows[STREAMS] = streams.drop("imported").rows()


@pytest.fixture
def files(tmp_path):
    texts = [
        inspector_line(0, 0),
        TEXT_SAMPLES["profiler_trace"],
        inspector_line(0, 1) + inspector_line(0, 2) + "torn\n",
        TEXT_SAMPLES["megatron"],
        TEXT_SAMPLES["profiler_trace"][:-40],
        *(inspector_line(1, seq) for seq in range(8)),
    ]
    return [write(tmp_path / f"{at:02}.log", text) for at, text in enumerate(texts)]


def imported(files):
    return import_paths(sink := Sink(), files, Options(tz="UTC")), sink.rows


def imported_with_help(files, monkeypatch):
    """Also, the files that were read ahead. The importer waits for the helper's first claim."""
    take, ahead = ReadAhead.take, []

    def take_late(self, path, read):
        ((_, feeder),) = self._helpers
        while feeder.is_alive() and not self._unclaimed:
            time.sleep(0.01)
        if taken := take(self, path, read):
            ahead.append(path)
        return taken

    monkeypatch.setattr(read_ahead, "HELPER_BYTES", 1)
    monkeypatch.setattr(read_ahead, "LOT_BYTES", sum(file.stat().st_size for file in files[:5]))
    monkeypatch.setattr(read_ahead, "spare_cores", lambda: 1)
    monkeypatch.setattr(ReadAhead, "take", take_late)
    return imported(files), ahead


def test_a_helper_reads_what_the_importer_would(files, monkeypatch):
    plain = imported(files)
    helped, ahead = imported_with_help(files, monkeypatch)
    assert helped == plain
    assert ahead[:3] == list(map(str, files[:3]))
    assert [bool(one.error) for one in plain[0][:5]] == [False] * 4 + [True]
    assert plain[0][2].skipped == 1


@pytest.mark.parametrize(
    "program",
    ["", "import os, pickle; os.write(1, pickle.dumps({})); os.read(0, 1)"],
    ids=["at its start", "with work in hand"],
)
def test_nothing_is_lost_when_a_helper_dies(files, monkeypatch, program):
    plain = imported(files)
    monkeypatch.setattr(read_ahead, "_COMMAND", (sys.executable, "-c", program))
    helped, ahead = imported_with_help(files, monkeypatch)
    assert helped == plain
    assert str(files[0]) not in ahead
