"""Active checks, from their text to findings, with no store."""

import json
from types import SimpleNamespace

import polars as pl
import pytest

from flopledger.analytics.health.check_findings import check_findings
from flopledger.analytics.health.checks import check_rows, judge
from flopledger.core.errors import InputError
from flopledger.core.facts import CHECK_RUNS
from flopledger.core.places import NO_PLACES
from flopledger.ingest.formats import detect
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Reading
from flopledger.ingest.source import Source

from health_samples import SIZES, diag_4, diag_before_4, nccl_run
from support import write


@pytest.fixture
def checked(tmp_path):
    def check(files, known=()):
        files = {"out": files} if isinstance(files, str) else files
        runs, streams = [], {}
        for stream, (name, text) in enumerate(files.items()):
            source = Source(write(tmp_path / name, text), f"/checks/{name}")
            frames = detect(source).read(Reading(source, TimeReader()))
            runs.append(frames[CHECK_RUNS].with_columns(stream=stream))
            streams[stream] = SimpleNamespace(path=source.name)
        trials = judge(pl.concat(runs), streams, known)
        return check_rows(trials), list(check_findings(trials, NO_PLACES).values())

    return check


NETWORK = "n1: Test NCCL failure common.cu:401 'remote process exited / '"
CUDA = "n2: Test CUDA failure common.cu:12 'uncorrectable ECC error encountered'"
MEMORY = "n2: Test CUDA failure common.cu:12 'out of memory'"


@pytest.mark.parametrize(
    ("change", "verdict", "blamed"),
    [
        ({}, "passed", None),
        ({"gb_per_s": [20, 60, 110, 50, 150, 180, 190, 195]}, "passed", None),
        ({"gb_per_s": [90, 95, 95, 90, 70, 40, 20, 10]}, "slow", ["n1", "n2"]),
        ({"wrong": 3}, "failed", ["n1", "n2"]),
        ({"error": NETWORK}, "failed", ["n1", "n2"]),
        ({"error": CUDA}, "failed", ["n2"]),
        ({"error": MEMORY}, "incomplete", None),
        ({"error": "#"}, "incomplete", None),
    ],
)
def test_one_run_by_itself(checked, change, verdict, blamed):
    (row,), findings = checked(nccl_run(["n1", "n2"], **change))
    assert (row["verdict"], row["test"], row["hosts"]) == (verdict, "all_reduce", ["n1", "n2"])
    assert [finding.hosts for finding in findings] == ([] if blamed is None else [blamed])


@pytest.mark.parametrize("tag", ["[1,0]<stdout>:", " 0: ", "n1: ", "2026-05-01T10:00:00.1Z "])
def test_a_launchers_prefix_does_not_matter(checked, tag):
    (row,), _ = checked(nccl_run(["n1", "n2"], 123.25, tag=tag))
    assert (row["verdict"], row["bus_gb_per_s"], row["hosts"]) == ("passed", 123.25, ["n1", "n2"])


SIZE = f"{2**31}  {2**29}  float"


@pytest.mark.parametrize(
    "row",
    [
        f"{SIZE} sum -1 63896 34.44 60.26 0 63959 34.30 60.03 0",
        f"{SIZE} sum 63896 34.44 60.26 5e-07 63959 34.30 60.03 5e-07",
        f"{SIZE} 63896 34.44 60.26 N/A 63959 34.30 60.03 N/A",
        f"{SIZE} 0 63896 34.44 60.26 0e+00 63959 34.30 60.03 0e+00",
        f"{SIZE} none -1 1.6e+07 34.44 60.26 0 1.7e+07 34.30 60.03 N/A 2026-05-01 10:00:00",
        f"{SIZE} sum -1 9.1 34.44 60.26 0 8.1 9.9 9.8 1.2 9.2 34.3 60.03 0 8 9 9 1",
        f"{SIZE} sum -1n1:7:7 [0] NCCL INFO 1 2 3 4\n 9.1 34.44 60.26 0n1:7:7 [0] NCCL INFO x\n",
    ],
    ids=["2.12", "no-root", "no-op", "no-op-but-root", "timestamps", "iterations", "debug"],
)
def test_each_layout_of_a_row(checked, row):
    (found,), _ = checked(nccl_run(["n1"], error=f"{row}\n# Out of bounds values : 0 OK"))
    assert (found["verdict"], found["bus_gb_per_s"]) == ("passed", 60.26)


def test_the_json_of_nccl_tests(checked):
    result = {"time": 9.0, "alg_bw": 30.0, "bus_bw": 52.5, "nwrong": 2.0}
    device = {"rank": 0, "group": 0, "pid": 5, "hostname": "n1", "device_info": "H100"}
    document = {
        "args": ["./all_gather_perf"],
        "config": {"nthreads": 1, "minimum_bytes": 8, "devices": [device]},
        "results": [{"size": SIZES[-1], "out_of_place": result, "in_place": None}],
        "out_of_bounds": {"count": 2, "okay": False},
    }
    (row,), _ = checked(json.dumps(document))
    assert (row["test"], row["verdict"], row["bus_gb_per_s"]) == ("all_gather", "failed", 52.5)


