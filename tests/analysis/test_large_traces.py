"""Inspector files with too many records for memory are judged in segments."""

import pytest

from flopledger.analytics.segments import files
from flopledger.sql.store import Store

from support import has_note, only_job, run

JOB = "--gpus=8", "--layout=tensor=2,microbatches=1,blocks=1", "--formats=inspector"


def whole_and_cut(folder, monkeypatch, *flags):
    """The job both ways, and the most records that were read at once the second way, as a share."""
    run("simulate", folder, *JOB, *flags)
    whole, sizes, read = only_job(folder), [], Store.read_traces
    records = sum(file.read_bytes().count(b"\n") for file in folder.glob("*/*"))

    def counting(*arguments):
        sizes.append(len(rows := read(*arguments)))
        return rows

    monkeypatch.setattr(files, "MOST_RECORDS", records // 3 + 1)
    monkeypatch.setattr(Store, "read_traces", counting)
    return whole, only_job(folder), max(sizes) / records


def test_segments_blame_and_price_as_the_whole_does(tmp_path, monkeypatch):
    flags = "--steps=90", "--step-s=12", "--fault=slow_rank:size=0.25,rank=5"
    whole, cut, share = whole_and_cut(tmp_path / "job", monkeypatch, *flags)
    assert share < 0.36
    assert (has_note(whole, "segments"), has_note(cut, "judged in 3 segments")) == (False, True)
    (ours,), (theirs,) = ([f for f in job["findings"] if f["ranks"]] for job in (cut, whole))
    assert (ours["kind"], ours["ranks"], ours["hosts"]) == ("slow_rank", [5], theirs["hosts"])
    assert ours["cost_gpu_hours"] == pytest.approx(theirs["cost_gpu_hours"], rel=0.02)
    for name in ("slowdown", "steps", "median_step_s", "goodput"):
        assert cut[name] == pytest.approx(whole[name], rel=0.02)
    for name in ("collectives", "collective_coverage", "ranks", "gpu_hours", "attempts"):
        assert cut[name] == pytest.approx(whole[name])


@pytest.mark.parametrize("length", [("--steps=30",), ("--steps=30", "--step-s=40")])
def test_a_short_job_and_one_of_long_steps_stay_whole(tmp_path, monkeypatch, length):
    whole, cut, _ = whole_and_cut(tmp_path / "job", monkeypatch, *length, "--fault=slow_rank")
    assert any(finding["kind"] == "slow_rank" for finding in whole["findings"])
    assert cut == whole
