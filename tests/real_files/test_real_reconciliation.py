"""The ledger of real Slurm dumps, beside their own sums."""

import pytest

from flopledger.sql.store import open_store

from support import DATA, needs_data, run


@needs_data
def test_real_dumps_match_on_every_day(tmp_path):
    folders = [DATA / "jobs" / name for name in ("sacct", "sacct-json", "scontrol")]
    run("import", *folders, "--store", tmp_path / "store")
    with open_store(str(tmp_path / "store")) as store:
        days = store.frame("SELECT * FROM reconciliation_daily ORDER BY day")
        runaways = store.frame("SELECT * FROM jobs WHERE toString(notes) LIKE '%%runaway%%'")
    billed = days["slurm_gpu_hours"] - days["runaway_gpu_hours"]
    assert billed.sum() > 28_000
    assert days["listed_gpu_hours"].to_list() == pytest.approx(billed.to_list(), abs=1e-6)
    assert days["unlisted_gpu_hours"].sum() == 0
    # One job of two GPUs, which Slurm shows RUNNING for over three years.
    assert runaways["gpus"].to_list() == [2]
    assert days["runaway_gpu_hours"].max() == 48
