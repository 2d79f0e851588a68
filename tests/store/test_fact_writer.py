import pytest

from flopledger.core.errors import StoreError
from flopledger.core.facts import COLLECTIVES, STREAMS
from flopledger.core.options import Options
from flopledger.ingest import fact_writer
from flopledger.ingest.importer import import_paths

from samples import inspector_line
from support import write


class Sink:
    def __init__(self, fails_at=None):
        self.writes, self._fails_at = [], fails_at

    def read_streams(self):
        return STREAMS.empty()

    def write_facts(self, facts, streams):
        if len(self.writes) == self._fails_at:
            raise StoreError("the disk is full")
        self.writes.append((facts[COLLECTIVES], streams))


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(fact_writer, "_BATCH_ROWS", 2)
    return [write(tmp_path / f"{seq}.log", inspector_line(0, seq)) for seq in range(5)]


def test_each_batch_is_written_with_the_streams_of_its_rows(files):
    import_paths(sink := Sink(), files, Options())
    assert [rows["seq"].to_list() for rows, _ in sink.writes] == [[0, 1], [2, 3], [4]]
    for rows, streams in sink.writes:
        assert rows["stream"].equals(streams["stream"])


@pytest.mark.parametrize("fails_at", range(3))
def test_a_write_that_fails_ends_the_import(files, fails_at):
    with pytest.raises(StoreError, match="disk is full"):
        import_paths(sink := Sink(fails_at), files, Options())
    assert len(sink.writes) == fails_at
