"""The traps in Slurm's answers. tests/system/test_agent_slurm.py asks a real one."""

import os
import time
from datetime import datetime, timedelta

import pytest

from flopledger.ingest.agent import slurm_commands
from flopledger.ingest.agent.slurm import SlurmJobs
from flopledger.ingest.agent.slurm_nodes import SlurmNodes
from flopledger.ingest.agent.state import AgentError

from agent_support import take_events
from support import DATA, T0, needs_data, only_job, write_events


def record(job="7", submit=0, start=10, end=None, state="RUNNING", **changes):
    times = {"submit": submit, "start": start, "end": end}
    return {
        **dict.fromkeys(slurm_commands._FIELDS, ""),
        **{name: "Unknown" if at is None else str(T0 + at) for name, at in times.items()},
        "cluster": "c",
        "jobid": job,
        "jobidraw": job,
        "state": state,
        "nodelist": "None assigned" if start is None else "n[1-2]",
        "alloctres": "" if start is None else "cpu=8,gres/gpu:h100=4,gres/gpu=4",
        "reqtres": "cpu=8,gres/gpu=4",
        **changes,
    }


def entry(job="7", start=10, gres="gpu:h100:2(IDX:0,3)", state="RUNNING", name="x"):
    return (
        f"JobId={job} JobName={name}\n   JobState={state} Reason=None\n"
        f"   StartTime={T0 + start} EndTime={T0 + 9999}\n   JOB_GRES=gpu:h100:4\n"
        f"     Nodes=n[1-2] CPU_IDs=0-3 Mem=0 GRES={gres}\n   Comment=seq_len=4096 run=\n"
        f"   StdErr=/runs/a b/{job}.out\n   StdOut=/runs/a b/{job}.out\n\n"
    )


class Scripted:
    """Answers in place of Slurm's programs, at a chosen time."""

    def __init__(self, state, monkeypatch):
        self.state, self.records, self.jobs, self.now_s = state, [], "", 0
        self.tres = "cpu,gres/gpu"
        monkeypatch.setattr(time, "time", lambda: T0 + self.now_s)
        monkeypatch.setattr(slurm_commands, "accounting", self._accounting)
        monkeypatch.setattr(slurm_commands, "_ask", self._ask)

    def _accounting(self, whose, *selection):
        if selection[0].startswith("--jobs"):
            return self.records
        from_, to = (word.partition("=")[2] for word in selection)

        def text(epoch):
            return epoch if epoch == "Unknown" else time.strftime("%FT%T", time.gmtime(int(epoch)))

        return [r for r in self.records if text(r["submit"]) <= to and text(r["end"]) >= from_]

    def _ask(self, *command):
        return (
            f"ClusterName = c\nAccountingStorageTRES = {self.tres}\n"
            if "config" in command
            else self.jobs
        )

    def poll(self, now_s, records, jobs="", backfill_days=0, **more):
        self.now_s, self.records, self.jobs = now_s, records, jobs
        source = SlurmJobs(self.state, backfill_days, **more)  # as if restarted each time
        while source.poll():
            pass
        return take_events(self.state)


@pytest.fixture
def slurm(state, monkeypatch):
    return Scripted(state, monkeypatch)


def only(events, name):
    (found,) = (event for event in events if event["event"] == name)
    return found


def test_a_running_job_is_sent_once_with_its_gpus(slurm):
    start = only(slurm.poll(20, [record()], entry()), "start")
    assert (start["time"], start["gpus"], start["gpu_indices"]) == (T0 + 10, 4, "n[1-2]:0,3")
    assert (start["gpu_model"], start["seq_len"]) == ("h100", 4096)
    assert slurm.poll(50, [record()], entry()) == []
    assert SlurmJobs(slurm.state, 0).logs() == {"/runs/a b/7.out": "7"}


def test_indices_outlive_the_controllers_memory(slurm):
    slurm.poll(20, [record()], entry())
    events = slurm.poll(50, [record(end=40, state="COMPLETED")], entry(gres="", state="COMPLETED"))
    assert only(events, "start")["gpu_indices"] == "n[1-2]:0,3"


