"""The ledger of real Slurm dumps, beside their own sums."""

import pytest

from flopledger.sql.store import open_store

from support import DATA, needs_data, run


@needs_data
def test_real_dumps_match_on_every_day(tmp_path):
    folders = [DATA / "jobs" / name for name in ("sacct", "scontrol")]
    run("import", *folders, "--store", tmp_path / "store")
    with open_store(str(tmp_path / "store")) as store:
        days = store.frame("SELECT * FROM reconciliation_daily ORDER BY day")
    assert days["slurm_gpu_hours"].sum() > 28_000
    assert days["listed_gpu_hours"].to_list() == pytest.approx(days["slurm_gpu_hours"].to_list())
    assert days["unlisted_gpu_hours"].sum() == 0
