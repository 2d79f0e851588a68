"""Planted faults must be found, and everything that only resembles one must blame nobody."""

import random

import polars as pl
import pytest

from flopledger.core.facts import COLLECTIVES

from support import T0, blamed, has_note
from toy_ranks import Layout, Ranks, analysed, judge_operations, kinds, records

DATA_PARALLEL, TWO_AXES, THREE_AXES = Layout(1, 8), Layout(4, 4), Layout(2, 4, 3)


def simulate(layout, work=None, steps=80, before_step=None, seed=1):
    ranks = Ranks(layout, T0, 1.0, seed)
    ranks.work = work or ranks.work
    for step in range(steps):
        if before_step:
            before_step(ranks, step)
        ranks.step()
    return ranks


def judge(ranks, keep=lambda op: True, **noise):
    return judge_operations(filter(keep, ranks.operations), **noise)


def slow(*culprits, by=1.1):
    return lambda rank: by if rank in culprits else 1.0


@pytest.mark.parametrize("layout", [Layout(1, 2), DATA_PARALLEL, TWO_AXES, THREE_AXES], ids=str)
def test_the_slow_rank_is_blamed_and_none_of_its_victims(layout):
    job = judge(simulate(layout, slow(1)), lost_share=0.1, clock_skew_s=0.1)
    assert blamed(job, "slow_rank") == [1]
    assert job["findings"][0]["hosts"] == ["gpu-01"]


def test_the_price_is_the_time_that_a_healthy_twin_saves():
    ranks, twin = simulate(TWO_AXES, slow(9, by=1.3)), simulate(TWO_AXES)
    job = judge(ranks)
    lost_gpu_s = (ranks.now_s - twin.now_s) * 16
    assert job["findings"][0]["cost_gpu_hours"] * 3600 == pytest.approx(lost_gpu_s, rel=0.1)
    assert job["ledger"]["straggler"] == pytest.approx(lost_gpu_s, rel=0.1)
    assert job["slowdown"] == pytest.approx((ranks.now_s - T0) / (twin.now_s - T0), rel=0.03)


def test_two_slow_ranks_share_one_delay():
    ranks, twin = simulate(DATA_PARALLEL, slow(2, 5, by=1.3)), simulate(DATA_PARALLEL)
    job = judge(ranks)
    assert blamed(job, "slow_rank") == [2, 5]
    assert job["ledger"]["straggler"] == pytest.approx((ranks.now_s - twin.now_s) * 8, rel=0.1)


def test_a_rank_that_turns_slow_is_charged_from_then_on():
    def turn(ranks, step):
        ranks.work = slow(3, by=1.3 if step >= 50 else 1)

    job = judge(simulate(DATA_PARALLEL, before_step=turn))
    assert blamed(job, "slow_rank") == [3]
    assert job["ledger"]["straggler"] == pytest.approx(30 * 0.3 * 8, rel=0.15)


def test_records_written_at_exit_still_name_the_rank_but_give_no_hours():
    ranks = simulate(DATA_PARALLEL, slow(4, by=1.3))
    end_s = ranks.now_s
    ranks.operations = [
        op._replace(start_s=end_s - (op.end_s - op.start_s), end_s=end_s) for op in ranks.operations
    ]
    job = judge(ranks)
    assert (blamed(job, "slow_rank"), job["gpu_hours"]) == ([4], None)


def test_with_no_spanning_communicator_the_host_is_named_but_no_rank():
    job = judge(simulate(TWO_AXES, slow(9)), keep=lambda op: len(op.members) < 16)
    assert [(f["ranks"], f["hosts"]) for f in job["findings"]] == [([], ["gpu-02"])]


@pytest.mark.parametrize("layout", [Layout(1, 2), DATA_PARALLEL, TWO_AXES, THREE_AXES], ids=str)
def test_a_healthy_job_with_lost_records(layout):
    job = judge(simulate(layout), lost_share=0.3, clock_skew_s=0.1)
    assert job["findings"] == []


def test_a_healthy_job_with_all_its_records_is_cleared():
    assert has_note(judge(simulate(THREE_AXES)), "No rank is persistently slower")


