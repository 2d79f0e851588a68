"""What any release stored opens, whole, in this one."""

import gzip

import pytest

from flopledger.alerts import records
from flopledger.app.analysis.analyst import analyse_all
from flopledger.core.results import JOBS
from flopledger.ingest.agent.logs import Logs
from flopledger.ingest.agent.state import open_state
from flopledger.sql import schema
from flopledger.sql.store import open_store

from live import Service
from released_files import ARCHIVES, contents_of, expire_fleeting_rows, unpack
from support import event, only_job, run, steps, write_events


@pytest.fixture(params=ARCHIVES, ids=lambda archive: archive.name.partition(".")[0])
def held(request, tmp_path):
    return unpack(request.param, tmp_path)


def test_this_format_has_its_files():
    newest = f"format-{schema.format_version():03}.tar.xz"
    assert ARCHIVES[-1].name == newest, "`make released-files` writes them"


def hours_of(jobs):
    return dict(jobs.select("job_id", "gpu_hours").rows())


def test_the_store_is_whole_and_goes_on_working(held, tmp_path):
    location = str(tmp_path / "store")
    with open_store(location) as store:
        assert contents_of(store, held["tables"]) == held["contents"]
        expire_fleeting_rows(store)
        assert [v for v in held["views"] if store.frame(f"SELECT * FROM {v}").is_empty()] == []
        sample = store.frame("SELECT alert_id FROM alerts WHERE has(symptoms, 'Sample')").item()
        assert sample in {one.alert_id for one in records.read_open(store)}
        assert [one.host for one in records.read_silences(store, 0)] == ["n9"]
        stored = hours_of(store.read_view(JOBS))
        assert hours_of(analyse_all(store)[JOBS]) == pytest.approx(stored)

    events = [event("start", 0, "new", gpus=8), *steps(1, 9, 0, job="new"), event("end", 90, "new")]
    result = run("import", write_events(tmp_path / "new/events.csv", events), "--store", location)
    assert (result.exit_code, result.stderr) == (0, "")
    with open_store(location) as store:
        assert hours_of(store.read_view(JOBS)) == pytest.approx(stored | {"new": 0.2})


def test_the_backup_is_restored_whole(held, tmp_path):
    result = run("restore", tmp_path / "backup.zip", "--store", tmp_path / "restored")
    assert result.exit_code == 0, result.stderr
    with open_store(str(tmp_path / "restored")) as store:
        assert contents_of(store, held["tables"]) == held["contents"]


@pytest.mark.usefixtures("held")
def test_the_sdks_file_is_read(tmp_path):
    job = only_job(tmp_path / "sdk")
    assert (job["job_id"], job["state"], job["steps"], job["gpus"]) == ("gpt", "COMPLETED", 3, 4)


@pytest.mark.system
def test_the_agent_keeps_its_place_and_its_spool_is_taken(held, tmp_path, store):
    with (
        open_state(tmp_path / "agent") as state,
        Service(store, "--roles=receiver,analysis,sql") as service,
    ):
        assert state.load(Logs.name) == held["agent"]
        while waiting := state.oldest():
            number, request = waiting
            assert service.post(request.path, gzip.decompress(request.body)).status == 200
            state.delivered(number)
        assert service.rows("SELECT steps FROM jobs") == [{"steps": 10}]
