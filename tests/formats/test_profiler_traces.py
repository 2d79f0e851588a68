import json

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from flopledger.core.errors import InputError
from flopledger.core.traces import TRACE_EVENTS
from flopledger.ingest.source import Source

from storeless import analysed, hang_in, read, telemetry_of
from support import has_note, report, write
from trace_samples import in_group, kernel, span, trace

STEP_US = 100_000


def timed(path, text):
    return read(write(path, text))[0][TRACE_EVENTS].filter(pl.col("kind") == "timed")


def collectives(folder):
    (launch,) = telemetry_of(folder).launches
    return launch.collectives.sort("rank", "time_us")


def test_each_prefix_is_a_kernel_and_arguments_are_optional(tmp_path):
    events = [
        kernel(0, 5, "ncclKernel_Broadcast_RING_LL_Sum_int8_t(ncclDevComm*)"),
        kernel(
            10, 6, "ncclDevKernel_Generic(ncclDevComm*)", **in_group("3", (0, 1), "_allgather_base")
        ),
        kernel(20, 7, "void at::native::vectorized_elementwise_kernel<4>"),
    ]
    rows = timed(tmp_path / "t", trace(events)).select("op", "group", "size_bytes", "duration_us")
    assert rows.rows() == [("Broadcast", "", None, 5), ("AllGather", "3", 4000, 6)]


def test_a_distributed_trace_with_no_nccl_kernel_says_so(tmp_path):
    _, reading = read(write(tmp_path / "t", trace([span("nccl:all_reduce", 0, 5)])))
    assert "holds no NCCL kernel" in reading.warnings()[0]


def test_a_shortened_list_of_ranks_still_places_the_rank(tmp_path):
    group = in_group("9", range(1, 128, 2)) | {"Process Group Ranks": "[1, 3, 5, ..., 127]"}
    rows = timed(tmp_path / "t", trace([kernel(0, 5, **group)], rank=81, world=128))
    assert rows.select("group_rank", "group_size").row(0) == (40, 64)


def test_a_kernel_belongs_to_the_step_that_launched_it(tmp_path):
    events = [
        span("ProfilerStep#4", 0, 100),
        span("ProfilerStep#5", 100, 100),
        span("cudaLaunchKernelExC", 90, 2, "cuda_runtime", correlation=8),
        kernel(150, 5, correlation=8),
    ]
    assert timed(tmp_path / "t", trace(events))["step"].to_list() == [4]


def test_overlap_counts_concurrent_kernels_once(tmp_path):
    compute = [kernel(0, 15, "gemm"), kernel(12, 8, "gemm"), kernel(28, 50, "gemm")]
    assert timed(tmp_path / "t", trace([*compute, kernel(10, 20)]))["overlapped_us"][0] == 12


@pytest.mark.parametrize("indent", [None, 1])
def test_blocks_may_end_anywhere(tmp_path, monkeypatch, indent):
    nested = {"inputs": [{"name": "a"}, {"name": '}, {"ph": "X"'}]}
    text = json.dumps(
        json.loads(trace([kernel(9 * n, 5, **nested) for n in range(40)])), indent=indent
    )
    whole, data = timed(tmp_path / "t", text), text.encode()
    for size in (37, 101, 1000):
        pieces = [data[at : at + size] for at in range(0, len(data), size)]
        monkeypatch.setattr(Source, "blocks", lambda *_, pieces=pieces: iter(pieces))
        assert_frame_equal(timed(tmp_path / "t", text), whole)
    assert len(whole) == 40


def test_what_kineto_prints_beyond_json_is_tolerated(tmp_path):
    text = trace([kernel(0, 5, blocks=123456), span("odd", 0, 1)]).replace("123456", "inf")
    (tmp_path / "t").write_bytes(text.encode().replace(b"odd", b"o\xff"))
    assert read(tmp_path / "t")[1].records == 2


def test_a_cut_trace_is_refused(tmp_path):
    with pytest.raises(InputError, match="cut short"):
        read(write(tmp_path / "t", trace([kernel(0, 5), kernel(9, 5)])[:-150]))


def test_raw_quotes_in_a_name_fail_that_file_alone_with_their_place(tmp_path):
    text = trace([kernel(0, 5), span("NAME", 0, 1), kernel(9, 5)], rank=1)
    line = text[: text.index("NAME")].count("\n") + 1
    write(tmp_path / "a.json", trace([kernel(0, 5)]))
    write(tmp_path / "b.json", text.replace("NAME", 'say "hi"\n'))
    document = report(tmp_path)
    assert document["inputs"][1]["warnings"][0].startswith(f"line {line}: not a JSON trace")
    assert has_note(document["jobs"][0], "cover 1 of the 2 ranks")


def write_ranks(folder, events_of, world=2, name="r"):
    for rank in range(world):
        write(folder / f"{name}{rank}.json", trace(events_of(rank), rank, world))


@pytest.mark.parametrize(("drift_us", "comm"), [(0, "world"), (900, "")])
def test_nameless_kernels_match_only_if_they_end_together_on_any_clock(tmp_path, drift_us, comm):
    write_ranks(
        tmp_path,
        lambda rank: [kernel(n * STEP_US + rank * (5000 + n * drift_us), 1000) for n in range(8)],
    )
    assert set(collectives(tmp_path)["comm"]) == {comm}


def test_a_window_that_opens_later_is_matched_by_its_steps(tmp_path):
    def events(rank):
        marks = [span(f"ProfilerStep#{n}", n * STEP_US, STEP_US) for n in range(4)]
        return marks + [kernel(n * STEP_US + 9, 5, **in_group("0", (0, 1))) for n in range(rank, 4)]

    write_ranks(tmp_path, events)
    assert collectives(tmp_path)["seq"].to_list() == [0, 1, 2, 3, 1, 2, 3]


def test_a_schedules_cycles_are_one_attempt_with_the_steps_between(tmp_path):
    for first in (10, 1010):
        steps = range(first, first + 3)
        events = [span(f"ProfilerStep#{n}", n * STEP_US, STEP_US) for n in steps]
        write_ranks(tmp_path, lambda rank, events=events: events, name=f"{first}_")
    job = analysed(tmp_path)
    assert (job["attempts"], job["steps"], job["median_step_s"]) == (1, 1003, pytest.approx(0.1))
    assert job["gpu_hours"] == pytest.approx(2 * 100.3 / 3600)


def stopping(rank, culprit, last_step_us=30 * 10**6):
    """NCCL's kernel of the last step never ends, and the culprit does not even call it."""
    events = []
    for n in range(5):
        events.append(span(f"ProfilerStep#{n}", n * STEP_US, STEP_US if n < 4 else last_step_us))
        if n < 4 or rank != culprit:
            events.append(span("nccl:all_reduce", n * STEP_US + 500, 20))
        if n < 4:
            events.append(kernel(n * STEP_US + 600, 300))
    return events


def test_a_call_whose_kernel_never_ends_shows_an_nccl_hang(tmp_path):
    config = {"backend": "nccl", "world_size": 4, "pg_config": [{"pg_name": "0", "pg_size": 4}]}
    for rank in range(4):
        write(
            tmp_path / str(rank), trace(stopping(rank, 2), distributedInfo=config | {"rank": rank})
        )
    assert hang_in(tmp_path)["ranks"] == [2]


def test_a_trace_that_closes_with_kernels_still_queued_is_no_hang(tmp_path):
    write_ranks(tmp_path, lambda rank: stopping(rank, 2, STEP_US), 4)
    assert analysed(tmp_path)["findings"] == []
