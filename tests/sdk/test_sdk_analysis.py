"""Planted faults in the SDK's records, each beside its healthy twin. No store is opened."""

import json
import random

import polars as pl
import pytest

from flopledger.analytics.assembly.running import Present
from flopledger.analytics.job_telemetry import Summaries
from flopledger.analytics.pipeline import analyse
from flopledger.core.errors import InputError
from flopledger.core.facts import ALLOCATIONS, FACT_TABLES, STREAMS
from flopledger.core.frames import ID
from flopledger.core.options import Options
from flopledger.core.results import ATTEMPTS, FINDINGS, JOBS, LEDGER, STEPS
from flopledger.core.sdk import SDK_COLLECTIVES, SDK_STEPS
from flopledger.ingest.formats.sdk import Records

from sdk_records import T0_US, Launch, S

BLAMING = ("slow_rank", "pauses", "hang")


class Result:
    def __init__(self, *launches, allocations=(), now_s=None):
        lines = [line for launch in launches for line in launch.lines()]
        random.Random(1).shuffle(lines)
        records = Records()
        for line in lines:
            records.add(line)
        facts = {table: table.empty() for table in FACT_TABLES}
        facts |= {t: f.with_columns(stream=pl.lit(1, ID)) for t, f in records.frames().items()}
        facts[ALLOCATIONS] = ALLOCATIONS.from_rows(
            [{"stream": 1, "cluster": "", "hosts": "n[0-1]", **row} for row in allocations]
        )
        stream = {"stream": 1, "path": "p", "folder": "f", "format": "sdk", "options": "{}"}
        facts[STREAMS] = STREAMS.from_rows([stream | {"is_live": now_s is not None}])
        telemetry = {table: facts[table] for table in (SDK_STEPS, SDK_COLLECTIVES)}
        facts[SDK_STEPS] = facts[SDK_STEPS].filter("is_timeline")
        present = None if now_s is None else Present(T0_US + now_s * S)
        found = analyse(
            facts, lambda job: (telemetry, Summaries()), Options(gpu="H100"), present=present
        )
        self.jobs, self.attempts = found[JOBS].to_dicts(), found[ATTEMPTS].to_dicts()
        self.job, self.steps, self.findings = self.jobs[0], found[STEPS], found[FINDINGS].to_dicts()
        totals = found[LEDGER].group_by("entry").agg(pl.col("gpu_seconds").sum() / self.job["gpus"])
        self.ledger = {
            entry: round(seconds, 3) for entry, seconds in totals.rows() if seconds > 0.001
        }
        self.notes = " ".join(self.job["notes"])

    def of_kind(self, kind):
        return [finding for finding in self.findings if finding["kind"] == kind]

    @property
    def blamed(self):
        return [(f["kind"], f["ranks"]) for f in self.findings if f["kind"] in BLAMING]


def only(rank, seconds, steps=None):
    return lambda r, step: seconds * (r == rank and (steps is None or step in steps))


def killed_and_resumed(**status):
    first = Launch(**status).steps(range(10)).phase("checkpoint", 9, 5, only=0).steps(range(10, 14))
    first.end("FAILED", "RuntimeError: Connection closed by peer", after_s=3, but=[0])
    del first.rows[0][-2:]  # what the killed rank had not sent yet
    second = Launch(start_s=40, **status).phase("restore", None, 4).steps(range(10, 20))
    return first, second.phase("eval", None, 2).end(after_s=1)


def test_a_kill_and_a_resume_are_one_job_whose_steps_count_once():
    found = Result(*killed_and_resumed())
    assert len(found.jobs) == 1
    assert (found.job["steps"], found.job["repeated_steps"], found.job["ranks"]) == (24, 4, 4)
    assert found.ledger == {
        "startup": 20,
        "productive": 20.2,
        "lost_work": 4.04,
        "checkpoint": 5,
        "restore": 4,
        "eval": 2,
        "stall": 3,
        "teardown": 1,
    }
    assert [(a["state"], a["cause"]) for a in found.attempts] == [
        ("FAILED", "crash"),
        ("COMPLETED", "completed"),
    ]
    assert "rank 0 died" in found.attempts[0]["cause_detail"]
    assert found.job["tokens_per_s"] == pytest.approx(400 / 1.01)
    assert found.job["mfu"] == pytest.approx(400 / 1.01 / 4 * found.job["flops_per_token"] / 989e12)


