"""What the simulator writes, and that it is the same however it is asked for."""

import gzip
import json
import pickle
import re
from dataclasses import replace
from itertools import pairwise

import polars as pl
import pytest

from flopledger.simulator.faults import Fault
from flopledger.simulator.files import FolderWriter, write_files
from flopledger.simulator.fleet import fleet
from flopledger.simulator.formats import flight_recorder
from flopledger.simulator.history import History, Records
from flopledger.simulator.job import Job
from flopledger.simulator.kinds import KINDS
from flopledger.simulator.layout import Layout
from flopledger.simulator.lifecycle import simulate
from flopledger.simulator.recording import Recording
from flopledger.simulator.scenarios import scenario
from flopledger.simulator.showcase import showcase
from flopledger.simulator.truth import incidents_of, truth_of

from support import DATA, T0, needs_data


def inspector_lines(job, **recording):
    history = History.of(simulate(job))
    records = Records(history, Recording(**recording))
    return pl.concat(records.collectives(history.start_s, history.end_s))


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@needs_data
def test_a_record_has_the_form_and_the_arithmetic_of_a_real_one():
    path = next((DATA / "nccl" / "inspector" / "allgather_4rank").iterdir())
    real = gzip.decompress(path.read_bytes()).decode().splitlines()[-1]
    ours = inspector_lines(Job(Layout(data=4), steps=1), nccl="2.28")["text"][0]

    def form(text):
        text = re.sub(r'("id"|"hostname"):"[^"]+"', r"\1", text)
        return re.sub(r"(?<=:)\d+", "0", re.sub(r"\.\d{6}", ".f", text))

    assert form(ours) == form(real)
    for text in real, ours:
        perf = json.loads(text)["coll_perf"]
        gbs = 4 * perf["coll_msg_size_bytes"] / perf["coll_exec_time_us"] / 1e3
        stated = perf["coll_algobw_gbs"], perf["coll_busbw_gbs"]
        assert stated == pytest.approx((gbs, gbs * 3 / 4), abs=1e-6)


def test_records_are_lost_skewed_and_left_out_as_asked():
    job = scenario(1, 64, layout="pp", steps=8)
    whole = inspector_lines(job)
    assert len(inspector_lines(job, lost_share=0.1)) / len(whole) == pytest.approx(0.9, abs=0.01)
    assert whole["text"].str.contains("p2p_perf").any()
    assert not inspector_lines(job, nccl="2.28")["text"].str.contains("p2p_perf").any()
    assert len(whole) - len(inspector_lines(job, min_size_bytes=8192)) == 64 * job.steps
    stated_s = pl.col("text").str.extract(r'dump_timestamp_us":(\d+)').cast(int) / 1e6
    errors = inspector_lines(job, skew_s=0.1).select("host", s=stated_s - pl.col("time_s"))
    by_host = errors.group_by("host").agg(pl.mean("s"), spread_s=pl.col("s").std())
    assert by_host["spread_s"].max() < 1e-6 < 0.03 < by_host["s"].std() < 0.3


def test_a_verbose_record_spans_its_execution_time():
    for text in inspector_lines(scenario(1, 8, layout="pp", steps=1), verbose=True)["text"]:
        kind = "p2p" if "p2p_perf" in text else "coll"
        perf = json.loads(text)[f"{kind}_perf"]
        (kernel,) = perf["event_trace_ts"]["kernel_events"]
        assert kernel["kernel_stop_ts"] - kernel["kernel_start_ts"] == perf[f"{kind}_exec_time_us"]


@pytest.mark.parametrize(("kind", "idle"), [("hang", [5]), ("gpu_fault", [])])
@pytest.mark.parametrize("step", [1, 4])
def test_only_a_stopped_process_has_nothing_pending(kind, idle, step):
    job = Job(Layout(tensor=2, pipeline=2, data=4), steps=5, faults=(Fault(kind, 1, 5, step),))
    dumps = flight_recorder.dumps(simulate(job).attempts[0], Recording())
    entries = {int(path.rpartition("_")[2]): pickle.loads(d)["entries"] for path, d in dumps}
    assert len(entries) == 16
    assert [rank for rank, own in entries.items() if all(e["retired"] for e in own)] == idle


def test_files_written_piece_by_piece_are_those_written_at_once(tmp_path):
    faults = Fault("gpu_fault", step=8), Fault("telemetry_gap", 40, step=2)
    job = Job(Layout(tensor=2, data=4), steps=12, faults=faults, checkpoint_every=5)
    recording = Recording(lost_share=0.1, skew_s=0.1)
    write_files(simulate(job), tmp_path / "whole", recording)
    history = History.of(simulate(job))
    writer = FolderWriter(Records(history, recording), tmp_path / "pieces")
    for span in pairwise([*range(int(history.start_s), int(history.end_s), 37), history.end_s]):
        writer.write(*span)
    assert contents(tmp_path / "pieces") == contents(tmp_path / "whole")
    write_files(simulate(replace(job, seed=1)), tmp_path / "other", recording)
    assert contents(tmp_path / "other") != contents(tmp_path / "whole")


def test_a_fleet_has_every_incident_and_gives_no_host_to_two_jobs():
    history = fleet(seed=1, gpus=512, days=3)
    assert {incident.kind for incident in incidents_of(history)} == set(KINDS)
    for scheduler in history.schedulers:
        held = [(o.host, o.start_s, o.end_s) for o in scheduler.outages]
        for run in (run for run in history.runs if run.scheduler is scheduler):
            held += [(host, a.start_s, a.end_s) for a in run.attempts for host in a.hosts]
        assert all(a[0] != b[0] or a[2] <= b[1] for a, b in pairwise(sorted(held)))
    for run in history.runs[::10]:
        held_s = sum(attempt.end_s - attempt.start_s for attempt in run.attempts)
        assert sum(truth_of(run).ledger.values()) == pytest.approx(held_s * run.job.layout.ranks)


def test_the_showcases_faults_are_all_under_way_at_its_moment():
    found = incidents_of(showcase(T0, length_s=60))
    under_way = {one.kind for one in found if one.start_s < T0 - 60 < T0 < one.end_s}
    assert under_way == {
        "slow_rank",
        "slow_link",
        "stage_imbalance",
        "hang",
        "gpu_fault",
        "diverged",
    }
