import polars as pl
import pytest

from flopledger.core.errors import InputError

from pipeline_samples import META, parquet, pipeline_rows
from storeless import analysed, read
from support import DATA, blamed, expected, has_note, needs_data, report, write
from toy_ranks import kinds

WHAT_IF = DATA / "stragglers" / "whatif"


def saved(folder, rows):
    (folder / "trace-x.parquet").write_bytes(parquet(rows))
    return folder / "trace-x.parquet"


def took_s(rows):
    return (
        rows.group_by("step").agg(end=(pl.col("start_ts") + pl.col("duration")).max())["end"].sum()
    )


def test_a_slow_worker_is_priced_at_what_its_twin_saves(tmp_path):
    rows = pipeline_rows(lambda stage, replica, *_: 1.5 if (stage, replica) == (1, 2) else 1)
    write(tmp_path / "meta-x.yaml", META)
    job = analysed(saved(tmp_path, rows))
    assert (kinds(job), job["gpus"], job["steps"]) == ([("slow_rank", [10])], 12, 8)
    lost_gpu_s = 12 * (took_s(rows) - took_s(pipeline_rows()))
    assert job["findings"][0]["cost_gpu_hours"] * 3600 == pytest.approx(lost_gpu_s, rel=0.03)


def test_a_healthy_trace_with_no_meta_file(tmp_path):
    path = saved(tmp_path, pipeline_rows())
    assert "stand for 2 GPUs" in read(path)[1].warnings()[0]
    job = analysed(path)
    assert (job["findings"], job["slowdown"]) == ([], pytest.approx(1, abs=0.01))


def test_a_missing_worker_is_said_to_be_missing(tmp_path):
    job = analysed(saved(tmp_path, pipeline_rows().filter(pl.col("rank") != 4)))
    assert (job["findings"], has_note(job, "5 of the 6 pairs")) == ([], True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda rows: rows.drop("optype", "stage"), "no column stage, optype"),
        (lambda rows: rows.with_columns(duration=float("nan")), "row 1: a value is missing"),
        (lambda rows: rows.with_columns(rank=0), "do not match one to one"),
        (lambda rows: rows.clear(), "holds no operations"),
    ],
)
def test_bad_tables_are_refused_with_the_cause(tmp_path, damage, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, damage(pipeline_rows(steps=1))))


@needs_data
def test_the_published_traces_are_two_jobs_with_the_published_verdicts():
    slow, uneven = report(*WHAT_IF.glob("trace-*"))["jobs"]
    assert (kinds(slow), kinds(uneven)) == ([("slow_rank", [0])], [("stage_imbalance", [])])
    assert "stage 3 is overloaded" in uneven["findings"][0]["summary"]
    for job in (slow, uneven):
        truth = expected("stragglers")[f"whatif/{job['job_id']}.parquet"]
        assert job["slowdown"] == pytest.approx(truth["slowdown_S"], rel=0.001)
        assert job["gpus"] == truth["layout"]["world_size"]


@needs_data
@pytest.mark.parametrize(("name", "ranks"), [("AR", [0]), ("ST", [])])
def test_the_published_verdicts_hold_with_skewed_clocks(tmp_path, name, ranks):
    rows = pl.read_parquet(WHAT_IF / f"trace-{name}.parquet")
    skew_s = (pl.col("rank").cast(pl.Float64) * 1.7).sin() * 0.1 * 2**0.5
    job = analysed(saved(tmp_path, rows.with_columns(pl.col("start_ts") + skew_s)))
    assert (len(job["findings"]), blamed(job, "slow_rank")) == (1, ranks)
    truth = expected("stragglers")[f"whatif/trace-{name}.parquet"]
    assert job["slowdown"] == pytest.approx(truth["slowdown_S"], rel=0.001)
