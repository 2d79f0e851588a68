import gzip
import json
import random

import pytest

from flopledger.app import progress
from flopledger.simulator import example

from samples import CONFIG, TEXT_SAMPLES, megatron
from support import (
    blamed,
    event,
    only_job,
    per_gpu,
    report,
    run,
    worked_example,
    write,
    write_events,
)

CONTRACT = {
    "inputs": "path format records skipped warnings",
    "gpus": "uuid host index model samples util tensor_active power_w sm_clock_mhz xids",
    "jobs": "job_id state gpus gpu_model gpu_hours cost attempts steps repeated_steps "
    "median_step_s tokens_per_s flops_per_token tflops_per_gpu peak_tflops precision mfu "
    "mfu_source effective_mfu goodput goodput_source runtime_goodput scheduling_goodput ettr "
    "coverage ledger time_to_train_s ranks collectives slowdown findings notes",
    "findings": "kind ranks hosts gpus start end confidence cost_gpu_hours summary evidence action",
}


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return folder, example.write_example(folder)


def test_the_demo_finds_what_was_planted(demo):
    folder, truth = demo
    job = only_job(folder)
    assert (job["job_id"], job["attempts"]) == (example.JOB_ID, 2)
    assert job["repeated_steps"] == truth.repeated_steps
    assert blamed(job, "slow_rank") == [example.SLOW_RANK]
    assert blamed(job, "hang") == [example.CRASHED_RANK]
    hosts = {finding["kind"]: finding["hosts"] for finding in job["findings"] if finding["hosts"]}
    assert hosts == {incident.kind: incident.hosts for incident in truth.incidents}
    ledger, true = per_gpu(job), per_gpu(vars(truth))
    assert ledger["straggler"] == pytest.approx(true["straggler"], rel=0.15)
    for entries in ledger, true:
        entries["steps"] = entries.pop("productive") + entries.pop("straggler")
    assert ledger == pytest.approx(true, abs=1)


def test_the_text_leads_with_the_verdict_and_fits_a_screen(demo, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    lines = run("report", demo[0], "--tz", "UTC").stdout.splitlines()
    labels = [line[:11].strip() for line in lines if line[:1].strip()]
    assert labels[:6] == ["Job", "Verdict", "Losses", "Charged to", "Next step", "Ledger"]
    assert labels[-1] == "Would help"
    assert "dense BF16 peak of 989" in " ".join(lines)
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 100


def test_json_has_the_contracts_keys_and_the_store_gives_the_same(demo, tmp_path, store):
    inputs = demo[0], write(tmp_path / "page", TEXT_SAMPLES["dcgm_exporter"])
    document = report(*inputs, "--price", "2")
    found = document | {"findings": document["jobs"][0]["findings"]}
    for part, keys in CONTRACT.items():
        assert set(keys.split()) <= set(found[part][0]), part
    run("import", *inputs, "--price", "2", "--store", store)
    stored = report("--store", store)
    assert (stored["jobs"], stored["gpus"]) == (document["jobs"], document["gpus"])


def test_unreadable_files_are_named_and_the_rest_reported(tmp_path):
    write_events(tmp_path / "good.csv", worked_example())
    (tmp_path / "noise.bin").write_bytes(random.Random(0).randbytes(5000))
    write(tmp_path / "empty.log", "")
    write(tmp_path / "bad.csv", "job,time,event\nx,yesterday,start\n")
    result = run("report", "--json", tmp_path, tmp_path / "absent")
    assert result.exit_code == 0
    assert [job["job_id"] for job in json.loads(result.stdout)["jobs"]] == ["j"]
    for message in (
        "noise.bin: binary data in no format",
        "empty.log: the file is empty",
        "bad.csv: line 2: 'yesterday' is not a time",
        "absent: No such file",
    ):
        assert message in result.stderr


def test_a_bad_row_is_named_with_its_line(tmp_path):
    events = [*worked_example()[:5], event("step", 500, step=4, duration_s=-3), event("nap", 9)]
    (read,) = report(write_events(tmp_path / "e.csv", events))["inputs"]
    assert (read["records"], read["skipped"]) == (5, 2)
    assert read["warnings"][0].startswith("skipped line 7: duration_s is -3")
    assert read["warnings"][1].startswith("skipped line 8: the event 'nap'")


@pytest.mark.parametrize(
    "text", ["just words\n", TEXT_SAMPLES["mlperf_system"], TEXT_SAMPLES["job_stderr"]]
)
def test_nothing_to_report_is_exit_1(tmp_path, text):
    result = run("report", write(tmp_path / "file", text))
    assert (result.exit_code, result.stdout) == (1, "")


@pytest.mark.parametrize(
    "flags", [("--tz", "Mars"), ("--gpus", "0"), ("--price", "nan"), ("--model", "gpt9"), ("--x",)]
)
def test_a_wrong_call_is_exit_2(tmp_path, flags):
    result = run("report", tmp_path, *flags)
    assert result.exit_code == 2
    assert flags[0] in result.stderr


def test_standard_input_may_be_gzipped():
    result = run("report", "--json", "-", stdin=gzip.compress(TEXT_SAMPLES["megatron"].encode()))
    assert [(j["job_id"], j["steps"]) for j in json.loads(result.stdout)["jobs"]] == [("stdin", 10)]


def test_a_jobs_name_stays_text(tmp_path, store):
    name = "x'); DROP TABLE jobs;--\x1b[2J\nVerdict    fine {a:String} %s"
    events = [one | {"job": name} for one in worked_example()]
    run("import", write_events(tmp_path / "e.jsonl", events), "--store", store)
    assert only_job("--store", store, "--job", name)["job_id"] == name
    text = run("report", "--store", store).stdout
    assert "\x1b" not in text
    assert text.count("\nVerdict") == 1


def test_flags_stay_with_an_import_but_not_with_a_report(tmp_path, store):
    log, config = (
        megatron().write(tmp_path / "log"),
        write(tmp_path / "m" / "config.json", json.dumps(CONFIG)),
    )
    run("import", log, "--gpu", "H100", "--model", config.parent, "--store", store)
    config.unlink()
    assert "1 already there" in run("import", log, "--store", store).stdout
    assert only_job("--store", store, "--gpu", "B200")["peak_tflops"] == 2250
    job = only_job("--store", store)
    assert (job["peak_tflops"], job["model"]) == (989, "llama")


def test_many_jobs_are_a_table_and_all_shows_each(tmp_path):
    path = write(tmp_path / "acct", TEXT_SAMPLES["sacct"])
    text = run("report", path).stdout
    assert text.startswith("4 jobs, 32.0 GPU-hours")
    assert (text.count("Verdict"), run("report", path, "--all").stdout.count("Verdict")) == (1, 4)


def test_a_long_import_shows_progress_on_standard_error(tmp_path, store, monkeypatch):
    path = write(tmp_path / "acct", TEXT_SAMPLES["sacct"])
    monkeypatch.setattr(progress, "QUIET_FOR_S", 3600)
    assert "Reading" not in run("import", path, "--store", store).stderr
    monkeypatch.setattr(progress, "QUIET_FOR_S", 0)
    result = run("import", path, "--store", store)
    assert "1/1" in result.stderr
    assert "Reading" not in result.stdout
