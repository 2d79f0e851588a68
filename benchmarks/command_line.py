"""Time and peak memory of `flopledger --help` and of a report on one Megatron log.

Each is shown beside a baseline from the same run: what Python and the libraries cost alone.
Usage: python benchmarks/command_line.py [LOG]. With no LOG, a simulated one is used.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from flopledger.simulator.megatron_log import MegatronLog

REPEATS = 7
STEPS = 2000
FLOPLEDGER = str(Path(sys.executable).with_name("flopledger"))
OPEN_ENGINE = "import polars, clickhouse_connect; clickhouse_connect.get_client(interface='chdb')"


def measure(command: list[str]) -> tuple[float, float]:
    """Seconds, and peak resident megabytes."""
    began_s = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed")
    return time.perf_counter() - began_s, usage.ru_maxrss * 1024 / 1e6


def compare(name: str, command: list[str], baseline_name: str, baseline: list[str]) -> None:
    measure(command)  # fills the page cache
    runs = [(measure(command), measure(baseline)) for _ in range(REPEATS)]
    medians = []
    for label, results in zip((name, baseline_name), zip(*runs, strict=True), strict=True):
        seconds = sorted(result[0] for result in results)
        peak_mb = max(result[1] for result in results)
        medians.append((statistics.median(seconds), peak_mb))
        spread = f"({seconds[0]:.2f} to {seconds[-1]:.2f})"
        print(f"{label:32}{medians[-1][0]:6.2f} s {spread}{peak_mb:6.0f} MB")
    ours, theirs = medians
    print(f"{'ratio':32}{ours[0] / theirs[0]:6.2f}{ours[1] / theirs[1]:23.2f}\n")


def simulated_log(path: Path) -> Path:
    log = MegatronLog(batch=512, last_step=STEPS)
    log.launch(1_790_000_000, 64)
    for step in range(1, STEPS + 1):
        log.step(step, 1_790_000_060.5 + 8 * step, 8)
        for _ in range(10):
            log.timer("forward-backward", 7.5)
    return log.write(path)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        log = sys.argv[1] if sys.argv[1:] else str(simulated_log(Path(folder) / "train.log"))
        compare(
            "flopledger --help",
            [FLOPLEDGER, "--help"],
            "python, doing nothing",
            [sys.executable, "-c", ""],
        )
        compare(
            "flopledger report LOG",
            [FLOPLEDGER, "report", log],
            "Polars and an empty engine",
            [sys.executable, "-c", OPEN_ENGINE],
        )


if __name__ == "__main__":
    main()
