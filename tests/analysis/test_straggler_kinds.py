"""Each kind of fault is told from the others, in the simulator's lossy Inspector files."""

from dataclasses import replace

import pytest

from flopledger.simulator.files import write_files
from flopledger.simulator.lifecycle import simulate
from flopledger.simulator.scenarios import poor_traces, scenario
from flopledger.simulator.truth import truth_of

from storeless import analysed
from support import has_note
from toy_ranks import kinds


def judge(folder, layout, kind, size, ranks=16, recording=None, steps=16, **fault):
    job = replace(scenario(3, ranks, kind, size, layout=layout, steps=steps), restarts=0)
    run = simulate(replace(job, faults=tuple(replace(one, **fault) for one in job.faults)))
    write_files(run, folder, replace(poor_traces(3), **recording or {}))
    return analysed(folder), truth_of(run)


@pytest.mark.parametrize(
    ("layout", "kind", "size"),
    [
        pytest.param("pp", "slow_rank", 0.1, marks=pytest.mark.system),
        ("fsdp", "slow_rank", 0.3),
        ("tp_fsdp", "slow_rank", 0.3),
        pytest.param("ep", "slow_rank", 0.1, marks=pytest.mark.system),
        ("tp", "drift", 0.3),
        ("tp", "pauses", 0.5),
        ("tp", "data_stall", 0.5),
        pytest.param("tp_cp_pp", "stage_imbalance", 0.3, marks=pytest.mark.system),
        pytest.param("pp", "sequence_imbalance", 0.2, marks=pytest.mark.system),
        ("ep", "expert_imbalance", 0.5),
    ],
)
def test_the_kind_the_ranks_and_the_price(tmp_path, layout, kind, size):
    job, truth = judge(tmp_path, layout, kind, size)
    assert kinds(job) == [(kind, truth.incidents[0].ranks)]
    assert job["slowdown"] == pytest.approx(truth.slowdown, rel=0.03)


def test_groups_that_are_all_split_have_no_price(tmp_path):
    job, _ = judge(tmp_path, "tp", "placement", None)
    assert (kinds(job), job.get("slowdown")) == ([("placement", [])], None)


def test_a_link_that_turns_slow_in_the_only_group_names_no_host(tmp_path):
    job, _ = judge(tmp_path, "dp", "slow_link", 5, step=9)
    assert [(f["kind"], f["hosts"]) for f in job["findings"]] == [("slow_link", [])]


def test_overlap_is_said_to_make_prices_estimates(tmp_path):
    job, _ = judge(tmp_path, "fsdp", None, None)
    assert (job["findings"], job["slowdown"]) == ([], 1)
    assert has_note(job, "beside compute")


@pytest.mark.system
def test_without_sends_a_tensor_group_still_shows_its_slow_rank(tmp_path):
    job, truth = judge(tmp_path, "tp_cp_pp", "slow_rank", 0.3, recording={"nccl": "2.28"})
    assert kinds(job) == [("slow_rank", truth.incidents[0].ranks)]
    assert has_note(job, "NCCL 2.30")
    assert job["slowdown"] == pytest.approx(truth.slowdown, rel=0.03)


def test_an_unrecorded_all_to_all_blames_the_host_and_none_of_its_ranks(tmp_path):
    job, truth = judge(tmp_path, "ep", "slow_rank", 0.3, recording={"nccl": "2.28"})
    assert [(f["ranks"], f["hosts"]) for f in job["findings"]] == [([], truth.incidents[0].hosts)]


@pytest.mark.system
@pytest.mark.parametrize("layout", ["pp", "ep_pp"])
def test_a_missing_file_hides_no_slow_rank_of_another_replica(tmp_path, layout):
    run = simulate(scenario(3, 16, "slow_rank", 0.2, layout=layout, steps=12))
    write_files(run, tmp_path, poor_traces(3))
    (slow,) = truth_of(run).incidents[0].ranks
    assert slow % 4
    sorted(tmp_path.rglob("*.log"))[0].unlink()
    assert kinds(analysed(tmp_path)) == [("slow_rank", [slow])]


def test_an_unrecorded_all_to_all_passes_on_pauses_too(tmp_path):
    job, truth = judge(tmp_path, "ep", "pauses", 0.5, recording={"nccl": "2.28"}, steps=50)
    assert not any(f["ranks"] for f in job["findings"])
    assert {host for f in job["findings"] for host in f["hosts"]} == {*truth.incidents[0].hosts}


def test_replicas_that_wait_for_a_paused_ranks_parameters_are_not_blamed(tmp_path):
    job, truth = judge(tmp_path, "tp_fsdp", "pauses", 0.5, steps=100)
    assert kinds(job) == [("pauses", truth.incidents[0].ranks)]
    assert job["slowdown"] == pytest.approx(truth.slowdown, rel=0.03)


def test_there_is_no_slowdown_where_waiting_cannot_be_told_from_work(tmp_path):
    job, _ = judge(tmp_path, "ep_pp", "slow_rank", 0.3, recording={"nccl": "2.28"})
    assert (job["findings"], job.get("slowdown")) == ([], None)


@pytest.mark.parametrize("layout", ["dp", "ddp", "fsdp"])
def test_batched_records_give_a_price_only_without_overlap(tmp_path, layout):
    batched = {"dump_interval_us": 2_000_000}
    job, truth = judge(tmp_path, layout, "slow_rank", 0.3, 16, batched, steps=40)
    assert kinds(job) == [("slow_rank", truth.incidents[0].ranks)]
    price = pytest.approx(truth.slowdown, rel=0.05) if layout == "dp" else None
    assert job.get("slowdown") == price
