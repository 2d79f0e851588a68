import pytest

from support import has_note, only_job, report, run, write

HEADER = "JobID|State|Submit|Start|End|AllocTRES|JobName\n"
DAY = "2026-05-01T"


def row(job="100", state="COMPLETED", hours=(9, 10, 12), tres="gres/gpu=4", name="train"):
    times = "|".join(f"{DAY}{h:02}:00:00" if isinstance(h, int) else h for h in hours)
    return f"{job}|{state}|{times}|{tres}|{name}\n"


@pytest.fixture
def sacct(tmp_path):
    return lambda *rows, header=HEADER: write(tmp_path / "acct", header + "".join(rows))


def test_gpus_are_counted_once(sacct):
    tres = "cpu=8,gres/gpu:a100=2K,gres/gpu=2K,gres/gpumem=80,gres/gpuutil=99"
    assert only_job(sacct(row(tres=tres), row("100.0", tres=tres)))["gpu_hours"] == 2 * 2048


def test_the_scheduler_alone_gives_the_bill_and_no_goodput(sacct):
    job = only_job(sacct(row()), "--price", "2.5")
    assert (job["cost"], job["coverage"], job["ledger"]["unknown"]) == (20, 0, 8 * 3600)
    assert (job["goodput"], job["mfu"], job["steps"], job["ettr"]) == (None, None, None, None)
    assert job["scheduling_goodput"] == pytest.approx(2 / 3)


def test_a_pending_array_has_no_time(sacct):
    pending = row("7_[9-99%5]", "PENDING", (9, "Unknown", "Unknown"), tres="")
    jobs = report(sacct(pending, row("7_1")))["jobs"]
    assert [(j["state"], j["attempts"], j["gpu_hours"]) for j in jobs] == [
        ("COMPLETED", 1, 8),
        ("PENDING", 0, 0),
    ]


def test_a_cut_short_row_is_reported_and_spares_the_next(sacct):
    document = report(sacct(row("1"), "2|COMPLETED|2026\n", row("3")))
    assert [job["job_id"] for job in document["jobs"]] == ["1", "3"]
    assert document["inputs"][0]["warnings"] == ["skipped line 3: 3 fields where the header has 7"]


def test_a_cluster_that_does_not_track_gpus_gives_unknown(sacct):
    document = report(sacct(row(tres="cpu=96,node=1")))
    assert (document["jobs"][0]["gpu_hours"], document["jobs"][0]["ledger"]) == (None, None)
    assert "AccountingStorageTRES" in document["inputs"][0]["warnings"][0]
    assert only_job(sacct(row(tres="cpu=96,node=1")), "--gpus", "8")["gpu_hours"] == 16


def test_the_schedulers_count_outranks_the_flag(sacct):
    job = only_job(sacct(row()), "--gpus", "64")
    assert job["gpus"] == 4
    assert has_note(job, "--gpus 64 was not used")


def test_local_times_across_a_clock_change(sacct):
    path = sacct(row(hours=("2026-03-29T01:00:00", "2026-03-29T01:00:00", "2026-03-29T04:00:00")))
    job = only_job(path, "--tz", "Europe/Zurich")
    assert (job["gpu_hours"], job["start"]) == (8, "2026-03-29T00:00:00Z")


def test_no_header_needs_columns(sacct):
    path = sacct(row(), header="")
    assert "--columns" in run("report", path).stderr
    assert only_job(path, "--columns", HEADER.strip().replace("|", ","))["gpu_hours"] == 8


@pytest.mark.parametrize("order", [("a", "b"), ("b", "a")])
def test_the_later_snapshot_wins_whichever_is_imported_first(tmp_path, store, order):
    header = "JobID|State|Start|End|ElapsedRaw|AllocTRES\n"
    write(tmp_path / "a", f"{header}5|RUNNING|{DAY}10:00:00|Unknown|3600|gres/gpu=1\n")
    write(tmp_path / "b", f"{header}5|TIMEOUT|{DAY}10:00:00|{DAY}13:00:00|10800|gres/gpu=1\n")
    for name in order:
        run("import", tmp_path / name, "--store", store)
    job = only_job("--store", store)
    assert (job["state"], job["attempts"], job["gpu_hours"]) == ("TIMEOUT", 1, 3)


def test_a_run_id_in_the_comment_joins_resubmissions(sacct):
    rows = (
        row("1", "TIMEOUT", name="run=big team=nlp"),
        row("2", hours=(12, 13, 14), name="run=big"),
    )
    job = only_job(sacct(*rows, header=HEADER.replace("JobName", "Comment")))
    assert (job["job_id"], job["attempts"], job["team"]) == ("big", 2, "nlp")
