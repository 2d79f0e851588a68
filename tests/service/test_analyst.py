"""The analysis loop's passes, on a real store, with the clock passed in."""

import gzip
import math
import random
import time
from contextlib import nullcontext

import polars as pl
import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from flopledger.app import annotating
from flopledger.app.analysis.analyst import Analyst, analyse_all
from flopledger.core.errors import FlopledgerError, StoreError
from flopledger.core.facts import GPU_SAMPLES
from flopledger.core.options import Options
from flopledger.core.results import ATTEMPTS, FINDINGS, JOBS, LEDGER
from flopledger.ingest.agent.logs import Logs
from flopledger.ingest.agent.state import open_state
from flopledger.ingest.formats import FORMATS
from flopledger.ingest.otlp.committer import Committer
from flopledger.ingest.otlp.logs import read_logs
from flopledger.ingest.otlp.metrics import read_metrics
from flopledger.simulator.faults import Fault
from flopledger.simulator.history import History, Records
from flopledger.simulator.job import Job
from flopledger.simulator.layout import Layout
from flopledger.simulator.lifecycle import simulate
from flopledger.simulator.recording import Recording
from flopledger.simulator.truth import truth_of
from flopledger.sql import expiry, publishing, upkeep
from flopledger.sql.store import open_store

from live import attributes, events_request, line_records, logs_request, metrics_request, point
from samples import inspector_line, megatron, mllog
from support import T0, event, steps, worked_example, write
from trainer_samples import llmc

pytestmark = pytest.mark.system

TRAINERS = [found for found in FORMATS if found.parse_line]


class Cluster:
    def __init__(self, store):
        self.store, self.analyst = store, Analyst(store)
        self.committer = Committer(store)

    def send(self, request):
        is_logs = hasattr(request, "resource_logs")
        batch = read_logs(request, TRAINERS, "UTC") if is_logs else read_metrics(request)
        self.committer.submit(batch).result()

    def events(self, name, events):
        self.send(events_request([one | {"job": name} for one in events]))

    def log(self, path, log, host="n1"):
        self.send(logs_request(line_records(path, log.lines), host))

    def utilisation(self, host, times_s, percent=90.0):
        self.send(
            metrics_request(
                [point("DCGM_FI_DEV_GPU_UTIL", T0 + s, percent, gpu="0") for s in times_s], host
            )
        )

    def follow(self, state, job_logs):
        """One poll of the agent, and the delivery of all that it has spooled."""
        Logs(state, [], lambda: {str(path): job for path, job in job_logs.items()}, "UTC").poll()
        while oldest := state.oldest():
            self.send(ExportLogsServiceRequest.FromString(gzip.decompress(oldest[1].body)))
            state.delivered(oldest[0])

    def redone(self, later_s=0):
        outcome = self.analyst.run_pass(round((time.time() + later_s) * 1e6))
        assert outcome.failed == {}
        return sorted(outcome.redone)

    def jobs(self):
        return {job["job_id"]: job for job in self.store.read_view(JOBS).to_dicts()}

    def ledger(self):
        totals = self.store.read_view(LEDGER).group_by("entry").agg(pl.col("gpu_seconds").sum())
        return dict(totals.iter_rows())


@pytest.fixture
def cluster(store):
    with open_store(str(store), create=True) as opened:
        running = Cluster(opened)
        yield running
        running.committer.close()


def held(host, start_s, end_s):
    return [event("start", start_s, gpus=1, hosts=host), event("end", end_s, state="COMPLETED")]


def test_only_what_changed_is_redone(cluster):
    cluster.events("a", held("n1", 0, 100))
    cluster.events("b", held("n1", 200, 300))
    cluster.log("/logs/c.out", megatron(planned=10, from_s=5000))
    cluster.utilisation("n1", range(0, 301, 10))
    assert cluster.redone() == ["a", "b", "c"]
    assert cluster.redone() == []
    cluster.events("a", steps(1, 3, 0))
    assert cluster.redone() == ["a"]
    cluster.utilisation("n1", [255])
    assert cluster.redone() == ["b"]
    cluster.utilisation("n1", [9000])
    assert cluster.redone() == []


