"""A GPU fault and the hang that it sets off are one loss."""

import pytest

from flopledger.dashboards.sections.findings import findings_of, findings_table
from flopledger.dashboards.views import Views
from flopledger.sql.store import open_store

from health_samples import xid
from page_text import text_of
from support import event, run, steps, write, write_events
from trace_samples import init_line

TIMEOUT = (
    "[rank{0}]:[E528 10:00:00.1 ProcessGroupNCCL.cpp:632] [Rank {0}] Watchdog caught collective "
    "operation timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE, NumelIn=8, NumelOut=8, "
    "Timeout(ms)=600000) ran for 600000 milliseconds before timing out.\n"
)


def test_a_fault_and_its_hang_are_priced_once(store, tmp_path):
    named = {"job": "4711"}
    events = [
        event("start", 0, gpus=4, hosts="n1", **named),
        *steps(1, 30, 0, **named),
        event("checkpoint", 300, step=30, duration_s=0, **named),
        event("end", 900, state="FAILED", **named),
    ]
    write_events(tmp_path / "events.csv", events)
    write(tmp_path / "kern.log", xid(303, 79, "n1"))
    lines = [*map(init_line, range(4)), *map(TIMEOUT.format, (0, 1, 3))]
    write(tmp_path / "slurm-4711.err", "".join(lines))
    assert run("import", tmp_path, "--store", store).exit_code == 0
    with open_store(str(store)) as opened:
        found = opened.frame("SELECT kind, hosts, cost_gpu_hours FROM findings ORDER BY 1").rows()
        blamed = opened.frame("SELECT sum(blamed_gpu_hours) FROM nodes").item()
        views = Views(opened)
        table = text_of([findings_table(views, findings_of(views, "4711"), "", jobs=False)])
    assert "in its fault" in table
    stall = pytest.approx(4 * 600 / 3600)
    assert found == [("gpu_fault", ["n1"], stall), ("hang", ["n1"], None)]
    assert blamed == stall
