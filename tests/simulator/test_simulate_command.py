import json
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from flopledger.simulator import sending
from flopledger.simulator.faults import Fault
from flopledger.simulator.history import History
from flopledger.simulator.job import Job
from flopledger.simulator.lifecycle import simulate
from flopledger.simulator.otlp import Collectors
from flopledger.simulator.recording import Recording

from live import Service
from support import blamed, only_job, report, run, write

SLOW_JOB = "--gpus=16", "--layout=tensor=2,microbatches=2", "--fault=slow_rank:size=0.3,rank=11"


def test_every_file_is_read_and_the_truth_is_kept_apart(tmp_path):
    folder, truth_file = tmp_path / "out", tmp_path / "truth.json"
    result = run("simulate", folder, *SLOW_JOB, "--fault=gpu_fault:rank=0", "--truth", truth_file)
    assert "slow_rank in job 1000, rank 11, host gpu-02" in result.stdout
    document, truth = report(folder, "--tz", "UTC"), json.loads(truth_file.read_text())
    assert [one for one in document["inputs"] if one["warnings"] or one["skipped"]] == []
    assert len({one["format"] for one in document["inputs"]}) == 8
    (job,), (true,) = document["jobs"], truth["jobs"]
    assert job["gpu_hours"] * 3600 == pytest.approx(sum(true["ledger"].values()))
    slow = [f["hosts"] for f in job["findings"] if f["kind"] == "slow_rank"]
    assert {host for hosts in slow for host in hosts} == {"gpu-02"}
    (fault,) = (one for one in truth["incidents"] if one["kind"] == "gpu_fault")
    assert [gpu["uuid"] for gpu in document["gpus"] if gpu["xids"] == [79]] == fault["gpus"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--fault=gremlin", "'gremlin' is no fault"),
        ("--fault=slow_rank:sise=2", "'sise'"),
        ("--fault=slow_rank:size=big", "size='big'"),
        ("--fault=slow_rank:size=nan", "must be above 0"),
        ("--fault=slow_rank:rank=64", "rank 64 is not among"),
        ("--fault=hang:step=41", "past the job's 40"),
        ("--fault=stage_imbalance", "no pipeline"),
        ("--fault=placement --gpus=8", "one NVLink domain"),
        ("--layout=tensor=0", "tensor is 0"),
        ("--layout=tp_pp --gpus=24", "a multiple of 16"),
        ("--layout=round", "'round'"),
        ("--traced=9:3", "--traced"),
        ("--formats=inspector,pcap", "'pcap'"),
        ("--noise=nan", "noise"),
        ("--skew-s=nan", "skew"),
        ("--days=2", "takes no --days"),
        ("--scenario=fleet --gpus=8", "32 GPUs or more"),
        ("--endpoint=http://127.0.0.1", "not both"),
    ],
)
def test_a_wrong_call_names_its_cause_and_writes_nothing(tmp_path, flags, cause):
    result = run("simulate", tmp_path / "out", *flags.split())
    assert (result.exit_code, list(tmp_path.iterdir())) == (2, [])
    assert cause in result.stderr


def test_a_folder_in_use_is_left_alone(tmp_path):
    mine = write(tmp_path / "sacct.txt", "mine")
    assert "is not empty" in run("simulate", tmp_path).stderr
    assert (list(tmp_path.iterdir()), mine.read_text()) == ([mine], "mine")


def test_a_refusal_is_an_error_that_names_the_token():
    class Refusing(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(401)

    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        result = run("simulate", "--gpus=8", f"--endpoint=http://127.0.0.1:{server.server_port}")
    assert result.exit_code == 1
    assert "401 Unauthorized; set FLOPLEDGER_WRITE_TOKEN" in result.stderr


def test_a_silent_host_sends_nothing_and_then_its_backlog():
    simulated = simulate(Job(steps=60, faults=(Fault("telemetry_gap", 100, step=10),)))
    history, ((_, from_s, to_s),) = History.of(simulated), simulated.silences
    collectors = Collectors(history, Recording(("trainer_log", "dcgm")))

    def sent(span):
        logs = [body for path, body in collectors.requests(*span) if path == "/v1/logs"]
        files = [
            f for body in logs for f in ExportLogsServiceRequest.FromString(body).resource_logs
        ]
        return [r.body.string_value for f in files for r in f.scope_logs[0].log_records]

    spans = list(sending.spans(history.start_s, history.end_s, 20))
    silent = [span for span in spans if from_s < span[0] < span[1] < to_s]
    assert len(silent) >= 3
    assert [len(list(collectors.requests(*span))) for span in silent] == [1] * len(silent)
    assert not any(map(sent, silent))
    lines = [text for span in spans for text in sent(span) if text]
    assert lines == [text for text in sent((history.start_s, history.end_s)) if text]


def test_real_time_catches_up_and_then_keeps_to_the_clock(monkeypatch):
    now_s = [1000.0]
    monkeypatch.setattr(time, "time", lambda: now_s[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now_s.append(now_s.pop() + seconds))
    assert [(span, now_s[0]) for span in sending.spans(0, 1005, 600, tick_s=2)] == [
        ((0, 600), 1000),
        ((600, 1000), 1000),
        ((1000, 1002), 1002),
        ((1002, 1004), 1004),
        ((1004, 1005), 1005),
    ]


@pytest.mark.system
def test_a_job_sent_to_the_service_reads_as_its_files_do(tmp_path, store):
    flags = *SLOW_JOB, "--fault=preemption", "--checkpoint-every=15"
    run("simulate", tmp_path / "out", *flags)
    from_files = only_job(tmp_path / "out", "--tz", "UTC")
    with Service(store, "--roles=receiver,analysis,sql") as service:
        result = run("simulate", "--endpoint", service.otlp_url, *flags)
        assert (result.exit_code, result.stderr) == (0, "")
        service.catch_up()
        live = only_job("--store", store)
    assert set(blamed(live, "slow_rank")) == {11}
    # The two runs have different dates, and so fall into the analysis's windows differently.
    assert live["ledger"] == pytest.approx(from_files["ledger"], rel=0.03)
    for name in "steps", "attempts", "collectives", "mfu":
        assert live[name] == pytest.approx(from_files[name], rel=1e-4), name