def test_a_job_is_retracted_when_its_log_turns_out_to_be_an_allocations(cluster):
    cluster.log("/logs/slurm-4711.out", megatron(planned=10))
    cluster.redone()
    assert list(cluster.jobs()) == ["slurm-4711"]
    cluster.events("4711", [event("start", -40, gpus=8), event("end", 160, state="COMPLETED")])
    cluster.redone()
    assert list(cluster.jobs()) == ["4711"]
    assert cluster.ledger() == {"productive": 800, "startup": 800}


def test_passes_between_shuffled_pieces_end_where_one_whole_analysis_does(cluster):
    events = [*worked_example(), *(one | {"job": "4711", "gpus": 8} for one in held("n1", -5, 170))]
    lines = line_records("/logs/slurm-4711.out", megatron().lines)
    traces = line_records("/t/n1-pid70.log", [inspector_line(0, 60 + n) for n in range(20)])
    requests = [events_request(events[n::3]) for n in range(3)]
    requests += [logs_request(records[n::2], "n1") for records in (lines, traces) for n in range(2)]
    random.Random(3).shuffle(requests)
    for request in requests:
        cluster.send(request)
        cluster.redone()
    whole = analyse_all(cluster.store)
    assert cluster.jobs()["4711"]["collectives"] == 20
    for view, order in ((JOBS, ["job_id"]), (LEDGER, ["job_id", "attempt", "entry"])):
        assert cluster.store.read_view(view).sort(order).equals(whole[view].sort(order))


def test_a_log_with_no_scheduler_stops_running_after_an_hours_silence(cluster):
    cluster.log("/logs/solo.out", megatron(from_s=round(time.time()) - T0 - 170))
    cluster.redone()
    assert cluster.jobs()["solo"]["state"] == "RUNNING"
    cluster.redone(later_s=4000)
    assert cluster.ledger() == {"productive": 800, "startup": 480}


def test_workers_share_the_jobs_and_spare_one_anothers(cluster):
    names = [f"job{n}" for n in range(8)]
    cluster.send(
        events_request([one | {"job": name} for name in names for one in held("n1", 0, 9)])
    )
    shares = [Analyst(cluster.store, index, 2).run_pass().redone for index in range(2)]
    assert all(shares)
    assert sorted(shares[0] + shares[1]) == sorted(cluster.jobs()) == names


def test_one_jobs_failure_spares_the_others_and_is_tried_again(cluster, monkeypatch):
    from flopledger.app.analysis import redoing

    def result_of(job, *more, real=redoing.result_of):
        return 1 / 0 if job.job_id == "bad" else real(job, *more)

    cluster.events("bad", held("n1", 0, 9))
    cluster.redone()
    monkeypatch.setattr(redoing, "result_of", result_of)
    cluster.events("bad", [event("eval", 5, duration_s=2)])
    cluster.events("good", held("n2", 0, 9))
    assert list(cluster.analyst.run_pass().failed) == ["bad"]
    assert sorted(cluster.jobs()) == ["bad", "good"]
    monkeypatch.setattr(redoing, "result_of", result_of.__kwdefaults__["real"])
    cluster.events("other", held("n3", 0, 9))
    assert cluster.redone() == ["bad", "other"]


