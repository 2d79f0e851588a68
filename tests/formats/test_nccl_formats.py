import json
import pickle
from pathlib import Path

import pytest

from flopledger.core.errors import InputError
from flopledger.core.facts import COLLECTIVES
from flopledger.core.frames import with_epoch_us
from flopledger.ingest.formats import inspector
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Reading
from flopledger.ingest.source import Source
from flopledger.simulator.formats.flight_recorder import recorder_entry, write_dump

from samples import inspector_line
from storeless import analysed, read, telemetry_of
from support import T0, has_note, only_job, run, write
from trace_samples import average_lines


class _Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_pickle_that_names_a_class_is_refused_and_not_run(tmp_path):
    dump = {"pg_config": {}, "entries": [_Touch(tmp_path / "ran")]}
    (tmp_path / "trace_0").write_bytes(pickle.dumps(dump))
    result = run("report", tmp_path / "trace_0")
    assert result.exit_code == 1
    assert "only plain data is loaded" in result.stderr
    assert not (tmp_path / "ran").exists()


def test_a_dumps_rank_is_the_last_number_in_its_name(tmp_path):
    write_dump(tmp_path / "nccl_trace_rank_container-node02_5.json", {"0": range(6)}, [])
    assert telemetry_of(tmp_path).dump_sets[0].groups["rank"].to_list() == [5]


def test_a_dump_whose_name_gives_no_possible_rank_is_refused(tmp_path):
    write_dump(tmp_path / "trace", {"0": range(4)}, [])
    write_dump(tmp_path / "trace_2026", {"0": range(4)}, [])
    errors = run("report", tmp_path).stderr
    assert "trace: a dump does not hold its rank" in errors
    assert "its name says rank 2026" in errors


def test_a_name_with_two_possible_ranks_is_refused(tmp_path):
    write_dump(tmp_path / "rank3_try_1", {"0": range(4)}, [])
    with pytest.raises(InputError, match="could mean rank 3 or rank 1"):
        read(tmp_path / "rank3_try_1")


def test_a_timed_entry_gives_its_end_length_and_size(tmp_path):
    def entry(seq):
        return recorder_entry("0", seq, T0 + seq, op="_reduce_scatter_base", finished=True) | {
            "duration_ms": 2.5,
            "time_discovered_completed_ns": (T0 + seq) * 10**9 + 4 * 10**6,
            "output_sizes": [[4, 8]],
            "output_dtypes": ["Float"],
        }

    write_dump(tmp_path / "trace_5", {"0": range(6)}, [entry(seq) for seq in range(1, 10)])
    (launch,) = telemetry_of(tmp_path).launches
    first = launch.collectives.select("op", "rank", "time_us", "duration_us", "size_bytes").row(0)
    assert first == ("ReduceScatter", 5, (T0 + 1) * 10**6 + 4000, 2500, 128)


def verbose(seq, began_us, ended_us, duration_us=400):
    record = json.loads(inspector_line(0, seq, duration_us))
    at_us = record["metadata"]["dump_timestamp_us"] - 10**6
    channels = [
        {"kernel_start_ts": at_us + began_us + lag, "kernel_stop_ts": at_us + ended_us - lag}
        for lag in (7, 0)
    ]
    record["coll_perf"]["event_trace_ts"] = {"coll_start_ts": at_us, "kernel_events": channels}
    return json.dumps(record) + "\n"


def test_a_verbose_record_gives_its_start_and_end_unless_they_cannot_be(tmp_path):
    text = verbose(1, 100, 600) + verbose(2, 600, 100) + verbose(3, 100, 600, 5 * 10**6)
    frames, reading = read(write(tmp_path / "log", text))
    rows = with_epoch_us(frames[COLLECTIVES]).select("start_us", "time_us", "duration_us")
    assert rows.row(0) == (T0 * 10**6 + 100, T0 * 10**6 + 600, 400)
    assert rows["duration_us"].to_list()[1:] == [None, None]
    assert "2 operations have an impossible length" in reading.warnings()[0]


def test_seconds_that_overlap_earlier_collectives_are_dropped_and_a_real_wait_is_kept(tmp_path):
    numbers = [*range(20), *range(30, 40)]
    lengths_us = {15: 9 * 10**6, 30: 10 * 10**6}
    write(tmp_path / "log", "".join(inspector_line(0, n, lengths_us.get(n, 900)) for n in numbers))
    telemetry = telemetry_of(tmp_path)
    kept = dict(telemetry.launches[0].collectives.select("seq", "duration_us").iter_rows())
    assert (kept[15], kept[30]) == (None, 10 * 10**6)
    assert "1 NCCL records claim a length" in telemetry.notes[0]


def test_a_transfer_has_its_peer_and_its_communicators_name(tmp_path):
    header = {"id": "0xab", "rank": 0, "n_ranks": 2, "comm_name": "PP"}
    sent = {"p2p": "Send", "p2p_sn": 3, "p2p_msg_size_bytes": 8, "p2p_exec_time_us": 5}
    text = inspector_line(0, 0, header=header, coll_perf=None, p2p_perf=sent | {"p2p_peer": 1})
    collectives = read(write(tmp_path / "log", text))[0][COLLECTIVES]
    assert collectives.select("op", "is_p2p", "peer", "description").row(0) == (
        "Send",
        True,
        1,
        "PP",
    )


