import pytest

from flopledger.analytics.assembly.model import Attempt
from flopledger.core.traces import NCCL_LINES
from flopledger.ingest.formats import line_formats
from flopledger.ingest.otlp.logs import read_logs

from live import line_records, logs_request
from samples import inspector_line, megatron
from storeless import analysed, hang_in, read, says
from support import T0, has_note, report, write
from trace_samples import call_line, init_line

INITS = "".join(map(init_line, range(4)))
GROUP = "[PG ID 0 PG GUID 0(default_pg) Rank {}]"


def timeout(rank, seq=9, op="ALLREDUCE", elements=64, group=GROUP, own=None, clock="10:00:00"):
    own = rank if own is None else own
    prefix = f"[rank{rank}]:[E528 {clock}.123456789 ProcessGroupNCCL.cpp:632]"
    caught = (
        f"[Rank {own}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={seq}, "
        f"OpType={op}, NumelIn={elements}, NumelOut={elements}, Timeout(ms)=600000) ran for "
        "600000 milliseconds before timing out."
    )
    return (
        f"{prefix} {caught}\n"
        f"{prefix} {group.format(own)}  failure detected by watchdog at work sequence id: {seq} "
        f"PG status: last enqueued work: {seq + 2}, last completed work: {seq - 1}\n"
        f"{prefix} {group.format(own)} Process group watchdog thread terminated with exception: "
        f"{caught}\n  what():  {group.format(own)} Process group watchdog thread terminated with "
        f"exception: {caught}\n"
    )


def signalled(rank, enqueued, completed):
    return (
        f"[rank{rank}]:[E528 10:00:01.5 ProcessGroupNCCL.cpp:1746] {GROUP.format(rank)} Received a "
        "dump signal due to a collective timeout from  rank 0 and we will try our best to dump. "
        f"Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.This is\n"
    )


def timeouts(*ranks, **changes):
    return "".join(timeout(rank, **changes) for rank in ranks)


@pytest.fixture
def judge(tmp_path):
    return lambda text: hang_in(write(tmp_path / "job.err", text))


def test_a_rank_that_never_enqueued_is_blamed_with_its_host(judge):
    hang = judge(INITS + timeouts(0, 1, 3) + signalled(2, 8, 8))
    assert (hang["ranks"], hang["hosts"], hang["confidence"]) == ([2], ["n1"], 0.6)
    assert hang["cost_gpu_hours"] == pytest.approx(4 * 600 / 3600)


def test_a_rank_that_was_told_to_dump_while_it_waited_is_not(judge):
    assert judge(timeouts(0, 1, 3) + signalled(2, 9, 8))["ranks"] == []


def test_ranks_idle_in_the_default_group_may_wait_in_another(judge):
    in_pair = timeout(3, group="[PG ID 1 PG GUID 7(mesh_tp) Rank {}]", own=1)
    told = "".join(signalled(rank, 8, 8) for rank in (2, 4, 5))
    assert judge(timeouts(0, 1, 6, 7) + in_pair + told)["ranks"] == []


def test_the_one_silent_rank_is_a_weak_suspect(judge):
    hang = judge(INITS + timeouts(0, 1, 2))
    assert (hang["ranks"], hang["confidence"]) == ([3], 0.3)


def test_a_silent_rank_may_be_past_a_broadcast(judge):
    assert judge(INITS + timeouts(0, 1, 2, op="BROADCAST"))["ranks"] == []


def test_one_nodes_log_does_not_blame_the_other_nodes(judge):
    hang = judge(INITS + timeouts(0, 1))
    assert hang["ranks"] == []
    assert says(hang, "no timeout from ranks 2 and 3")


@pytest.mark.parametrize("odd", [{"op": "_ALLGATHER_BASE"}, {"elements": 32}])
def test_a_mismatch_blames_the_program_and_no_host(judge, odd):
    hang = judge(INITS + timeouts(0, 2, 3) + timeout(1, **odd))
    assert (hang["ranks"], hang["hosts"], "mismatched" in hang["summary"]) == ([1], [], True)