def test_results_and_hours_outlive_the_samples(cluster):
    store = cluster.store
    cluster.events("a", held("n1", 0, 100))
    cluster.utilisation("n1", range(0, 101, 10))
    cluster.redone()
    upkeep.roll_up(store)
    expiry.set_retention(store, 7)
    publishing.write_state(store, "defaults", '{"price": 3}')
    cluster.analyst = Analyst(store)
    assert cluster.redone() == ["a"]
    assert len(store.read_table(GPU_SAMPLES)) == 11, "old times alone must not expire a sample"

    aged = store.read_table(GPU_SAMPLES).with_columns(received=pl.lit(T0, pl.UInt32))
    store.command("TRUNCATE TABLE changes")
    store.command("TRUNCATE TABLE gpu_samples")
    store.insert("gpu_samples", aged)
    for later in range(1, 9):
        expiry.expire(store, T0 // 86_400 + later)
    assert store.read_table(GPU_SAMPLES).is_empty()
    publishing.write_state(store, "defaults", '{"price": 1}')
    cluster.analyst = Analyst(store)
    assert cluster.redone() == [], "its last analysis is recent, yet its samples are gone"
    assert cluster.redone(later_s=8 * 86_400) == []
    assert cluster.ledger() == {"productive": 100}
    assert store.frame("SELECT samples, round(util, 3) FROM gpu_hourly").rows() == [(11, 0.9)]


def test_annotating_a_job_whose_samples_have_expired(cluster, monkeypatch):
    monkeypatch.setattr(annotating, "service_writer", lambda location: None)
    monkeypatch.setattr(annotating, "open_store", lambda location: nullcontext(cluster.store))
    cluster.events("a", held("n1", 0, 100))
    cluster.utilisation("n1", range(0, 101, 10))
    cluster.redone()
    expiry.set_retention(cluster.store, 7)
    annotating.annotate_jobs("", ["a"], Options(run="r"), clear=False)
    cluster.store.command("TRUNCATE TABLE changes")
    cluster.store.command("TRUNCATE TABLE gpu_samples")

    annotating.annotate_jobs("", ["r"], Options(team="lm", provider="acme"), clear=False)
    for name, options, clear in (("r", Options(run="s"), False), ("a", Options(), True)):
        with pytest.raises(FlopledgerError, match="'r' has expired"):
            annotating.annotate_jobs("", [name], options, clear=clear)
    assert [(j["job_id"], j["team"], j["provider"]) for j in cluster.jobs().values()] == [
        ("r", "lm", "acme")
    ]
    assert cluster.ledger() == {"productive": 100}


def test_replaced_results_are_dropped_and_current_ones_kept(cluster, monkeypatch):
    for end_s in (9, 19):
        cluster.events("a", held("n1", end_s - 9, end_s))
        cluster.redone()
    monkeypatch.setattr(publishing, "_KEEP_UNPOINTED_NS", 0)
    publishing.drop_replaced_results(cluster.store)
    assert (
        len(cluster.store.frame("SELECT 1 FROM result_attempts"))
        == 2
        == len(cluster.store.read_view(ATTEMPTS))
    )


@pytest.mark.parametrize("slowness", [1, 1.25])
def test_sampled_windows_give_the_whole_runs_verdict_and_price(cluster, slowness):
    faults = (Fault("slow_rank", slowness - 1, rank=5),) if slowness > 1 else ()
    layout = Layout(tensor=2, pipeline=2, data=2, blocks=1)
    simulated = simulate(Job(layout, 600, faults, step_s=1, submit_s=T0))
    lines = pl.concat(Records(History.of(simulated), Recording()).collectives(T0, math.inf))
    sampled = {"flopledger.sample_window_s": "20", "flopledger.sample_period_s": "100"}
    for (path,), own in lines.filter(pl.col("time_s") % 100 < 20).group_by("path"):
        cluster.send(logs_request(line_records(path, ["\n".join(own["text"])], **sampled)))
    cluster.redone()
    findings = cluster.store.read_view(FINDINGS)
    assert findings["ranks"].to_list() == [[5]] * (slowness > 1)
    lost_gpu_hours = truth_of(simulated).ledger.get("straggler", 0) / 3600
    assert findings["cost_gpu_hours"].sum() == pytest.approx(lost_gpu_hours, rel=0.15)
    (job,) = cluster.jobs().values()
    assert job["collective_coverage"] == 1
    assert (job["coverage"] < 0.3, "stall" in cluster.ledger()) == (True, False)


def test_jobs_that_write_to_one_path_in_turn_keep_their_own_steps(cluster, tmp_path):
    with open_state(tmp_path / "agent") as state:
        for job, last in (("1", 10), ("2", 4)):
            lines = megatron(last=last, from_s=1000 * last).lines
            cluster.follow(state, {write(tmp_path / "train.out", "\n".join(lines) + "\n"): job})
            named = {"flopledger.job": f"pod{job}"}
            cluster.send(logs_request(line_records("/tmp/train.out", lines, **named), "n1"))
    cluster.redone()
    found = {name: job["steps"] for name, job in cluster.jobs().items()}
    assert found == {"1": 10, "2": 4, "pod1": 10, "pod2": 4}


def test_records_that_hold_several_lines_or_two_trainers_read_as_the_file_does(cluster):
    lines = megatron(planned=10).lines
    logs = {
        "plain": lines,
        "returns": [*lines[:-10], "\r".join(lines[-10:-3]), "\n".join(lines[-3:])],
        "stray": [*lines, next(line for line in llmc() if line.startswith("step"))],
        "mlperf": mllog().splitlines(),
        "both": [*mllog().splitlines(), *lines[-10:]],
    }
    for name, own in logs.items():
        cluster.send(logs_request(line_records(f"/{name}", own, **{"flopledger.job": name})))
    cluster.redone()
    figures = ("attempts", "steps", "median_step_s", "goodput")
    found = {name: [job[key] for key in figures] for name, job in cluster.jobs().items()}
    assert found["plain"] == found["returns"] == found["stray"] == [1, 10, 10, 0.625]
    assert found["mlperf"] == found["both"]


def test_an_overwritten_log_whose_records_have_no_times(cluster):
    for log in (megatron(), megatron(first=6, last=20, from_s=500, seed=7)):
        records = line_records("/logs/a.out", log.lines)
        cluster.send(logs_request([one | {"observedTimeUnixNano": 0} for one in records]))
    cluster.redone()
    assert cluster.jobs()["a"]["attempts"] == 2


def test_a_log_that_cannot_be_assembled_spares_the_other_jobs(cluster, monkeypatch):
    from flopledger.analytics.assembly import logs

    monkeypatch.setitem(logs.ASSEMBLERS, "megatron", lambda facts: 1 / 0)
    cluster.log("/logs/bad.out", megatron())
    cluster.events("good", held("n2", 0, 9))
    assert list(cluster.analyst.run_pass().failed) == ["/logs/bad.out"]
    assert list(cluster.jobs()) == ["good"]


def test_a_job_that_stops_running_while_the_store_is_away_is_corrected(cluster, monkeypatch):
    def refuse(*arguments):
        raise StoreError("away")

    cluster.log("/logs/solo.out", megatron(from_s=round(time.time()) - T0 - 170))
    cluster.redone()
    with monkeypatch.context() as away, pytest.raises(StoreError):  # noqa: PT012
        away.setattr(publishing, "publish", refuse)
        cluster.redone(later_s=4000)
    assert cluster.redone(later_s=4000) == ["solo"]


def test_events_as_generic_senders_write_them(cluster):
    records = [
        {"attributes": attributes({f"flopledger.{k}": v for k, v in one.items()}), **more}
        for one, more in (
            ({"job": 4711.0, "event": "start", "gpus": 8.0, "time": "2026-05-01 12:00:00"}, {}),
            ({"job": "4711", "event": "end"}, {"observedTimeUnixNano": 1777629700 * 10**9}),
        )
    ]
    batch = read_logs(logs_request(records), TRAINERS, "Europe/Berlin")
    cluster.committer.submit(batch).result()
    cluster.redone()
    assert {name: job["gpu_hours"] for name, job in cluster.jobs().items()} == {
        "4711": pytest.approx(8 * 100 / 3600)
    }


def test_a_log_with_no_id_in_its_path_joins_the_allocation_of_its_host(cluster):
    for job, host, from_s in (("here", "n1", 0), ("beside", "n2", 0), ("later", "n1", 200)):
        start = event("start", from_s - 10, gpus=8, hosts=host)
        cluster.events(job, [start, event("end", from_s + 170, state="COMPLETED")])
    cluster.log("/var/log/flopledger/train.log", megatron(planned=10), host="n1.example.com")
    cluster.redone()
    found = {name: job["steps"] or 0 for name, job in cluster.jobs().items()}
    assert found == {"here": 10, "beside": 0, "later": 0}


def test_logs_whose_allocations_are_late_do_not_join_a_neighbours(cluster):
    for at, job in enumerate(("4711", "4712", "4713")):
        cluster.log(f"/logs/slurm-{job}.out", megatron(from_s=3 * at, seed=at), f"n{at + 1}")
    cluster.events("4711", [event("start", -10, gpus=8, hosts="n1")])
    cluster.redone()
    found = {name: job["attempts"] for name, job in cluster.jobs().items()}
    assert found == {"4711": 1, "slurm-4712": 1, "slurm-4713": 1}
