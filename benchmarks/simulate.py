"""CPU time and peak memory of `flopledger simulate`, each beside a baseline from the same run.

The baseline is Python's own json.dumps, writing as many Inspector records one by one.
Usage: python benchmarks/simulate.py. It needs 3 GB in the temporary folder.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import harness

FLOPLEDGER = str(Path(sys.executable).with_name("flopledger"))
RUNS = {
    "4,096 ranks, 24 steps": "--gpus 4096 --steps 24 --fault slow_rank",
    "16,384 ranks, 24 steps": "--gpus 16384 --steps 24 --fault slow_rank",
    "A week of 4,096 GPUs": "--scenario fleet",
}
BASELINE_RECORDS = 100_000


def baseline_s(line: bytes, path: Path) -> float:
    """For one record."""
    record, began_s = json.loads(line), time.process_time()
    with path.open("w") as file:
        file.writelines(json.dumps(record) + "\n" for _ in range(BASELINE_RECORDS))
    return (time.process_time() - began_s) / BASELINE_RECORDS


def main() -> None:
    print("| Run | Inspector records | CPU s | Peak MB | CPU ÷ baseline |\n|---|---|---|---|---|")
    for name, flags in RUNS.items():
        with tempfile.TemporaryDirectory() as folder:
            cost, _ = harness.run(FLOPLEDGER, "simulate", folder, *flags.split())
            files = list(Path(folder).glob("nccl-inspector-*/*"))
            records = sum(file.read_bytes().count(b"\n") for file in files)
            each_s = baseline_s(files[0].read_bytes().splitlines()[0], Path(folder, "baseline"))
        cpu_s, peak_mb = cost.cpu_s, cost.peak_mb
        ratio = cpu_s / (records * each_s)
        print(f"| {name} | {records:,} | {cpu_s:.1f} | {peak_mb:,.0f} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
