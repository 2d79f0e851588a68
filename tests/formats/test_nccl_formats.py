import json
import pickle
from pathlib import Path

from flopledger.simulator.formats.flight_recorder import write_dump

from samples import inspector_line
from support import has_note, only_job, report, run, write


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
    assert only_job(tmp_path)["ranks"] == 6


def test_a_dump_whose_name_gives_no_possible_rank_is_refused(tmp_path):
    write_dump(tmp_path / "trace", {"0": range(4)}, [])
    write_dump(tmp_path / "trace_2026", {"0": range(4)}, [])
    errors = run("report", tmp_path).stderr
    assert "trace: a dump does not hold its rank" in errors
    assert "its name says rank 2026" in errors


def test_a_batch_inherits_its_header(tmp_path):
    opening = json.loads(inspector_line(0, 0, coll_perf=None)) | {"dump_stats": {"dropped": 0}}
    batch = [inspector_line(0, seq, header=None, metadata=None) for seq in range(3)]
    document = report(write(tmp_path / "n1-pid70.log", json.dumps(opening) + "\n" + "".join(batch)))
    assert (document["jobs"][0]["collectives"], document["inputs"][0]["skipped"]) == (3, 0)


def test_a_torn_last_line_is_named_and_the_rest_are_kept(tmp_path):
    text = "".join(inspector_line(0, seq) for seq in range(4))[:-30]
    (read,) = report(write(tmp_path / "n1-pid70.log", text))["inputs"]
    assert (read["records"], read["skipped"]) == (3, 1)
    assert read["warnings"][0].startswith("skipped line 4: not JSON")


def test_an_impossible_duration_is_dropped_and_counted(tmp_path):
    text = inspector_line(0, 0) + inspector_line(0, 1, duration_us=2**64 - 5)
    (read,) = report(write(tmp_path / "n1-pid70.log", text))["inputs"]
    assert "1 operations have an impossible length" in read["warnings"][0]


def test_missing_records_lower_coverage(tmp_path):
    for rank, numbers in enumerate([range(10), (0, 1, 2, 7, 8, 9)]):
        write(tmp_path / f"{rank}.log", "".join(inspector_line(rank, seq) for seq in numbers))
    job = only_job(tmp_path)
    assert (job["collectives"], job["collective_coverage"]) == (10, 0.8)
    assert 4.9 < job["ledger"]["unknown"] < 5
    assert has_note(job, "16 of the 20")
