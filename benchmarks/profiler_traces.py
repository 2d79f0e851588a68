"""From PyTorch profiler traces to the slow rank, beside HolisticTraceAnalysis on the same files.

Each is a whole command, with its imports and helper processes; the peak is its largest process's.
There are 8 ranks, because with more the peer first parses one file again to size its pool.
The first run installs the peer from PyPI into `build/hta` (500 MB), unless `--hta` or
FLOPLEDGER_BENCH_HTA names a Python that has it.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from kineto_traces import write_traces

from harness import FLOPLEDGER, Cost, alternate, check, growth, parser, row, run

RANKS, STEPS, SLOW_RANK = 8, 16, 5
TARGET = 5
HTA_PACKAGES = ("HolisticTraceAnalysis==0.5.0", "pandas<3")
HTA_FOLDER = Path(__file__).resolve().parents[1] / "build" / "hta"
HTA = """
import logging, sys
logging.disable()
from hta.trace_analysis import TraceAnalysis
print(TraceAnalysis(trace_dir=sys.argv[1]).get_potential_stragglers(num_candidates=1))
"""
HTA_VERSION = "from importlib.metadata import version; print(version('HolisticTraceAnalysis'))"


def installed_peer() -> str | None:
    """Its Python, or None if it cannot be installed. The installer says why."""
    python, marker = str(HTA_FOLDER / "bin" / "python"), HTA_FOLDER / "installed.txt"
    wanted = " ".join([sys.version, *HTA_PACKAGES])
    if marker.exists() and marker.read_text() == wanted:
        return python
    print(f"Installing {HTA_PACKAGES[0]} into {HTA_FOLDER}", file=sys.stderr)
    shutil.rmtree(HTA_FOLDER, ignore_errors=True)
    if uv := shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv"):
        make = [uv, "venv", "--quiet", "--python", sys.executable]
        install = [uv, "pip", "install", "--python", python, "--compile-bytecode"]
    else:
        make, install = [sys.executable, "-m", "venv"], [python, "-m", "pip", "install"]
    for command in ([*make, str(HTA_FOLDER)], [*install, "--quiet", *HTA_PACKAGES]):
        if subprocess.run(command, stdout=sys.stderr).returncode:
            return None
    marker.write_text(wanted)
    return python


def reported(folder: Path) -> Cost:
    cost, printed = run(FLOPLEDGER, "report", "--json", folder)
    (job,) = json.loads(printed)["jobs"]
    blamed = [(one["kind"], one["ranks"]) for one in job["findings"] if one["ranks"]]
    check(blamed == [("slow_rank", [SLOW_RANK])], f"{blamed}, and not rank {SLOW_RANK}")
    return cost


def by_peer(python: str, folder: Path) -> Cost:
    cost, printed = run(python, "-c", HTA, folder)
    check(printed.split()[-1] == f"[{SLOW_RANK}]", f"the peer's {printed}")
    return cost


@contextmanager
def written(scale: float) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        write_traces(Path(name), RANKS, max(round(STEPS * scale), 8), SLOW_RANK)
        yield Path(name)


def costs_at(scale: float) -> dict[str, Cost]:
    with written(scale) as folder:
        return {"Profiler traces, from files to verdict": reported(folder)}


def main() -> None:
    arguments = parser(__doc__, repeats=2, has_growth=True)
    arguments.add_argument("--hta", default=os.environ.get("FLOPLEDGER_BENCH_HTA"))
    flags = arguments.parse_args()
    if flags.growth:
        growth(costs_at, flags.scale)
        return
    hta = flags.hta or installed_peer()
    with written(flags.scale) as folder:
        size_mb = sum(file.stat().st_size for file in folder.iterdir()) / 1e6
        peers = [partial(by_peer, hta, folder)] if hta else []
        ours, *others = alternate(flags.repeats, partial(reported, folder), *peers)
    work = f"Profiler traces, from files to verdict ({RANKS} ranks, {size_mb:,.0f} MB)"
    target = f"{TARGET} × as fast"
    if not hta:
        baseline = "not run: HolisticTraceAnalysis could not be installed"
        row(work, ours, peak_mb=ours.peak_mb, baseline=baseline, target=target)
        return
    (peer,), version = others, run(hta, "-c", HTA_VERSION)[1].strip()
    row(
        work,
        f"{ours}, {ours.cpu_s:.1f} CPU-s",
        peak_mb=ours.peak_mb,
        baseline=f"HolisticTraceAnalysis {version}: {peer}, {peer.cpu_s:.1f} CPU-s",
        result=f"{peer.wall_s / ours.wall_s:.1f} × as fast",
        target=target,
        is_met=peer.wall_s / ours.wall_s >= TARGET,
    )


if __name__ == "__main__":
    main()
