import pytest

from flopledger.core.options import Options
from flopledger.ingest.importer import import_paths
from flopledger.sql import store as stores
from flopledger.sql.temporary import temporary_store

from samples import inspector_line
from support import T0, write


@pytest.mark.parametrize(("at_once", "queries"), [(1, 4), (1000, 1)])
def test_a_long_trace_is_read_in_stretches_with_no_record_lost_or_repeated(
    tmp_path, monkeypatch, at_once, queries
):
    monkeypatch.setattr(stores, "_TRACE_ROWS_IN_A_QUERY", at_once)
    edge = -T0 % 600 + 600
    seconds = [edge + 600 * n + off for n in range(3) for off in (-1, 0, 1)]
    text = "".join(inspector_line(0, second) for second in [0, *seconds, 9000])
    with temporary_store() as store:
        import_paths(store, [write(tmp_path / "a.log", text)], Options())
        span_us = (T0 + seconds[0]) * 10**6, (T0 + seconds[-1]) * 10**6
        rows = store.read_traces(store.read_streams()["stream"], *span_us)
        assert len(list(store._trace_cuts_us(*span_us))) + 1 == queries
    assert rows["seq"].sort().to_list() == seconds
