"""The SDK's records through a real store."""

import polars as pl
from polars.testing import assert_frame_equal

from flopledger.app.analysis.analyst import Analyst
from flopledger.core.results import FINDINGS, JOBS
from flopledger.core.sdk import SDK_STEPS, SDK_TABLES
from flopledger.ingest.formats import sdk
from flopledger.ingest.otlp.committer import Committer
from flopledger.ingest.otlp.logs import read_logs
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Reading
from flopledger.ingest.source import Source
from flopledger.simulator.formats.megatron_log import MegatronLog
from flopledger.sql.expiry import expire, set_retention
from flopledger.sql.store import open_store

from live import attributes, logs_request
from sdk_records import T0_US, Launch
from support import report, write

NAME = "it's a run'); DROP TABLE jobs --%s"


def received(lines):
    marked = attributes({"flopledger.format": "sdk"})
    request = logs_request(
        [{"body": {"stringValue": line}, "attributes": marked} for line in lines]
    )
    return read_logs(request, (), None)


def test_a_file_and_a_request_give_the_same_facts(tmp_path):
    launch = Launch(8, block_steps=2).steps(range(4)).stall(40, culprit=3)
    file = write(tmp_path / "a.jsonl", launch.text() + launch.lines()[0][:-9])
    reading = Reading(Source(file), TimeReader())
    from_file, batch = sdk.read(reading), received([*launch.lines(), "{}"])
    assert (reading.records, reading.skipped, batch.rejected) == (8, 1, {"bad_sdk_record": 1})
    for table in SDK_TABLES:
        frames = from_file[table], pl.concat(batch.facts[table])
        assert_frame_equal(*(frame.drop("stream") for frame in frames), check_row_order=False)


def test_the_trainers_own_log_beside_the_sdks_folder_is_the_same_job(tmp_path):
    write(tmp_path / "flopledger-runs/gpt/a.jsonl", Launch().steps(range(1, 21)).end().text())
    for name, gpus in (("same", 4), ("other", 8)):
        log = MegatronLog(4, 20)
        log.launch(T0_US / 1e6 + 3, gpus, num_layers=gpus)
        for step in range(1, 21):
            log.step(step, T0_US / 1e6 + 10 + 1.01 * step, 1.01)
        log.write(tmp_path / f"{name}.log")
    jobs = [(job["job_id"], job["attempts"], job["steps"]) for job in report(tmp_path)["jobs"]]
    assert jobs == [("gpt", 1, 20), ("other", 1, 20)]


def test_records_that_come_late_or_twice_change_nothing_and_a_stall_is_taken_back(store):
    launch = Launch(8, run=NAME, block_steps=4)
    launch.steps(range(8), tokens=lambda rank, step: rank).stall(40, culprit=3)
    stalled = launch.lines()
    launch.own.clear()
    launch.common["serial"] = 2
    launch.steps(range(8, 12), tokens=lambda rank, step: rank).end()
    with open_store(str(store), create=True) as opened:
        committer, analyst = Committer(opened), Analyst(opened)

        def after(lines):
            committer.submit(received(lines)).result()
            assert analyst.run_pass().failed == {}
            job = opened.read_view(JOBS).select("job_id", "steps", "state").row(0)
            return job, opened.read_view(FINDINGS).select("kind", "ranks").rows()

        try:
            assert after(stalled) == ((NAME, 8, None), [("hang", [3])])
            stack = opened.frame("SELECT stack FROM trainer_ranks WHERE rank = 3").item()
            assert stack.endswith("f.read()")
            assert after(launch.lines()) == ((NAME, 12, "COMPLETED"), [])
            assert after([*stalled, *launch.lines()]) == ((NAME, 12, "COMPLETED"), [])
        finally:
            committer.close()
        assert opened.frame("SELECT round(sum(tokens)) FROM steps").item() == 12 * sum(range(8))

        old = opened.read_table(SDK_STEPS).with_columns(job=pl.lit("old"), received=1000)
        opened.insert(SDK_STEPS.name, old)
        set_retention(opened, 1)
        for day in (5, 6):
            expire(opened, day)
        left = opened.read_keys(SDK_STEPS, "job", ["old"])
        assert (len(left), left["is_timeline"].all()) == (4 * 12, True)