def test_an_earlier_attempt_does_not_get_the_latest_ones_indices(slurm):
    records = [record(end=20, state="REQUEUED"), record(submit=20, start=30)]
    starts = [e for e in slurm.poll(50, records, entry(start=30)) if e["event"] == "start"]
    assert [start.get("gpu_indices") for start in starts] == [None, "n[1-2]:0,3"]


def test_cpu_jobs_and_waiting_array_ranges_are_left_out(slurm):
    cpu = record("8", alloctres="cpu=1", reqtres="cpu=1")
    waiting = record("9_[4-9%2]", start=None, state="PENDING", jobidraw="9")
    task = record("9_3", end=15, state="COMPLETED", jobidraw="12")
    events = slurm.poll(20, [cpu, waiting, task], entry("8") + entry("9"))
    assert {(event["job"], event["raw_id"]) for event in events} == {("9_3", "12")}


def test_a_job_cancelled_in_the_queue_held_nothing(slurm, tmp_path):
    never = record(start=15, end=15, state="CANCELLED by 5", nodelist="None assigned", alloctres="")
    job = only_job(write_events(tmp_path / "e.jsonl", slurm.poll(20, [never])))
    assert (job["state"], job["attempts"]) == ("CANCELLED", 0)


def test_untracked_gpus_come_from_the_controller_or_stay_unknown(slurm, caplog):
    slurm.tres = "cpu,mem"
    bare = {"alloctres": "cpu=8", "reqtres": "cpu=8"}
    records = [record(**bare), record("8", end=15, state="COMPLETED", **bare)]
    events = slurm.poll(20, records, entry())
    assert {e["job"]: e.get("gpus") for e in events if e["event"] == "start"} == {"7": 4, "8": None}
    assert "AccountingStorageTRES" in caplog.text


def test_a_runaway_job_is_not_billed_to_now(slurm, caplog, tmp_path):
    events = slurm.poll(100, [record(), record("8")], entry())
    assert {event["job"] for event in events} == {"7"}
    assert "runawayjobs" in caplog.text
    events += slurm.poll(900, [record()])
    assert only(events, "end")["time"] == T0 + 100
    events += slurm.poll(950, [record(end=370, state="TIMEOUT")])
    job = only_job(write_events(tmp_path / "e.jsonl", events))
    assert (job["state"], job["attempts"], job["gpu_hours"]) == ("TIMEOUT", 1, pytest.approx(0.4))


def test_an_end_that_reaches_the_database_hours_late_is_found(slurm):
    slurm.poll(20, [record()], entry())
    slurm.poll(20_000, [record()], entry())
    assert only(slurm.poll(20_030, [record(end=50, state="FAILED")]), "end")["time"] == T0 + 50


def test_history_is_sent_back_to_the_limit_and_an_absence_is_made_up(slurm):
    day = 86_400
    old = [record(str(n), n * day, n * day, n * day + 9, "COMPLETED") for n in (1, 7, 9, 11, 13)]
    assert {e["job"] for e in slurm.poll(10 * day, old[:3], backfill_days=5)} == {"7", "9"}
    assert {e["job"] for e in slurm.poll(15 * day, old, backfill_days=5)} == {"11", "13"}


def test_a_window_that_slurmdbd_finds_too_wide_is_asked_in_pieces(slurm, monkeypatch):
    def at_most_five_hours(whose, *selection):
        start, end = (datetime.fromisoformat(word.partition("=")[2]) for word in selection)
        if end - start > timedelta(hours=5):
            raise AgentError("sacct failed: 'sacct: error: Too wide of a date range in query'")
        return slurm._accounting(whose, *selection)

    monkeypatch.setattr(slurm_commands, "accounting", at_most_five_hours)
    ended = [record(str(n), n * 9000, n * 9000, n * 9000 + 9500, "COMPLETED") for n in range(18)]
    events = slurm.poll(2 * 86_400, ended, backfill_days=2)
    assert {one["job"] for one in events if one["event"] == "end"} == set(map(str, range(18)))