def test_a_slow_tensor_group_is_not_called_healthy():
    job = judge(simulate(TWO_AXES, slow(4, 5, 6, 7, by=1.2)))
    assert job["findings"] == []
    assert has_note(job, "late together")


@pytest.mark.parametrize("layout", [Layout(1, 1, 4), Layout(1, 2, 4), THREE_AXES], ids=str)
@pytest.mark.parametrize("with_p2p", [True, False])
def test_an_overloaded_stage(layout, with_p2p):
    ranks = simulate(layout, lambda rank: 1.4 if layout.stage_of(rank) == 2 else 1)
    job = judge(ranks, keep=lambda op: with_p2p or op.op != "Recv")
    assert kinds(job) == [("stage_imbalance", [])] * with_p2p
    assert all("stage 2 is overloaded" in finding["summary"] for finding in job["findings"])


@pytest.mark.parametrize("layout", [Layout(1, 2), TWO_AXES], ids=str)
def test_replicas_with_uneven_data(layout):
    chance = random.Random(4)

    def deal(ranks, step):
        loads = [chance.uniform(0.7, 1.5) for _ in range(layout.replicas)]
        ranks.work = lambda rank: loads[layout.replica_of(rank)]

    assert kinds(judge(simulate(layout, before_step=deal))) == [("sequence_imbalance", [])]


@pytest.mark.parametrize("every", [5, 20])
def test_a_rank_that_writes_the_checkpoints(every):
    def save(ranks, step):
        ranks.pause(5 if step % every == every - 1 else 0, [0])

    assert judge(simulate(DATA_PARALLEL, steps=600, before_step=save))["findings"] == []


def test_a_slow_link():
    def choke(ranks, step):
        ranks.link = lambda members: 4 if 5 in members else 1

    assert kinds(judge(simulate(TWO_AXES, before_step=choke))) == [("slow_link", [5])]


def test_the_slow_ranks_own_file_is_missing():
    assert (
        judge(simulate(Layout(2, 8), slow(4, by=1.3)), keep=lambda op: op.rank != 4)["findings"]
        == []
    )


def test_pipeline_neighbours_when_their_waits_are_not_recorded():
    job = judge(simulate(Layout(1, 4, 3), slow(5, by=1.3)), keep=lambda op: op.op != "Recv")
    assert job["findings"] == []
    assert has_note(job, "cannot be told")


def test_too_few_records_are_said_to_be_too_few():
    job = judge(simulate(DATA_PARALLEL, slow(1, by=2), steps=3))
    assert job["findings"] == []
    assert has_note(job, "too few")


def test_a_restart_under_the_same_hosts_and_pids_is_another_attempt():
    first, second = simulate(DATA_PARALLEL, slow(1)), simulate(DATA_PARALLEL, slow(6), seed=2)
    first.operations += [
        op._replace(start_s=op.start_s + 500, end_s=op.end_s + 500) for op in second.operations
    ]
    job = judge(first)
    assert (job["attempts"], blamed(job, "slow_rank")) == (2, [1, 6])


@pytest.mark.parametrize(("layout", "ranks"), [(Layout(1, 16), [11]), (TWO_AXES, [])], ids=str)
def test_a_process_with_several_gpus_is_judged_only_where_they_can_be_told_apart(layout, ranks):
    rows = records(simulate(layout, slow(11, by=1.3), steps=30).operations)
    job = analysed({COLLECTIVES: rows.with_columns(pid=pl.lit(7, pl.Int64))})
    assert (blamed(job, "slow_rank"), job["ranks"]) == (ranks, 16)
    assert has_note(job, "several GPUs") == (not ranks)


def test_the_first_ranks_chores_are_no_reason_to_drain_its_host():
    first, other = (
        judge(simulate(DATA_PARALLEL, slow(rank), steps=30))["findings"][0] for rank in (0, 1)
    )
    assert (first["ranks"], "only it does" in first["action"]) == ([0], True)
    assert ["gpu-01" in finding["action"] for finding in (first, other)] == [False, True]
