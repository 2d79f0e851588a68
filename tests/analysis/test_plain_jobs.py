"""Jobs analysed in bulk get exactly the results that they get one by one."""

import random

import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from flopledger.analytics.assembly.evidence import Evidence
from flopledger.analytics.pipeline import analyse
from flopledger.analytics.plain_jobs import plain_results
from flopledger.app import reporting
from flopledger.app.analysis import shelf
from flopledger.core.facts import ALLOCATIONS, FACT_TABLES, STREAMS
from flopledger.core.host_columns import expand_host_lists
from flopledger.core.hosts import expand_hosts
from flopledger.core.options import Options
from flopledger.core.results import JOBS, RESULT_TABLES
from flopledger.ingest.schedulers.slurm_values import STATES

from samples import megatron
from support import T0, report, write

FLAGS = [Options(), Options(price=2.3, gpus=4), Options(gpu="H100", seq_len=64), Options(job="one")]
HOSTS = ["", "n1", "N[08-10]", "a[1,3-4],b.x.org,r[1-2]n[5,7]", "a[1],a[1]"]


def rows_of(job, chance):
    """Mostly a job and its requeues, and now and then anything that a file could hold."""

    def mostly(usual, *others):
        return usual if chance.random() < 0.93 else chance.choice(others)

    at_s, stream = T0 + chance.randrange(10**6), chance.choice([0, 0, 1, 1, 2, 2, 3])
    gpus, user = chance.choice([None, 0, 1, 8, 16384]), f"u{chance.randrange(3)}"
    for _ in range(chance.choice([1, 1, 2, 3])):
        submit_s = at_s + mostly(0, -500, 10**5, 10**7)
        start_s = submit_s + mostly(chance.randrange(999), 0, -90)
        elapsed_s = mostly(chance.randrange(1, 200_000), 0, 0, None)
        at_s = start_s + (elapsed_s or 0)
        times_s = {"submit": submit_s, "start": start_s, "end": at_s}
        yield {name: mostly(time_s * 10**6, None) for name, time_s in times_s.items()} | {
            "stream": mostly(stream, 0, 1),
            "job": job,
            "cluster": mostly("alpha", "", "beta"),
            "elapsed_s": elapsed_s,
            "time_limit_s": chance.choice([None, 600, 86_400]),
            "state": chance.choice([*STATES[:5] * 4, *STATES, None, "ODD"]),
            "gpus": mostly(gpus, None, 0, 2),
            "hosts": chance.choice(HOSTS),
            "reason": mostly(None, "a step ended OUT_OF_MEMORY", "CANCELLED by 0"),
            "exit_code": chance.choice([None, 0, 1, 137]),
            "signal": mostly(0, None, 9),
            "failed_node": mostly(None, "n1"),
            "user": mostly(user, None, "", "other"),
            "team": chance.choice([None, "red", "blue"]),
            "provider": mostly(None, "east"),
            "gpu_model": chance.choice([None, None, "h100", "unheard of"]),
            "seq_len": mostly(None, 0, 128),
            "precision": mostly(None, "fp8"),
            "total_steps": mostly(None, 100),
            "run": mostly(None, "", f"run-{job}"),
        } | mostly({}, {"start": None, "elapsed_s": 0})  # fmt: skip


@pytest.mark.parametrize("seed", range(2))
def test_random_records_give_the_same_rows(seed):
    chance = random.Random(seed)
    rows = ALLOCATIONS.from_rows([row for n in range(500) for row in rows_of(str(n), chance)])
    streams = STREAMS.from_rows(
        [
            {"stream": key, "path": f"/{key}", "folder": "/", "format": "sacct", "imported": key}
            | {"options": flags.to_json(), "zone_assumed": key == 1}
            for key, flags in enumerate(FLAGS)
        ]
    )
    evidence, defaults = Evidence(), Options(price=1.5) if seed % 2 else Options()
    evidence.set_streams(streams)
    bulk = plain_results(rows, evidence.streams, defaults)
    facts = {table: table.empty() for table in FACT_TABLES} | {STREAMS: streams, ALLOCATIONS: rows}
    singly = analyse(facts, defaults=defaults)

    assert len(bulk[JOBS]) > 200
    assert len(bulk[JOBS].filter(pl.col("attempts") > 1)) > 40
    for table in RESULT_TABLES:
        theirs = singly[table].filter(pl.col("job_id").is_in(bulk[JOBS]["job_id"].implode()))
        assert_frame_equal(bulk[table], theirs, check_exact=True)


ranges = st.lists(st.sampled_from(["1", "07-11", "3-4"]), min_size=1, max_size=3).map(",".join)
items = st.lists(st.sampled_from(["a", "B-", ".x"]) | ranges.map("[{}]".format), max_size=3)


@settings(max_examples=30, deadline=None)
@given(st.lists(st.lists(items.map("".join), max_size=3).map(",".join), max_size=6))
def test_a_column_of_host_lists_expands_as_each_does(hostlists):
    found = expand_host_lists(pl.Series(hostlists, dtype=pl.String))
    assert found.to_list() == list(map(expand_hosts, hostlists))


def test_a_report_of_many_jobs_is_the_same_in_bulk(tmp_path, monkeypatch):
    def record(n):
        times = f"{T0 + n * 900}|{T0 + n * 900 + 600}"
        return f"{1000 + n}|{'NODE_FAIL' if n % 9 == 0 else 'FAILED'}|{times}|n{n % 9}|gres/gpu=8\n"

    header = "JobID|State|Start|End|NodeList|AllocTRES\n"
    write(tmp_path / "a" / "sacct", header + "".join(map(record, range(90))))
    write(tmp_path / "b" / "slurm-1001.out", "\n".join(megatron(from_s=910).lines))
    flags = "--price", 2, "--since", "2026-05-28T20:30:00Z"
    singly = report(tmp_path, *flags)
    monkeypatch.setattr(reporting, "_MANY_RECORDS", 50)
    monkeypatch.setattr(reporting, "analyse_all", None)
    monkeypatch.setattr(shelf, "FEWEST_JOBS", 50)
    assert report(tmp_path, *flags) == singly
    assert [job["job_id"] for job in singly["jobs"] if job["steps"]] == ["1001"]
    assert [one["kind"] for one in singly["findings"]] == ["lemon_node"]
