"""A long history is reviewed beside the passes, and gives what a pass itself would."""

import threading
import time

import pytest
from polars.testing import assert_frame_equal

from flopledger.app.analysis import reviewing
from flopledger.app.analysis.analyst import Analyst, analyse_all
from flopledger.core.errors import StoreError
from flopledger.core.health import RELIABILITY
from flopledger.core.options import Options
from flopledger.dashboards.sections import capacity as capacity_section
from flopledger.dashboards.views import Views
from flopledger.dashboards.window import Window
from flopledger.ingest.importer import import_paths
from flopledger.sql import capacity
from flopledger.sql.connection import another_client
from flopledger.sql.store import Store, open_store

from support import event, write, write_events

CONTRACT = "cluster,start,end,gpus,price\nc,2026-04-01,2026-07-01,256,2\n"
LEMONS = "SELECT hosts FROM findings WHERE kind = 'lemon_node'"


def jobs():
    for number in range(96):
        host, start_s = f"n{number % 12}", number * 4000
        state = "NODE_FAIL" if host == "n5" else "COMPLETED"
        yield event("start", start_s, job=str(number), gpus=8, hosts=host, cluster="c")
        yield event("end", start_s + 3000, job=str(number), state=state)


def test_passes_go_on_while_the_history_is_reviewed(store, tmp_path, monkeypatch):
    monkeypatch.setattr(reviewing, "LONG_HISTORY_JOBS", 50)
    monkeypatch.setattr(reviewing, "_RETRY_S", 0)
    may_end, whole_history, calls = threading.Event(), reviewing.whole_history, []

    def held_up(parts):
        calls.append(may_end.wait(60))
        if len(calls) == 1:
            raise StoreError("away")
        return whole_history(parts)

    def pass_until(is_done):
        deadline_s = time.monotonic() + 60
        while not is_done() and time.monotonic() < deadline_s:
            assert analyst.run_pass().failed == {}

    def page():
        blocks = capacity_section.capacity(Views(opened), Window())
        return "".join(block for block in blocks if isinstance(block, str))

    monkeypatch.setattr(reviewing, "whole_history", held_up)
    write_events(tmp_path / "in" / "events.csv", list(jobs()))
    write(tmp_path / "in" / "contracts.csv", CONTRACT)
    with open_store(str(store), create=True) as opened:
        import_paths(opened, [tmp_path / "in"], Options())
        analyst, reviewer = Analyst(opened), reviewing.Reviewer(Store(another_client(str(store))))
        analyst.review_with(reviewer)
        try:
            assert len(analyst.run_pass().redone) == 96
            assert opened.frame(LEMONS).is_empty()
            may_end.set()
            with pytest.raises(StoreError, match="away"):
                pass_until(lambda: False)
            pass_until(lambda: len(opened.frame(LEMONS)))
        finally:
            may_end.set()
            reviewer.close()
        assert opened.frame(LEMONS).rows() == [(["n5"],)]
        assert_frame_equal(opened.read_view(RELIABILITY), analyse_all(opened)[RELIABILITY])
        assert len(calls) == 2

        from_the_copy, taken = page(), capacity.find_capacity(opened).taken
        opened.command("TRUNCATE TABLE capacity_snapshots")
        note = f'<p class="fl-note">Paid hours are as of {taken:%H:%M} UTC.</p>'
        assert from_the_copy.count(note) == 2
        assert from_the_copy.replace(note, "") == page()
