"""A migration, an import or an analysis that is stopped half way, and then run again."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from flopledger.app.analysis import redoing
from flopledger.core.facts import CUT_IMPORT
from flopledger.sql.store import Store, open_store

from samples import TEXT_SAMPLES, inspector_line, megatron
from support import T0, report, run, worked_example, write, write_events

pytestmark = [pytest.mark.embedded, pytest.mark.system]

VIEWS = ("jobs", "attempts", "ledger", "steps", "findings", "faults", "gpu_metrics", "gpu_hourly")
SACCT = TEXT_SAMPLES["sacct"]


class Killed(BaseException):
    pass


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    write_events(folder / "events.csv", worked_example())
    write(folder / "sacct.txt", SACCT)
    megatron().write(folder / "run" / "train.out")
    for rank in (0, 1):
        write(folder / "run" / f"{rank}.log", "".join(inspector_line(rank, n) for n in range(99)))
    rows = (f"{T0 + 10 * n},n9,0,500,{79 * (n > 9)}\n" for n in range(20))
    write(folder / "gpus" / "dcgm.csv", "timestamp,host,gpu,power_w,xid\n" + "".join(rows))
    return folder


def contents(store):
    with open_store(str(store)) as opened:
        rows = {view: opened.frame(f"SELECT * FROM {view}").rows() for view in VIEWS}
        rows["streams"] = opened.read_streams().drop("imported").rows()
    return {view: sorted(own, key=repr) for view, own in rows.items()}


@pytest.fixture(scope="module")
def undisturbed(files, tmp_path_factory):
    store = tmp_path_factory.mktemp("undisturbed") / "store"
    assert run("import", files, "--store", store, "--tz", "UTC").exit_code == 0
    rows = contents(store)
    assert all(rows.values())
    return rows


def stop_after(table, monkeypatch, *arguments):
    """Nothing is written on the way out, so the store is as a kill just then would leave it."""

    def insert(store, table_name, frame, insert=Store.insert):
        insert(store, table_name, frame)
        if table_name == table and len(frame):
            raise Killed

    with monkeypatch.context() as patch:
        patch.setattr(Store, "insert", insert)
        with pytest.raises(Killed):
            run("import", *arguments)


def test_kills_in_the_first_start_the_import_and_the_analysis(files, undisturbed, store):
    for pattern, nth in (
        ("CREATE TABLE", 12),
        ("CREATE.* VIEW", 5),
        ("^streams$", 1),
        ("^result_ledger$", 1),
    ):
        dying = [sys.executable, Path(__file__).with_name("dying.py"), pattern, str(nth)]
        command = [*dying, "import", files, "--store", store, "--tz", "UTC"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == -signal.SIGKILL, (pattern, done.stderr)
    assert run("import", files, "--store", store, "--tz", "UTC").exit_code == 0
    assert contents(store) == undisturbed


def test_an_import_stopped_after_each_write_and_last_with_another_zone(
    files, undisturbed, store, monkeypatch
):
    flags = files, "--store", store, "--tz"
    for table in ("stream_imports", "streams", "spans"):
        stop_after(table, monkeypatch, *flags, "Asia/Tokyo")
    for table in ("streams", "gpu_signals", "result_jobs", "result_pointers", "result_faults"):
        stop_after(table, monkeypatch, *flags, "UTC")
    assert run("import", *flags, "UTC").exit_code == 0
    assert contents(store) == undisturbed


def test_a_killed_import_hides_no_job_that_an_earlier_one_brought(store, tmp_path, monkeypatch):
    """Exports overlap, and of two equal rows one is kept, with its file's name."""
    first = write(tmp_path / "first.csv", "job,time,event,gpus\na,1780000000,start,8\n")
    run("import", first, "--store", store)
    grown = write(tmp_path / "grown.csv", first.read_text() + "a,1780000900,end,\n")
    stop_after("job_events", monkeypatch, grown, "--store", store)
    run("import", write(tmp_path / "other.txt", SACCT), "--store", store, "--price", 1)
    document = report("--store", store)
    assert {job["job_id"]: job["gpu_hours"] for job in document["jobs"]}["a"] == 2
    assert [one["path"] for one in document["inputs"] if CUT_IMPORT in one["warnings"]] == [
        str(grown)
    ]


def test_a_job_whose_analysis_fails_is_named_and_comes_with_the_next_import(
    files, undisturbed, store, monkeypatch
):
    def failing(job, *arguments, result_of=redoing.result_of):
        return 1 / 0 if job.job_id == "j" else result_of(job, *arguments)

    flags = "import", files, "--store", store, "--tz", "UTC"
    with monkeypatch.context() as patch:
        patch.setattr(redoing, "result_of", failing)
        result = run(*flags)
    assert result.exit_code == 0
    assert "the analysis of the job j failed: ZeroDivisionError" in result.stderr
    assert contents(store)["jobs"] == [row for row in undisturbed["jobs"] if row[0] != "j"]
    run(*flags)
    assert contents(store) == undisturbed
