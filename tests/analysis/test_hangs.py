import pytest

from flopledger.simulator.formats.flight_recorder import recorder_entry, write_dump

from support import T0, blamed, has_note, only_job

WORLD = {"0": range(4)}


def done(seq, group="0", **columns):
    return recorder_entry(group, seq, T0 + seq, finished=True, **columns)


def waiting(seq, group="0", **columns):
    return recorder_entry(group, seq, T0 + seq, **columns)


@pytest.fixture(params=["", ".json"])
def judge(tmp_path, request):
    def job(entries_by_rank, groups=WORLD):
        for rank, entries in entries_by_rank.items():
            own = {name: ranks for name, ranks in groups.items() if rank in ranks}
            write_dump(tmp_path / f"trace_{rank}{request.param}", own, entries)
        return only_job(tmp_path)

    return job


def everyone(entries, **exceptions):
    return {rank: exceptions.get(f"rank{rank}", entries) for rank in range(4)}


def test_a_rank_that_never_entered(judge):
    assert blamed(judge(everyone([done(1), waiting(2)], rank2=[done(1)])), "hang") == [2]


def test_a_rank_stuck_in_what_its_peers_finished(judge):
    job = judge(everyone([done(1), waiting(2)], rank1=[waiting(1), waiting(2)]))
    assert blamed(job, "hang") == [1]


def test_a_rank_that_called_another_operation(judge):
    assert blamed(judge(everyone([waiting(2)], rank3=[waiting(2, op="all_gather")])), "hang") == [3]


def test_a_rank_that_is_absent_because_it_waits_elsewhere_is_a_victim(judge):
    entries = everyone([done(1), waiting(2)], rank2=[done(1), waiting(1, "tp")], rank3=[done(1)])
    assert blamed(judge(entries, WORLD | {"tp": (2, 3)}), "hang") == [3]


def test_a_broadcasts_root_may_run_ahead(judge):
    entries = everyone([waiting(1, op="broadcast")], rank0=[done(1, op="broadcast"), waiting(2)])
    assert blamed(judge(entries), "hang") == []


def test_ranks_that_all_look_alike_name_only_the_group(judge):
    (finding,) = judge(everyone([done(1), waiting(2)]))["findings"]
    assert finding["ranks"] == []
    assert "all_reduce 2 of group 0" in finding["summary"]


def test_the_one_rank_with_no_dump_is_a_weak_suspect(judge):
    (finding,) = judge({rank: [waiting(2)] for rank in (0, 1, 3)})["findings"]
    assert (finding["ranks"], finding["confidence"]) == ([2], 0.3)


def test_one_dump_of_many_blames_nobody(judge):
    (finding,) = judge({0: [waiting(2)]})["findings"]
    assert finding["ranks"] == []
    assert "no dump from ranks 1, 2 and 3" in finding["evidence"][-1]


def test_a_finished_job_has_no_hang_though_batched_sends_are_never_marked(judge):
    batched = waiting(1, op="send 0->1") | {"is_p2p": True}
    job = judge(everyone([batched, done(1, op="coalesced"), done(2)]))
    assert job["findings"] == []
    assert has_note(job, "no unfinished operation")


def gloo(seq, retired=True):
    return waiting(seq) | {"profiling_name": "gloo:all_reduce", "retired": retired}


def test_gloo_marks_only_retirement_and_lists_no_members(judge):
    entries = everyone([gloo(1, True), gloo(2, False)], rank1=[gloo(1, True)])
    assert blamed(judge(entries, groups={}), "hang") == [1]


@pytest.mark.parametrize("rank3_gave_up", [True, False])
def test_gloo_retires_an_operation_that_timed_out(judge, rank3_gave_up):
    entries = everyone([gloo(1), gloo(2)], rank1=[gloo(1)], rank3=[gloo(1), gloo(2, rank3_gave_up)])
    (finding,) = judge(entries, groups={})["findings"]
    assert (finding["ranks"], finding["confidence"]) == ([1], 0.6)


def test_healthy_gloo_dumps_from_different_moments(judge):
    entries = everyone([gloo(seq) for seq in range(1, 6)], rank1=[gloo(1)])
    assert judge(entries, groups={})["findings"] == []


def test_a_frozen_rank_is_in_the_default_group_though_no_members_are_listed(judge):
    assert blamed(judge(everyone([waiting(2)], rank2=[]), groups={"0": []}), "hang") == [2]
