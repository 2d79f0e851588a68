"""The rate of the Inspector's and the profiler's readers, each beside a baseline in the same run.

Usage: python benchmarks/trace_readers.py [--hta PYTHON] [--traces FOLDER]

The Inspector's baseline is a bare `polars.read_ndjson`. The profiler's is `json.load`, and with
`--hta`, a Python that has HolisticTraceAnalysis, its loading of the same traces. With no FOLDER,
the traces are made here.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import polars as pl

from flopledger.ingest.formats import detect
from flopledger.ingest.parsing.times import TimeReader
from flopledger.ingest.reading import Reading
from flopledger.ingest.source import Source

REPEATS = 3
RANKS, RECORDS_A_RANK, KERNELS_A_RANK = 4, 100_000, 40_000
T0_US = 1_790_000_000_000_000
# Each is timed in a process of its own, after its imports, and prints seconds and peak megabytes.
TIMED = """
import pathlib, resource, sys, time
{imports}
files = sorted(pathlib.Path(sys.argv[1]).iterdir())
began_s = time.perf_counter()
{work}
own_kb = pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
peaks_kb = int(own_kb), resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(time.perf_counter() - began_s, max(peaks_kb) * 1024 / 1e6)
"""
OURS = TIMED.format(imports="from trace_readers import read", work="for f in files: read(f)")
JSON = TIMED.format(
    imports="import gzip, json",
    work="for f in files: json.load((gzip.open if f.suffix == '.gz' else open)(f))",
)
HTA = TIMED.format(
    imports="from hta.trace_analysis import TraceAnalysis",
    work="TraceAnalysis(trace_dir=sys.argv[1])",
)


def read(path: Path) -> None:
    source = Source(path)
    detect(source).read(Reading(source, TimeReader()))


def write_inspector(path: Path, rank: int) -> None:
    header = {"id": "0xec4ad54506d878", "rank": rank, "n_ranks": RANKS, "nnodes": 1}
    with path.open("w") as file:
        for seq in range(RECORDS_A_RANK):
            metadata = {
                "inspector_output_format_version": "v4.0",
                "git_rev": "",
                "rec_mechanism": "nccl_profiler_interface",
                "dump_timestamp_us": T0_US + 1000 * seq,
                "hostname": "gpu-01",
                "pid": 7000 + rank,
            }
            timing = {
                "coll": "AllReduce",
                "coll_sn": seq,
                "coll_msg_size_bytes": 2**24,
                "coll_exec_time_us": 400 + seq % 97,
                "coll_timing_source": "kernel_gpu",
                "coll_algobw_gbs": 41.943040,
                "coll_busbw_gbs": 62.914560,
            }
            record = {"header": header, "metadata": metadata, "coll_perf": timing}
            file.write(json.dumps(record, separators=(",", ":")) + "\n")


def write_trace(path: Path, rank: int) -> None:
    events = []

    def add(cat: str, name: str, at_us: int, duration_us: int, **args: object) -> None:
        where = {"pid": 0, "tid": 7} if cat == "kernel" else {"pid": 7000, "tid": 7000}
        timing = {"ts": T0_US + at_us, "dur": duration_us, "args": args}
        events.append({"ph": "X", "cat": cat, "name": name, **where, **timing})

    for n in range(KERNELS_A_RANK):
        if not n % 5000:
            add("user_annotation", f"ProfilerStep#{n // 5000}", 100 * n, 500_000)
        shapes = {"Input Dims": [[4096, 4096], [4096, 4096]], "Input type": ["float", "float"]}
        add("cpu_op", "aten::mm", 100 * n + 1, 20, **{"External id": n}, **shapes)
        add("cuda_runtime", "cudaLaunchKernel", 100 * n + 5, 5, correlation=n + 1, cbid=211)
        name = "ampere_sgemm_128x64_nn" if n % 50 else "ncclKernel_AllReduce_RING_LL_Sum_float"
        launch = {"grid": [8, 1, 1], "block": [640, 1, 1], "registers per thread": 96}
        add("kernel", name, 100 * n + 15, 80, device=0, stream=7, correlation=n + 1, **launch)
    info = {"backend": "nccl", "rank": rank, "world_size": RANKS}
    path.write_text(
        json.dumps({"schemaVersion": 1, "distributedInfo": info, "traceEvents": events})
    )


def median_s(work: Callable[[Path], object], files: list[Path]) -> float:
    lengths_s = []
    for _ in range(REPEATS):
        began_s = time.perf_counter()
        for file in files:
            work(file)
        lengths_s.append(time.perf_counter() - began_s)
    return statistics.median(lengths_s)


def measure(python: str, script: str, folder: Path) -> tuple[float, float]:
    command = [python, "-c", script, str(folder)]
    runs = []
    for _ in range(REPEATS):
        done = subprocess.run(
            command, cwd=Path(__file__).parent, capture_output=True, text=True, check=True
        )
        seconds, peak_mb = map(float, done.stdout.splitlines()[-1].split())
        runs.append((seconds, peak_mb))
    return statistics.median_low(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hta")
    parser.add_argument("--traces", type=Path)
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch) / f"gpu-01-pid{7000 + rank}.log" for rank in range(RANKS)]
        for rank, file in enumerate(files):
            write_inspector(file, rank)
        ours_s, bare_s = median_s(read, files), median_s(pl.read_ndjson, files)
        for name, seconds in (("Inspector reader", ours_s), ("polars.read_ndjson", bare_s)):
            print(f"{name:24}{RANKS * RECORDS_A_RANK / seconds:12,.0f} records/s")
        print(f"{'ratio':24}{bare_s / ours_s:12.2f}\n")

        traces = flags.traces.resolve() if flags.traces else Path(scratch) / "traces"
        for rank in range(0 if flags.traces else RANKS):
            traces.mkdir(exist_ok=True)
            write_trace(traces / f"rank-{rank}.json", rank)
        ours_s, ours_mb = measure(sys.executable, OURS, traces)
        print(f"{'profiler reader':24}{ours_s:8.2f} s{ours_mb:7.0f} MB")
        baselines = [("json.load", sys.executable, JSON), ("HolisticTraceAnalysis", flags.hta, HTA)]
        for name, python, script in baselines[: 2 if flags.hta else 1]:
            seconds, peak_mb = measure(python, script, traces)
            print(
                f"{name:24}{seconds:8.2f} s{peak_mb:7.0f} MB{seconds / ours_s:7.1f} times as long"
            )


if __name__ == "__main__":
    main()