def test_groups_that_share_a_local_number_are_not_compared(judge):
    text = "".join(timeout(r, 9 + r // 2, group="[PG 2 Rank {}]", own=r % 2) for r in range(4))
    assert judge(text)["ranks"] == []


def test_an_old_line_with_no_number_is_still_a_hang(judge):
    hang = judge(
        "[E ProcessGroupNCCL.cpp:566] [Rank 0] Watchdog caught collective operation timeout: "
        "WorkNCCL(OpType=ALLREDUCE, Timeout(ms)=1800000) ran for 1800101 milliseconds before\n"
    )
    assert "unfinished AllReduce" in hang["summary"]


def test_two_launches_in_one_log_are_two_hangs_and_two_files_of_one_are_one(tmp_path):
    write(tmp_path / "n0.err", timeouts(0, 1) + timeouts(0, seq=70, clock="15:00:00"))
    later = timeouts(2, 3, seq=70, clock="15:00:00")
    write(tmp_path / "n1.err", timeouts(3) + later)
    assert [hang["ranks"] for hang in analysed(tmp_path)["findings"]] == [[2], [1]]


def test_calls_in_each_processs_own_file_decide_what_timeouts_cannot(tmp_path):
    write(tmp_path / "job.err", timeouts(0, 3))
    for rank in range(4):
        write(
            tmp_path / f"nccl.{rank}", init_line(rank) + call_line(rank) * (8 if rank == 1 else 9)
        )
    job = analysed(tmp_path)
    assert ([hang["ranks"] for hang in job["findings"]], job["collectives"]) == ([[1]], 9)


def test_calls_that_all_have_opcount_0_are_all_kept_even_after_other_text(tmp_path):
    text = init_line(0) + call_line(0) * 3 + "  8388608  sum  -1" + call_line(0)
    calls = read(write(tmp_path / "log", text))[0][NCCL_LINES].drop_nulls("size_bytes")
    assert calls["size_bytes"].to_list() == [512] * 4
    assert analysed(tmp_path)["collectives"] == 4


@pytest.mark.parametrize(
    "error",
    [
        "NET/IB : Got completion from peer 10.0.0.9<3342> with error 12, opcode 0, len 0, vendor",
        "NET/IB: Got completion from peer 10.0.0.9<77> with status=IBV_WC_RETRY_EXC_ERR(12) hca m",
    ],
)
def test_network_errors_are_evidence_and_blame_nobody(judge, error):
    warnings = "".join(f"n{n}:7:9 [0] transport/net_ib.cc:1 NCCL WARN {error}\n" for n in (0, 1))
    hang = judge(warnings + timeouts(0, 1, 2, 3))
    assert hang["ranks"] == []
    assert says(hang, "failed to reach the one peer 10.0.0.9.")


def test_timeouts_in_a_trainers_log_its_stderr_or_a_log_with_no_step(tmp_path):
    hung = INITS + timeouts(0, 1, 3) + signalled(2, 8, 8)
    steps = "\n".join(megatron().lines) + "\n"
    write(tmp_path / "a/inside.log", steps + hung)
    write(tmp_path / "b/beside.out", "\n".join(megatron(500, 510, from_s=9000).lines) + "\n")
    write(tmp_path / "b/beside.err", hung)
    write(tmp_path / "c/deep/early/run.log", "\n".join(megatron(last=0).lines) + "\n" + hung)
    jobs = {job["job_id"]: job for job in report(tmp_path)["jobs"]}
    hangs = {
        name: [f for f in job["findings"] if f["kind"] == "hang"] for name, job in jobs.items()
    }
    assert {name: [hang["ranks"] for hang in own] for name, own in hangs.items()} == {
        "inside": [[2]],
        "beside": [[2]],
        "early": [[2]],
    }
    assert hangs["inside"][0]["start"].startswith("2026-05-28T20:29:20")
    assert hangs["inside"][0]["cost_gpu_hours"] == pytest.approx(8 * 600 / 3600)


def test_live_lines_give_the_facts_of_the_file_and_a_date(tmp_path):
    text = INITS + call_line(0) + timeouts(0, 1)
    records = line_records("/logs/job.err", text.splitlines(), observed_s=T0)
    (live,) = read_logs(logs_request(records[::-1] * 2, "n0"), line_formats(), None).facts[
        NCCL_LINES
    ]
    filed = read(write(tmp_path / "job.err", text))[0][NCCL_LINES]
    assert (
        live.drop("stream", "part", "time")
        .sort("line")
        .equals(filed.drop("stream", "part", "time").sort("line"))
    )
    assert set(live["time"].dt.epoch("s")) == {T0}


@pytest.mark.parametrize(
    ("state", "silence_s", "hangs"), [("FAILED", 600, 1), ("FAILED", 20, 0), ("COMPLETED", 600, 0)]
)
def test_collectives_that_stop_long_before_a_failure(tmp_path, state, silence_s, hangs):
    for rank in range(2):
        write(tmp_path / str(rank), "".join(inspector_line(rank, n) for n in range(30 - rank)))
    attempt = Attempt(T0 * 10**6, (T0 + 29 + silence_s) * 10**6, state=state)
    found = [f for f in analysed(tmp_path, attempt)["findings"] if f["kind"] == "hang"]
    assert len(found) == hangs
    for hang in found:
        assert (hang["ranks"], hang["cost_gpu_hours"]) == ([], pytest.approx(2 * 600 / 3600))
        assert says(hang, "fewest collectives were finished by rank 1")


def test_a_debug_log_says_what_it_cannot_show(tmp_path):
    job = analysed(write(tmp_path / "log", INITS + call_line(0)))
    assert (job["ranks"], job["findings"]) == (4, [])
    assert has_note(job, "cannot show a slow rank")
