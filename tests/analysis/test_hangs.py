import polars as pl
import pytest

from flopledger.analytics.traces.dump_hangs import find_hang
from flopledger.core.frames import with_epoch_us
from flopledger.ingest.formats import flight_recorder
from flopledger.simulator.formats.flight_recorder import recorder_entry, write_dump

from samples import inspector_line
from storeless import analysed, says, telemetry_of
from support import T0, blamed, has_note, only_job, write

WORLD = {"0": range(4)}


def done(seq, group="0", **columns):
    return recorder_entry(group, seq, T0 + seq, finished=True, **columns)


def waiting(seq, group="0", **columns):
    return recorder_entry(group, seq, T0 + seq, **columns)


@pytest.fixture
def judge(tmp_path):
    def job(entries_by_rank, groups=WORLD):
        for rank, entries in entries_by_rank.items():
            own = {name: ranks for name, ranks in groups.items() if rank in ranks}
            write_dump(tmp_path / f"trace_{rank}{rank % 2 * '.json'}", own, entries)
        return analysed(tmp_path)

    return job


def everyone(entries, **exceptions):
    return {rank: exceptions.get(f"rank{rank}", entries) for rank in range(4)}


def test_a_rank_that_never_entered(judge):
    assert blamed(judge(everyone([done(1), waiting(2)], rank2=[done(1)])), "hang") == [2]


def test_a_rank_stuck_in_what_its_peers_finished(judge):
    job = judge(everyone([done(1), waiting(2)], rank1=[waiting(1), waiting(2)]))
    assert blamed(job, "hang") == [1]


def test_a_rank_that_called_another_operation(judge):
    (hang,) = judge(everyone([waiting(2)], rank3=[waiting(2, op="all_gather")]))["findings"]
    assert hang["ranks"] == [3]
    assert says(hang, "ranks 0, 1 and 2 called all_reduce; rank 3 called all_gather")


def sized(entry, elements):
    return entry | {"input_sizes": [[elements]], "input_dtypes": ["BFloat16"]}


@pytest.mark.parametrize(("op", "ranks"), [("all_reduce", [1]), ("all_to_all", [])])
def test_sizes_must_agree_only_where_the_operation_needs_it(judge, op, ranks):
    entries = everyone([sized(waiting(2, op=op), 8)], rank1=[sized(waiting(2, op=op), 6)])
    assert blamed(judge(entries), "hang") == ranks


def test_an_even_split_names_the_mismatch_and_no_rank(judge):
    other = [waiting(2, op="broadcast")]
    (hang,) = judge(everyone([waiting(2)], rank0=other, rank1=other))["findings"]
    assert (hang["ranks"], "mismatched" in hang["summary"]) == ([], True)


def test_a_rank_that_takes_two_groups_in_the_other_order_closes_a_cycle(judge):
    entries = everyone([waiting(1), waiting(1, "b")], rank2=[waiting(1, "b"), waiting(1)])
    (hang,) = judge(entries, WORLD | {"b": range(4)})["findings"]
    assert (hang["ranks"], "wait cycle of 2" in hang["summary"]) == ([2], True)
    assert says(hang, "In all_reduce 1 of group 0: ranks 0, 1 and 3, waiting for rank 2.")


def p2p(call, seq=1):
    return waiting(0, op=call) | {"is_p2p": True, "p2p_seq_id": seq}


def test_a_ring_of_receives_is_a_cycle_with_no_culprit(judge):
    (hang,) = judge({r: [p2p(f"recv {r}<-{(r + 1) % 4}")] for r in range(4)})["findings"]
    assert (hang["ranks"], "wait cycle of 4" in hang["summary"]) == ([], True)
    assert says(hang, "recv from rank 2 in group 0: rank 1, waiting for rank 2")


def test_a_batch_that_posts_both_ends_is_no_cycle(judge):
    entries = {r: [p2p(f"send {r}->{r ^ 1}"), p2p(f"recv {r}<-{r ^ 1}")] for r in range(4)}
    (hang,) = judge(entries)["findings"]
    assert "single out no rank" in hang["summary"]


def test_one_rank_that_got_through_does_not_make_the_rest_guilty(judge):
    assert blamed(judge(everyone([waiting(1)], rank0=[done(1), waiting(2)])), "hang") == []


def test_rings_that_begin_at_different_operations_are_compared_where_they_overlap(tmp_path):
    for rank, first in enumerate((1, 5, 9, 3)):
        write_dump(tmp_path / f"trace_{rank}", WORLD, [done(n) for n in range(first, 31 + rank)])
    (launch,) = telemetry_of(tmp_path).launches
    assert launch.collectives["seq"].value_counts()["count"].to_list() == [4] * 22
    job = analysed(tmp_path)
    assert (job["findings"], job["gpu_hours"]) == ([], pytest.approx(4 * 32 / 3600))


def test_dumps_of_two_hangs_stay_apart_though_one_lacks_a_rank(tmp_path):
    for at_s, ranks, culprit in ((0, (0, 1, 2), 2), (9000, range(4), 1)):
        for rank in ranks:
            entries = [done(at_s + 1), waiting(at_s + 2)][: 1 if rank == culprit else 2]
            write_dump(tmp_path / f"t{at_s}_{rank}", WORLD, entries)
    assert [hang["ranks"] for hang in analysed(tmp_path)["findings"]] == [[2], [1]]