def test_the_first_exception_is_the_cause():
    launch = Launch().steps(range(3)).end("CANCELLED", "SIGTERM", after_s=2)
    oom = "OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
    launch.own[2] |= {"state": "FAILED", "reason": oom, "time_us": launch.now_us}
    (attempt,) = Result(launch).attempts
    assert (attempt["cause"], attempt["cause_detail"][:7]) == ("out_of_memory", "rank 2:")


def allocation(job, start_s, seconds, **more):
    start_us = T0_US + start_s * S
    times = {"start": start_us, "end": start_us + seconds * S, "elapsed_s": seconds}
    return {"job": job, "state": "COMPLETED", "gpus": 4, **times, **more}


@pytest.mark.parametrize("named", [{"job": "77"}, {}], ids=["by id", "by host and time"])
def test_a_run_joins_the_allocation_that_held_it(named):
    held = [allocation("77", -30, 100), allocation("78", 500, 100)]
    found = Result(*killed_and_resumed(**named), allocations=held)
    job = next(job for job in found.jobs if job["job_id"] == "gpt")
    assert [job["job_id"] for job in found.jobs] == ["78", "gpt"]
    assert (job["attempts"], job["gpu_hours"] * 3600) == (2, pytest.approx(400))


def test_another_slurm_job_on_the_same_hosts_is_not_joined():
    found = Result(*killed_and_resumed(job="76"), allocations=[allocation("77", -30, 100)])
    assert [job["job_id"] for job in found.jobs] == ["77", "gpt"]


def test_two_runs_in_one_allocation_redo_nothing_of_each_other():
    runs = [
        Launch(start_s=s, run=name, job="77").steps(range(5)).end()
        for s, name in ((0, "a"), (20, "b"))
    ]
    found = Result(*runs, allocations=[allocation("77", 0, 40)])
    assert (len(found.jobs), found.job["steps"], found.job["repeated_steps"]) == (1, 10, 0)


def test_a_launch_that_lost_a_rank_is_not_completed_from_the_next():
    first, second = Launch().steps(range(3)), Launch(start_s=60).steps(range(3, 6)).end()
    second.own[3]["opened_us"] = second.started_us  # the next launch's first to speak
    lines = first.lines()[:3]
    first.lines = lambda: lines
    assert [(a["first_step"], a["last_step"]) for a in Result(first, second).attempts] == [
        (0, 2),
        (3, 5),
    ]


@pytest.mark.parametrize(
    ("numbers", "steps", "last"),
    [([0, 1, 2, 0, 1, 2], 6, 5), ([1, 1, 2, 2, 3, 3], 3, 3), ([None] * 6, 6, 6)],
    ids=["by the epoch", "by the micro-batch", "unnumbered"],
)
def test_step_counters_of_other_habits(numbers, steps, last):
    found = Result(Launch().steps(numbers).end())
    assert (found.job["steps"], found.attempts[0]["last_step"]) == (steps, last)
    assert (found.steps["tokens"].sum(), found.ledger["productive"]) == (2400, 6.06)


def test_a_rollback_in_place_loses_the_steps_since_the_checkpoint():
    launch = Launch().steps(range(5)).phase("checkpoint", 4, 1).steps(range(5, 8))
    found = Result(launch.phase("restore", 4, 2).steps(range(5, 10)).end())
    assert (found.job["attempts"], found.job["repeated_steps"]) == (2, 3)
    assert found.ledger == {
        "startup": 10,
        "productive": 10.1,
        "lost_work": 3.03,
        "checkpoint": 1,
        "restore": 2,
    }


@pytest.mark.parametrize("second_save", [2, 7], ids=["numbered by the launch", "by the job"])
def test_a_counter_that_begins_anew_after_a_restore_counts_on_from_the_checkpoint(second_save):
    first = Launch().steps(range(5)).phase("checkpoint", 4, 1).steps(range(5, 8))
    second = Launch(start_s=40).phase("restore", 4, 2).steps(range(3))
    second.phase("checkpoint", second_save, 1).steps([3])
    third = Launch(start_s=80).phase("restore", second_save, 2).steps(range(2))
    found = Result(first.end("FAILED"), second.end("FAILED"), third.end())
    assert [attempt["last_step"] for attempt in found.attempts] == [7, 8, 9]
    assert (found.ledger["productive"], found.ledger["lost_work"]) == (10.1, 4.04)


def test_weights_from_another_run_do_not_move_the_counter():
    found = Result(Launch().phase("restore", 5000, 2).steps(range(3)).end())
    assert found.attempts[0]["last_step"] == 2