@pytest.mark.parametrize(
    ("uid", "only_uid", "is_warned"),
    [(1000, None, True), (1000, 1000, False), (64030, None, False)],
)
def test_jobs_that_private_data_hides_are_warned_of(
    slurm, monkeypatch, caplog, uid, only_uid, is_warned
):
    slurm.tres += "\nPrivateData = jobs,usage\nSlurmUser = slurm(64030)"
    monkeypatch.setattr(os, "getuid", lambda: uid)
    slurm.poll(20, [], only_uid=only_uid)
    assert ("PrivateData" in caplog.text) == is_warned


def test_slurms_tools_are_kept_to_the_local_cluster(monkeypatch):
    monkeypatch.setenv("SACCT_FEDERATION", "1")
    names = {line.partition("=")[0] for line in slurm_commands._ask("env").splitlines()}
    ours = {name for name in names if name.startswith(("SACCT_", "SINFO_", "SCONTROL_"))}
    assert ours == {"SACCT_LOCAL", "SINFO_LOCAL", "SCONTROL_LOCAL"}


def test_a_node_is_still_out_while_it_reboots():
    states = ("reboot^", "reboot", "boot^", "mixed@", "IDLE+REBOOT_REQUESTED", "idle~")
    text = "".join(f"n{n}|{state}|{T0}|bad GPU\n" for n, state in enumerate(states))
    assert set(slurm_commands.parse_nodes(text)) == {"n0", "n1", "n2"}


def test_a_slurm_node_in_a_pod_is_named_by_its_machine(slurm):
    events = slurm.poll(20, [record()], entry(), find_host=lambda node, at: f"metal-{node}")
    start = only(events, "start")
    assert (start["hosts"], start["gpu_indices"]) == (
        "metal-n1,metal-n2",
        "metal-n1:0,3;metal-n2:0,3",
    )


def test_a_name_that_imitates_another_jobs_entry_is_not_believed():
    jobs = slurm_commands.parse_jobs(
        entry() + entry("8", name="x\n" + entry(gres="gpu:2(IDX:6-7)"))
    )
    assert jobs["7"] == {}


def test_records_are_split_by_count_not_by_line():
    cells = record(comment="a|b\nc")
    assert (
        slurm_commands.split_records(("<d>".join(cells.values()) + "<d>\n") * 2, "<d>")
        == [cells] * 2
    )
    with pytest.raises(AgentError, match="whole records"):
        slurm_commands.split_records("c<d>7<d>", "<d>")


@pytest.mark.parametrize(
    ("gres", "gpus", "model"),
    [
        ("gpu(IDX:0-1)", 4, None),
        ("gpu:2(IDX:0-1)", 4, None),
        ("nic:1(IDX:5),gpu:a100:3(IDX:0,2-3)", 6, "a100"),
        ("gpu:a100:1(IDX:0),gpu:v100:1(IDX:1)", 4, None),
    ],
)
def test_spellings_of_gres(gres, gpus, model):
    detail = slurm_commands.parse_jobs(entry(gres=gres))["7"]
    assert (detail["gpus"], detail["gpu_model"]) == (gpus, model)


@needs_data
def test_real_controller_output():
    (detail,) = slurm_commands.parse_jobs(
        (DATA / "jobs/scontrol/meta-64gpu.txt").read_text()
    ).values()
    assert (detail["gpus"], detail["gpu_model"], len(detail["hosts"])) == (64, "ampere", 8)


def test_a_drain_is_one_down_and_one_up(slurm):
    def poll(now_s, text):
        slurm.now_s, slurm.jobs = now_s, text + "n2|idle~|Unknown|none\n"
        SlurmNodes(slurm.state).poll()
        return [
            (e["event"], e["hosts"], e["reason"], e["time"] - T0) for e in take_events(slurm.state)
        ]

    assert poll(50, f"n1|draining|{T0 + 5}|xid | 79\n" * 2) == [("node_down", "n1", "xid | 79", 5)]
    assert poll(60, f"n1|drained*|{T0 + 5}|xid | 79\n") == []
    changed = poll(70, f"n1|down*|{T0 + 65}|rma\n")
    assert changed == [("node_up", "n1", "xid | 79", 65), ("node_down", "n1", "rma", 65)]
    assert poll(80, "n1|idle|Unknown|none\n") == [("node_up", "n1", "rma", 80)]