def test_dumps_taken_twice_in_one_hang_give_one_finding(tmp_path):
    for pending in (1, 2):
        for rank in range(4):
            entries = [done(1), *(waiting(2 + n) for n in range(pending if rank else 0))]
            write_dump(tmp_path / f"take{pending}" / f"trace_{rank}", WORLD, entries)
    assert [hang["ranks"] for hang in analysed(tmp_path)["findings"]] == [[0]]


def test_dumps_a_folder_deeper_than_the_inspectors_files_are_of_their_job(tmp_path):
    for rank in range(2):
        lines = (inspector_line(rank, seq) for seq in range(9))
        write(tmp_path / "nccl-inspector-7" / f"n1-pid7{rank}.log", "".join(lines))
        dump = tmp_path / "flight-recorder-7" / "restart-0" / f"trace_{rank}"
        write_dump(dump, {"0": range(2)}, [waiting(9)] if rank else [])
    (hang,) = only_job(tmp_path)["findings"]
    assert (hang["ranks"], hang["hosts"]) == ([0], ["n1"])


def test_a_live_snapshot_brings_its_host_stack_and_wait():
    config = {"0": {"ranks": "[0, 1]"}}
    snapshots = [
        flight_recorder.frames(
            {"pg_config": config, "entries": entries},
            rank,
            host=f"n{rank}",
            taken_us=(T0 + 62) * 10**6,
            stack="train.py:9 in main\nloader.py:4 in fetch",
        )
        for rank, entries in enumerate([[done(1), waiting(2)], [done(1)]])
    ]
    hang = find_hang(*(with_epoch_us(pl.concat(s[t] for s in snapshots)) for t in snapshots[0]))
    assert (hang.ranks, hang.hosts) == ([1], ["n1"])
    assert hang.evidence[1:] == [
        "Rank 1 was in: train.py:9 in main > loader.py:4 in fetch",
        "The wait had lasted 60 s.",
    ]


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


def test_groups_that_share_a_name_are_not_compared(tmp_path):
    ahead = [done(50, "tp"), waiting(9)]
    for rank, own in enumerate([ahead, ahead, [done(7, "tp"), waiting(8, "tp")], [done(7, "tp")]]):
        write_dump(tmp_path / f"trace_{rank}", WORLD | {"tp": sorted([rank, rank ^ 1])}, own)
    assert blamed(analysed(tmp_path), "hang") == [3]


def test_numbers_of_groups_that_have_no_name_are_each_processs_own(judge):
    def numbered(entry):
        return {key: one for key, one in entry.items() if key != "process_group"} | {"pg_id": 1}

    entries = {rank: [numbered(waiting(5 if rank else 3))] for rank in range(4)}
    assert blamed(judge(entries, groups={}), "hang") == []


def test_a_finished_send_does_not_finish_a_receive_from_another_peer(judge):
    sent = p2p("send 1->2", 2) | {"state": "completed", "retired": True}
    entries = {0: [], 1: [p2p("recv 1<-0"), sent], 2: [p2p("recv 2<-1")], 3: [p2p("recv 3<-2")]}
    assert blamed(judge(entries, groups={"0": []} | {"x": range(4)}), "hang") == [0]


def test_batches_that_are_counted_as_collectives_differ_by_stage(judge):
    def stage(rank, batches):
        return [p2p(f"recv {rank}<-{rank - 1}"), waiting(batches, op="coalesced")]

    entries = {0: [done(1)], 1: stage(1, 20), 2: stage(2, 20), 3: stage(3, 10)}
    assert blamed(judge(entries), "hang") == [0]


def test_a_dump_of_unfinished_entries_keeps_the_members_of_finished_batches():
    stale = [p2p(call, 4) | {"record_id": n} for n, call in enumerate(["send 1->0", "recv 1<-0"])]
    dump = {"pg_config": {}, "entries": [*stale, p2p("recv 1<-0", 5) | {"record_id": 3}]}
    _, entries = flight_recorder.frames(dump, 1).values()
    assert entries["finished"].to_list() == [True, True, False]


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


def test_gloo_ranks_may_have_enqueued_a_whole_step_beyond_the_culprit(judge):
    buckets = [sized(gloo(seq), 10 + seq % 3) for seq in range(1, 13)]
    assert blamed(judge(everyone(buckets, rank2=buckets[:9]), groups={}), "hang") == [2]


def test_the_wait_until_a_timeout_is_booked_as_a_stall(judge):
    entries = [gloo(seq) for seq in range(1, 13)]
    job = judge(everyone(entries, rank2=entries[:-1]), groups={})
    assert job["goodput"] == pytest.approx(10 / 611)
    assert job["findings"][0]["cost_gpu_hours"] == pytest.approx(4 * 600 / 3600)


def test_gloo_cannot_tell_a_missing_dump_from_a_hang_and_says_so(judge):
    job = judge({rank: [gloo(1), gloo(2)] for rank in (0, 1, 3)}, groups={})
    assert job["findings"] == []
    assert has_note(job, "no dump from rank 2, and Gloo")


def test_healthy_gloo_dumps_from_different_moments(judge):
    entries = everyone([gloo(seq) for seq in range(1, 6)], rank1=[gloo(1)])
    assert judge(entries, groups={})["findings"] == []


def test_a_frozen_rank_is_in_the_default_group_though_no_members_are_listed(judge):
    assert blamed(judge(everyone([waiting(2)], rank2=[]), groups={"0": []}), "hang") == [2]
