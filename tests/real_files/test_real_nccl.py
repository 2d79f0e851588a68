"""Public captures of NCCL and the PyTorch profiler, against figures that were worked out apart."""

import re

import polars as pl
import pytest

from flopledger.core.traces import NCCL_LINES, TRACE_EVENTS

from storeless import analysed, read, telemetry_of
from support import DATA, expected, has_note, needs_data, only_job

pytestmark = needs_data
NCCL = DATA / "nccl"


def of_kind(frame, kind):
    return frame.filter(pl.col("kind") == kind)


@pytest.mark.parametrize(
    "name",
    [
        "dlrm_8rank",
        "two_of_128",
        "ddp_rank0_of_2.json.gz",
        "no_rank.json.gz",
        "devkernel_b200.json.gz",
    ],
)
def test_profiler_traces(name):
    known, place = expected("nccl")[f"kineto/{name}"], NCCL / "kineto" / name
    files = sorted(place.iterdir()) if place.is_dir() else [place]
    for path, truth in zip(files, known.get("ranks", [known]), strict=True):
        frames, reading = read(path)
        events, kernels = frames[TRACE_EVENTS], of_kind(frames[TRACE_EVENTS], "timed")
        assert (events["rank"][0], events["world_size"][0]) == (truth["rank"], truth["world_size"])
        assert (reading.records, len(kernels)) == (truth["events"], truth["nccl_kernels"])
        steps = [f"ProfilerStep#{n}" for n in of_kind(events, "step")["step"]]
        assert steps == truth["profiler_steps"]
        assert kernels["duration_us"].sum() == pytest.approx(truth["nccl_sum_dur_us"])
        assert kernels["size_bytes"].count() == truth["nccl_kernels_with_collective_args"]
        if len(kernels):
            share = 100 * kernels["overlapped_us"].sum() / kernels["duration_us"].sum()
            assert share == pytest.approx(truth["nccl_overlapped_by_other_kernels_pct"], abs=0.01)


def test_nameless_kernels_are_matched_as_the_reference_matched_them():
    truth = expected("nccl")["kineto/dlrm_8rank"]["matching"]["collectives"]
    (launch,) = telemetry_of(NCCL / "kineto/dlrm_8rank").launches
    start_us = pl.col("start_us")
    matched = launch.collectives.group_by("comm", "op", "seq").agg(
        start_us.min(),
        last=pl.col("rank").get(start_us.arg_max()),
        skew=start_us.max() - start_us.min(),
    )
    assert matched.sort("start_us").select("last", "skew").rows() == [
        (one["last_to_start"], one["start_skew_us"]) for one in truth
    ]


def test_two_ranks_of_128_give_no_verdict():
    job = analysed(NCCL / "kineto/two_of_128")
    assert (job["ranks"], job["steps"], job["findings"]) == (128, 2, [])
    assert has_note(job, "their order does not match them across ranks")


@pytest.mark.parametrize(
    "name",
    [
        "inspector/solo_2rank/nccl_debug.log.gz",
        "debug_logs/alltoall_shared_file_torn.log.gz",
        "debug_logs/coll_2gpu_one_process.log.gz",
    ],
)
def test_debug_logs(name):
    truth, lines = expected("nccl")[name], read(NCCL / name)[0][NCCL_LINES]
    # The reference counts only the calls that begin a line, and others follow torn text.
    whole = re.compile(
        rf"{truth['init_complete'][0]['host']}:\d+:\d+ \[\d\] NCCL INFO "
        r"\w+: opCount \w+ sendbuff \S+ recvbuff \S+ count [\w ]+ \[nranks=\d\] stream 0x[0-9a-f]+$"
    )
    first = [n for n, text in read(NCCL / name)[1].source.lines() if whole.match(text)]
    calls = of_kind(lines, "call")
    counted = calls.filter(pl.col("line").is_in(first), pl.col("part") == 0)
    assert dict(counted["op"].value_counts().iter_rows()) == truth["by_op"]
    assert counted["size_bytes"].sum() == truth["sum_count_times_typesize"]
    assert counted["seq"].n_unique() == truth["distinct_opCount"]
    assert len(counted) <= len(calls) <= truth["lines_containing_opCount_sendbuff"]
    inits = set(of_kind(lines, "init").select("pid", "comm_rank", "gpu_index", "comm_id").rows())
    assert inits >= {
        (int(one["pid"]), int(one["rank"]), int(one["nvmlDev"]), one["commId"])
        for one in truth["init_complete"]
    }


@pytest.mark.parametrize("name", ["uneven_seq", "garbage_counter"])
def test_watchdog_logs(name):
    name = f"watchdog/watchdog_8rank_{name}.log.gz"
    truth, telemetry = expected("nccl")[name], telemetry_of(NCCL / name)
    lines = telemetry.recorded.logs.lines
    timeouts = of_kind(lines, "timeout")
    assert len(timeouts) == truth["occurrences_of_phrase"]
    said = timeouts.select(
        "comm_rank", "seq", pl.col("op").str.to_uppercase(), "elements", "duration_us"
    )
    assert set(said.rows()) == {
        (one["rank"], one["seq"], one["op"], one["numel_in"], one["ran_ms"] * 1000)
        for one in truth["distinct_timeouts"]
    }
    assert set(of_kind(lines, "progress").select("rank", "enqueued", "completed").rows()) == {
        (one["rank"], one["last_enqueued"], one["last_completed"] if "uneven" in name else None)
        for one in truth["status"]
    }
    (hang,) = telemetry.recorded.hangs(None)
    assert (telemetry.ranks, hang.ranks) == (truth["init_complete_ranks"], [])


@pytest.mark.parametrize("name", ["", "ncclras_a10g_mismatch.txt"])
def test_ras_blames_the_rank_that_was_stopped(name):
    culprit = expected("nccl")["ras/ncclras_a10g_mismatch.{json,txt}"]["culprit"]
    (hang,) = only_job(NCCL / "ras" / name)["findings"]
    assert (hang["kind"], hang["ranks"], hang["hosts"]) == ("hang", [1], [culprit["host"]])