def batch(rank, dropped=0):
    opening = inspector_line(rank, 0, coll_perf=None, dump_stats={"coll_dropped_total": dropped})
    return opening + "".join(inspector_line(0, seq, header=None, metadata=None) for seq in range(3))


def test_a_batchs_losses_are_told_and_its_header_outlasts_a_block(tmp_path):
    reading = Reading(Source(write(tmp_path / "log", batch(0, 5) + batch(1, 7))), TimeReader())
    collectives = inspector.read_blocks(reading, reading.source.blocks(100))
    assert collectives["comm_rank"].to_list() == [0, 0, 0, 1, 1, 1]
    assert "lost 12 records" in reading.warnings()[0]


def test_pieces_read_together_are_as_if_read_apart():
    headless = inspector_line(0, 9, header=None, metadata=None)
    texts = [batch(0, 5), headless, "", inspector_line(1, 0, -1) + "{torn\n", inspector_line(1, 1)]
    together, warned = inspector.read_pieces([text.encode() for text in texts])
    assert sorted(warned) == [0, 1, 3]
    for at, text in enumerate(texts):
        reading = Reading(Source(Path()), TimeReader())
        apart = inspector.read_blocks(reading, [text.encode()])
        assert together.filter(piece=at).drop("piece").equals(apart)
        assert (warned[at].warnings() if at in warned else []) == reading.warnings()


def test_a_batch_with_a_torn_header_is_not_given_to_the_batch_before(tmp_path):
    torn = batch(1).replace('"pid": 71', '"pi')
    frames, reading = read(write(tmp_path / "log", batch(0) * 2 + torn))
    assert (frames[COLLECTIVES]["comm_rank"].to_list(), reading.skipped) == ([0] * 6, 4)


def test_averages_give_ranks_and_bandwidth_and_say_that_they_name_no_rank(tmp_path):
    for gpu, rate in enumerate((400, 200)):
        write(tmp_path / f"{gpu}.prom", average_lines(gpu, rate))
    job = analysed(tmp_path)
    assert (job["ranks"], job["findings"]) == (2, [])
    assert has_note(job, "Unset NCCL_INSPECTOR_PROM_DUMP")
    assert has_note(job, "300.0 GB/s (200.0 to 400.0")


def test_a_batch_inherits_its_header(tmp_path):
    opening = json.loads(inspector_line(0, 0, coll_perf=None)) | {"dump_stats": {"dropped": 0}}
    batch = [inspector_line(0, seq, header=None, metadata=None) for seq in range(3)]
    _, reading = read(write(tmp_path / "log", json.dumps(opening) + "\n" + "".join(batch)))
    assert (reading.records, reading.skipped) == (3, 0)


def test_a_torn_last_line_is_named_and_the_rest_are_kept(tmp_path):
    text = "".join(inspector_line(0, seq) for seq in range(4))[:-30]
    _, reading = read(write(tmp_path / "log", text))
    assert (reading.records, reading.skipped) == (3, 1)
    assert reading.warnings()[0].startswith("skipped line 4: not JSON")


def test_an_impossible_duration_is_dropped_and_counted(tmp_path):
    text = inspector_line(0, 0) + inspector_line(0, 1, duration_us=2**64 - 5)
    _, reading = read(write(tmp_path / "log", text))
    assert "1 operations have an impossible length" in reading.warnings()[0]


def test_missing_records_lower_coverage(tmp_path):
    for rank, numbers in enumerate([range(10), (0, 1, 2, 7, 8, 9)]):
        write(tmp_path / f"{rank}.log", "".join(inspector_line(rank, seq) for seq in numbers))
    job = only_job(tmp_path)
    assert (job["collectives"], job["collective_coverage"]) == (10, 0.8)
    assert 4.9 < job["ledger"]["unknown"] < 5
    assert has_note(job, "16 of the 20")


@pytest.mark.parametrize("printed", ["inf", "-nan", "NaN"])
def test_a_bandwidth_that_could_not_be_computed_does_not_lose_its_record(tmp_path, printed):
    line = inspector_line(0, 1).replace('"coll_sn"', f'"coll_algobw_gbs": {printed}, "coll_sn"')
    reading = Reading(Source(write(tmp_path / "a.log", inspector_line(0, 0) + line)), TimeReader())
    assert inspector.read(reading)[COLLECTIVES]["duration_us"].to_list() == [900, 900]
    assert not reading.warnings()


def test_records_in_one_json_list_are_refused_with_the_remedy(tmp_path):
    with pytest.raises(InputError, match=r"one JSON list.*jq"):
        read(write(tmp_path / "a.log", f"[\n{inspector_line(0, 0)}]"))


def test_a_dump_names_a_time_that_is_none(tmp_path):
    entry = recorder_entry("0", 1, T0) | {"time_created_ns": None}
    write_dump(tmp_path / "trace_0", {"0": range(2)}, [entry])
    with pytest.raises(InputError, match="time_created_ns is 'None', not a time"):
        read(tmp_path / "trace_0")
