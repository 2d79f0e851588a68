import json

import pytest

from flopledger.simulator.formats.flight_recorder import recorder_entry, write_dump

from storeless import analysed, hang_in, says
from support import T0, has_note, write
from trace_samples import ras_text


def comm(name, counts_by_rank):
    """A count is of all-reduces, unless it is a dictionary."""
    ranks = [
        {
            "rank": at,
            "host": f"10.0.0.{rank // 2}",
            "pid": 70 + rank,
            "nvml_dev": rank % 2,
            "status": {"init_state": 0},
            "collective_counts": counts if isinstance(counts, dict) else {"AllReduce": counts},
        }
        for at, (rank, counts) in enumerate(counts_by_rank.items())
    ]
    return {"hash": name, "size": len(ranks), "ranks": ranks}


def world(*counts):
    return comm("0xa", dict(enumerate(counts)))


def snapshot(*comms, at_s=0):
    stamp = {"nccl_version": "2.28.9", "timestamp": f"2026-05-28 20:27:{at_s:02}"}
    return json.dumps(stamp | {"communicators": comms}) + "\n"


@pytest.fixture
def ras(tmp_path):
    return lambda text: write(tmp_path / "ras", text)


def test_counts_that_stand_still_are_surer_than_one_snapshot(ras):
    once = hang_in(ras(snapshot(world(7, 6, 7, 7))))
    twice = hang_in(ras("".join(snapshot(world(7, 6, 7, 7), at_s=s) for s in (0, 30))))
    assert (once["ranks"], once["hosts"], once["confidence"]) == ([1], ["10.0.0.0"], 0.6)
    assert (twice["ranks"], twice["confidence"]) == ([1], 0.9)


def test_uneven_counts_that_advance_are_no_hang(ras):
    job = analysed(ras(snapshot(world(7, 6, 7, 7)) + snapshot(world(9, 8, 9, 9), at_s=30)))
    assert job["findings"] == []
    assert has_note(job, "counts advance")


def test_equal_counts_prove_no_health_and_are_a_hang_if_they_stay(ras):
    assert has_note(analysed(ras(snapshot(world(7, 7)))), "does not prove health")
    hang = hang_in(ras(snapshot(world(7, 7)) + snapshot(world(7, 7), at_s=30)))
    assert hang["ranks"] == []
    assert says(hang, "No count moved in 2 RAS snapshots, over 30 s")


def test_a_rank_that_lags_because_it_waits_in_another_communicator_is_a_victim(ras):
    text = snapshot(world(7, 7, 6, 6), comm("0xb", {0: 9, 1: 9}), comm("0xc", {2: 9, 3: 8}))
    assert hang_in(ras(text))["ranks"] == [3]


def test_communicators_that_wait_for_each_other(ras):
    hang = hang_in(ras(snapshot(world(7, 6), comm("0xb", {0: 2, 1: 3}))))
    assert (hang["ranks"], "wait cycle of 2" in hang["summary"]) == ([], True)
    assert says(hang, "is awaited in communicator 0xa, and waits in 0xb")


def test_equal_totals_of_different_operations(ras):
    hang = hang_in(ras(snapshot(world(7, 7, {"AllReduce": 6, "Broadcast": 1}, 7))))
    assert (hang["ranks"], hang["hosts"], "mismatched" in hang["summary"]) == ([2], [], True)


def listed(rank):
    return f"  Rank {rank} -- GPU 0 (NVML 3) managed by process {70 + rank} on node 10.0.0.{rank}\n"


def mismatch(*groups):
    text = "#0-0 (00ab) MISMATCH\n  Communicator ranks have different AllReduce operation counts\n"
    for ranks, count, names in groups:
        text += f"  {ranks} ranks have launched up to operation {count}\n"
        text += "".join(map(listed, names))
    return ras_text(text, size=32)


def test_text_that_lists_only_the_ranks_ahead_blames_the_rest(ras):
    hang = hang_in(ras(mismatch((30, 100, ()), (2, 101, (4, 9)))))
    assert (hang["ranks"], hang["confidence"]) == ([n for n in range(32) if n not in (4, 9)], 0.3)


def test_text_that_cannot_tell_its_unlisted_ranks_apart_names_none(ras):
    hang = hang_in(ras(mismatch((16, 102, ()), (14, 100, ()), (2, 101, (4, 9)))))
    assert (hang["ranks"], "does not list" in hang["summary"]) == ([], True)


def test_text_with_a_dead_process(ras):
    errors = (
        "DEAD\n  1 job process is considered dead (unreachable via the RAS network)\n"
        "  Process 73 on node 10.0.0.7 managing GPU 5\n\n#0-0 (00ab) INCOMPLETE\n"
        "  Missing communicator data from 1 rank\n  The missing rank: 3\n"
    )
    hang = hang_in(ras(ras_text(errors=errors)))
    assert (hang["ranks"], hang["hosts"], hang["confidence"]) == ([3], ["10.0.0.7"], 0.9)


def test_dated_text_reports_show_how_long_counts_stood(ras):
    report = mismatch((30, 101, ()), (2, 100, (4, 9)))
    hang = hang_in(ras("".join(f"Thu May 28 20:2{m}:00 UTC 2026\n{report}" for m in (0, 5))))
    assert (hang["ranks"], hang["cost_gpu_hours"]) == ([4, 9], pytest.approx(32 * 300 / 3600))


def test_dumps_and_a_snapshot_of_one_hang_give_one_finding_with_a_host(tmp_path, ras):
    ras(snapshot(world(7, 7, 6, 7)))
    for rank in range(4):
        entries = [recorder_entry("0", 7, T0)] if rank != 2 else []
        write_dump(tmp_path / f"trace_{rank}", {"0": range(4)}, entries)
    hang = hang_in(tmp_path)
    assert (hang["ranks"], hang["hosts"], hang["confidence"]) == ([2], ["10.0.0.1"], 0.9)