def test_a_slow_node_stands_out_from_its_peers_but_not_from_other_tests(checked):
    speeds = {"n1": 480, "n2": 474, "n3": 300, "n4": 455}
    files = {host: nccl_run([host] * 8, speed) for host, speed in speeds.items()}
    files |= {"few": nccl_run(["n5"] * 2, 200), "other": nccl_run(["n6"] * 8, 90, "alltoall")}
    _, (finding,) = checked(files)
    assert finding.hosts == ["n3"]
    assert "300, 63% of the median of 4 like tests" in finding.evidence[0]


def pairs(names, speed):
    return {
        f"{a}_{b}": nccl_run([a, b], speed(a, b)) for n, a in enumerate(names) for b in names[:n]
    }


def test_pairwise_runs_blame_the_node_and_clear_its_partners(checked):
    names = [f"n{n}" for n in range(6)]
    _, (finding,) = checked(pairs(names, lambda *pair: 12 if "n4" in pair else 48))
    assert (finding.hosts, finding.summary[-10:]) == (["n4"], "in 5 runs.")
    _, (finding,) = checked(pairs(names, lambda *pair: 12 if pair == ("n3", "n1") else 48))
    assert (finding.hosts, "switches and cables" in finding.action) == ([], True)


def test_a_cluster_with_a_slower_network_is_not_at_fault(checked):
    fast = pairs([f"ib-{n}" for n in range(5)], lambda *_: 48)
    assert checked(fast | pairs([f"eth-{n}" for n in range(3)], lambda *_: 12))[1] == []


def test_a_node_is_judged_against_its_own_past(checked):
    files = {f"2026-05-0{day}.log": nccl_run(["n1"], 480 - day) for day in (1, 2)}
    assert checked(files)[1] == []
    files["2026-05-03.log"] = nccl_run(["n1"], 350)
    rows, (finding,) = checked(files)
    assert (finding.hosts, round(rows[-1]["of_history"], 2)) == (["n1"], 0.73)
    assert "repaired" in finding.action
    _, (finding,) = checked(files | {"2026-05-04.log": nccl_run(["n1"], 479.5)})
    assert "passed the test since" in finding.action


ECC = "A double-bit error on GPU 2"
FAILURES = {
    "1": diag_before_4(
        [
            {"gpu_ids": "0,1", "status": "PASS"},
            {"gpu_ids": "2", "status": "FAIL", "warnings": [ECC]},
        ]
    ),
    "2": diag_before_4([None, {"gpu_ids": "2", "status": "Fail", "warnings": ECC}]),
    "3": diag_before_4(
        [{"gpu_id": "2", "status": "Fail", "warnings": [{"warning": ECC, "error_id": 4}]}]
    ),
    "3-deployment": diag_before_4(
        [{"gpu_id": 2, "status": "Fail", "warnings": [{"warnings": ECC}]}]
    ),
    "4": diag_4({2: (4, 2, ECC)}),
    "noise": f"Warning: no host engine {{\n{diag_4({2: (4, 2, ECC)})}exit 226\n",
    "iterations": json.dumps(
        {"iterations": [json.loads(diag_4()), json.loads(diag_4({2: (4, 2, ECC)}))]}
    ),
}


@pytest.mark.parametrize("version", FAILURES)
def test_each_version_of_the_diagnostic(checked, version):
    _, (finding,) = checked({"diag_gpu-7.json": FAILURES[version]}, known=["gpu-7", "gpu"])
    assert (finding.hosts, finding.gpus) == (["gpu-7"], ["gpu-7/2"])
    assert ECC in finding.evidence[0]


def test_a_diagnostic_that_passes_or_skips_finds_nothing(checked):
    rows, findings = checked(
        {"a": diag_4(), "b": diag_before_4([{"gpu_id": "0", "status": "Skip"}])}
    )
    assert (sorted(row["verdict"] for row in rows), findings) == (["incomplete", "passed"], [])


def test_a_wrong_setting_blames_no_gpu(checked):
    (row,), (finding,) = checked(diag_4({0: (29, 5, "Persistence mode is off")}, hostname="n1"))
    assert (row["verdict"], finding.hosts, finding.gpus) == ("misconfigured", [], [])


def test_a_gpu_that_passes_slowly_among_the_nodes_of_one_pdsh(checked):
    texts = {"n1": diag_4(), "n2": diag_4(gigaflops=(50_100, 35_000, 49_000, 50_500))}
    text = "".join(f"{host}: {line}\n" for host in texts for line in texts[host].splitlines())
    rows, (finding,) = checked(text)
    assert (len(rows), finding.gpus) == (2, ["n2/1"])


def test_a_diagnostic_that_is_cut_short_is_refused(checked):
    with pytest.raises(InputError, match=r"line \d+: not JSON"):
        checked(diag_4()[:-200])