def test_steps_whose_records_were_dropped_still_count():
    launch = Launch(dropped=6).steps(range(10)).end()
    for rows in launch.rows.values():
        del rows[2:8]
    found = Result(launch)
    assert (found.job["steps"], found.ledger["productive"]) == (10, 10.1)
    assert "dropped 24 records on ranks 0, 1, 2 and 3" in found.notes


def test_a_run_with_no_step_yet_is_starting():
    assert Result(Launch(), now_s=30).ledger == {"startup": 30}


def test_a_live_run_that_falls_silent_for_good_is_over():
    launch = Launch().steps(range(5))
    assert Result(launch, now_s=60).job["state"] == "RUNNING"
    found = Result(launch, now_s=900)
    assert (found.job["state"], "fell silent" in found.notes) == (None, True)
    assert found.job["gpu_hours"] * 3600 == pytest.approx(4 * 15.05)


SKEW_US = {2: 400_000, 3: 400_000, 6: -3 * S, 7: -3 * S}


@pytest.mark.parametrize("world_size", [2, 8])
def test_a_slow_rank_is_named_and_priced_whatever_the_clocks(world_size):
    def run(slow):
        launch = Launch(world_size, skew_us=SKEW_US)
        return Result(launch.steps(range(40), slow=slow, noise_s=0.02).end())

    assert run(None).blamed == []
    found = run(only(1, 0.2, range(10, 40)))
    assert found.blamed == [("slow_rank", [1])]
    assert found.ledger["straggler"] == pytest.approx(6, rel=0.05)
    assert found.job["slowdown"] == pytest.approx(46.8 / 40.8, abs=0.02)


@pytest.mark.parametrize(
    ("fault", "blamed", "entry"),
    [(None, [], None), ("slow", [("slow_rank", [3])], "straggler"), ("wait", [], "data_wait")],
)
def test_collectives_timed_on_gpus_go_to_the_attribution_and_a_loss_counts_once(
    fault, blamed, entry
):
    launch = Launch(8, gpu_model="NVIDIA H100 80GB HBM3")
    launch.is_timed = True
    for rank in range(8):
        launch.own[rank]["gpu_uuid"] = f"GPU-{rank}"
    launch.steps(range(90), noise_s=0.005, **({fault: only(3, 0.2)} if fault else {})).end()
    for calls in launch.calls.values():
        del calls[40:50]  # between two samples
    found = Result(launch)
    assert found.blamed == blamed
    assert [f["gpus"] for f in found.of_kind("slow_rank")] == [["GPU-3"]] * len(blamed)
    lost_s = {name: found.ledger[name] for name in {"straggler", "data_wait"} & set(found.ledger)}
    assert lost_s == pytest.approx({entry: 18} if entry else {}, rel=0.15)


def test_noise_and_lone_slow_steps_blame_nobody():
    chance = random.Random(3)
    bursts = lambda rank, step: chance.random() < 0.1  # noqa: E731
    assert Result(Launch(8).steps(range(150), slow=bursts, noise_s=0.3).end()).blamed == []


def test_with_no_collectives_the_odd_step_timer_shows_the_slow_rank():
    def run(slow, sync):
        launch = Launch()
        launch.has_calls = False
        return Result(launch.steps(range(20), slow=slow, sync=sync, noise_s=0.01).end())

    assert run(only(3, 0.3), sync=False).blamed == [("slow_rank", [3])]
    assert run(None, sync=False).blamed == []
    hidden = run(only(3, 0.3), sync=True)
    assert hidden.blamed == []
    assert any("slow rank" in wanted for wanted in hidden.job["missing_inputs"])


def test_a_slow_loader_is_data_wait_and_no_slow_rank():
    found = Result(Launch(8).steps(range(20), wait=only(5, 0.5)).end())
    assert (found.blamed, found.ledger["data_wait"], "straggler" in found.ledger) == ([], 10, False)
    (finding,) = found.of_kind("data_stall")
    assert (finding["ranks"], "Rank 5 on n2 waited" in str(finding["evidence"])) == ([], True)


@pytest.mark.parametrize(
    ("gc", "blamed", "straggler_s"),
    [
        (lambda rank, step: 0.5 * (rank == 2 and step % 5 == 4), [("pauses", [2])], 2),
        (lambda rank, step: 0.5 * (step % 5 == rank + 1), [("pauses", [])], 8),
        (lambda rank, step: 0.5 * (step % 5 == 4), [], None),
    ],
    ids=["one rank", "in turn", "together"],
)
def test_garbage_collection(gc, blamed, straggler_s):
    found = Result(Launch().steps(range(20), gc=gc).end())
    assert (found.blamed, found.ledger.get("straggler")) == (blamed, straggler_s)
    assert ("500 ms at the longest" in found.notes) == (not blamed)


