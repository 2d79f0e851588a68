"""Time and peak memory of `flopledger --help` and of a report on one Megatron log.

Each is shown beside what Python and the libraries cost alone.
"""

import json
import tempfile
from pathlib import Path

from flopledger.simulator.formats.megatron_log import MegatronLog

from harness import FLOPLEDGER, Cost, Runs, alternate, check, parser, row, run, run_python

STEPS = 2000
TIMERS_A_STEP = 10
OPEN_ENGINE = "import polars, clickhouse_connect; clickhouse_connect.get_client(interface='chdb')"


def simulated_log(path: Path, steps: int) -> Path:
    log = MegatronLog(batch=512, last_step=steps)
    log.launch(1_790_000_000, 64)
    for step in range(1, steps + 1):
        log.step(step, 1_790_000_060.5 + 8 * step, 8)
        for _ in range(TIMERS_A_STEP):
            log.timer("forward-backward", 7.5)
    return log.write(path)


def report(log: Path, steps: int) -> Cost:
    cost, printed = run(FLOPLEDGER, "report", "--json", log)
    check(json.loads(printed)["jobs"][0]["steps"] == steps, "the report lost steps")
    return cost


def show(work: str, ours: Runs, baseline_name: str, baseline: Runs) -> None:
    row(
        work,
        ours,
        peak_mb=ours.peak_mb,
        baseline=f"{baseline_name}: {baseline}, {baseline.peak_mb:.0f} MB",
        result=f"{ours.wall_s / baseline.wall_s:.1f} × the time",
    )


def main() -> None:
    flags = parser(__doc__, repeats=5).parse_args()
    ours, idle = alternate(
        flags.repeats, lambda: run(FLOPLEDGER, "--help")[0], lambda: run_python("")[0]
    )
    show("`flopledger --help`", ours, "Python, doing nothing", idle)
    steps = round(STEPS * flags.scale)
    with tempfile.TemporaryDirectory() as folder:
        log = simulated_log(Path(folder) / "train.log", steps)
        ours, empty = alternate(
            flags.repeats, lambda: report(log, steps), lambda: run_python(OPEN_ENGINE)[0]
        )
    work = f"`report`, a Megatron log of {steps * (TIMERS_A_STEP + 1):,} lines"
    show(work, ours, "Polars and an empty engine", empty)


if __name__ == "__main__":
    main()