def test_ranks_that_sum_their_steps_still_give_exact_tokens_phases_and_blame():
    launch = Launch(16, block_steps=4)
    launch.steps(range(64), tokens=lambda rank, step: rank + step, slow=only(5, 0.1))
    found = Result(launch.phase("checkpoint", 63, 7, only=6).end())
    assert found.steps["tokens"].sum() == pytest.approx(
        sum(r + s for r in range(16) for s in range(64))
    )
    assert (found.ledger["checkpoint"], found.blamed) == (7, [("slow_rank", [5])])
    assert found.ledger["straggler"] == pytest.approx(6.4, rel=0.02)


@pytest.mark.parametrize("has_calls", [True, False], ids=["by collectives", "by stacks"])
def test_a_hung_rank_is_named_with_its_stack(has_calls):
    launch = Launch().steps(range(5))
    launch.has_calls = has_calls
    found = Result(launch.stall(35, culprit=2), now_s=51)
    (finding,) = found.of_kind("hang")
    assert (finding["ranks"], finding["hosts"], found.job["state"]) == ([2], ["n1"], "RUNNING")
    assert sum("read_shard" in line for line in finding["evidence"]) == 1
    assert found.ledger["stall"] == pytest.approx(51 - 15.05)


def test_a_rank_that_falls_silent_while_the_others_wait_is_named():
    launch = Launch().steps(range(5)).stall(35, culprit=2)
    launch.own[2] = {}
    assert Result(launch, now_s=51).blamed == [("hang", [2])]
    launch.own[2] = {"time_us": launch.now_us + 34 * S}  # its own report is still to come
    assert Result(launch, now_s=51).blamed == []


@pytest.mark.parametrize(
    ("seconds", "timeout_s", "is_a_hang"), [(200, 600, False), (800, 1800, False), (51, 100, True)]
)
def test_a_long_save_is_a_hang_only_in_time_to_beat_the_timeout(seconds, timeout_s, is_a_hang):
    launch = Launch().steps(range(5)).stall(seconds, 0, doing="checkpoint", timeout_s=timeout_s)
    assert Result(launch, now_s=16 + seconds).blamed == [("hang", [0])] * is_a_hang


@pytest.mark.parametrize(("doing", "is_a_hang"), [("step", True), ("eval", False), ("", False)])
def test_a_lone_process_hangs_only_in_a_step(doing, is_a_hang):
    launch = Launch(1).steps(range(5)).stall(3000, 0, doing=doing)
    assert Result(launch, now_s=3016).blamed == [("hang", [0])] * is_a_hang


MEGATRON = {"num_layers": "2", "hidden_size": "32", "num_attention_heads": "2", "fp8": "hybrid"}
MEGATRON |= {
    "ffn_hidden_size": "128",
    "padded_vocab_size": "64",
    "seq_length": "16",
    "bf16": "True",
}


@pytest.mark.parametrize(
    ("settings", "flops", "precision"),
    [
        ({"megatron_arguments": MEGATRON}, 6 * (2 * (12 * 32**2 + 16 * 32) + 32 * 64), "fp8"),
        ({"flops_per_token": "1e9", "precision": "bf16-mixed"}, 1e9, "bf16"),
        ({"model_config": {"n_layer": 2}}, None, "bf16"),
    ],
)
def test_other_ways_to_state_the_model(settings, flops, precision):
    launch = Launch().steps(range(3)).end()
    launch.settings = settings
    found = Result(launch)
    assert (found.job["flops_per_token"], found.job["precision"]) == (flops, precision)
    assert ("has no model_type" in found.notes) == (flops is None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"flopledger_sdk": 2}, "upgrade flopledger"),
        ({"run": ""}, "names no run"),
        ({"rank": -1}, "rank is -1"),
        ({"time_us": "noon"}, "time is 'noon'"),
        ({"rows": {"kind": ["step"], "index": []}}, "wrong shape"),
        ({"rows": {"kind": ["nap"]}}, "'nap' is no kind"),
        ({"collectives": [{"groups": {}}]}, "has no 'entries'"),
    ],
)
def test_a_bad_record_is_refused_whole_with_its_cause(change, message):
    records = Records()
    with pytest.raises(InputError, match=message):
        records.add(json.dumps(Launch().steps(range(2)).record(0) | change))
    assert records.frames() == {}
