"""What the speed benchmarks share: measuring, alternating with a baseline, and the table."""

import argparse
import compileall
import importlib.util
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from functools import cache
from pathlib import Path

FLOPLEDGER = str(Path(sys.executable).with_name("flopledger"))
HEADER = (
    "| Work | Ours | Peak memory | Baseline | Result | Target | Met |\n"
    "|---|---|---|---|---|---|---|"
)
GROWTH = 10
GROWTH_HEADER = (
    f"| Work | Usual size | {GROWTH} times it | Time | CPU | Memory | No faster than the input |\n"
    "|---|---|---|---|---|---|---|"
)
# A child starts with its parent's peak memory, so a small process stands between them.
_LAUNCHER = """
import os, sys, time
began_s = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ), 0)
peak_mb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
cost = [time.perf_counter() - began_s, usage.ru_utime + usage.ru_stime, peak_mb]
os.write(int(sys.argv[1]), repr(cost).encode())
sys.exit(bool(status))
"""


@dataclass(frozen=True)
class Cost:
    wall_s: float
    cpu_s: float
    peak_mb: float

    def __str__(self) -> str:
        return f"{self.wall_s:.1f} s, {self.cpu_s:.1f} CPU-s, {self.peak_mb:,.0f} MB"


@dataclass(frozen=True)
class Runs:
    costs: Sequence[Cost]

    @property
    def wall_s(self) -> float:
        return statistics.median(cost.wall_s for cost in self.costs)

    @property
    def cpu_s(self) -> float:
        return statistics.median(cost.cpu_s for cost in self.costs)

    @property
    def peak_mb(self) -> float:
        return max(cost.peak_mb for cost in self.costs)

    def __str__(self) -> str:
        walls_s = [cost.wall_s for cost in self.costs]
        spread = f" ({min(walls_s):.2f} to {max(walls_s):.2f})" if len(walls_s) > 1 else ""
        return f"{self.wall_s:.2f} s{spread}"


@cache
def _compile() -> None:
    """As an ordinary install does, and the peers' did. An editable one leaves it to each start."""
    package = importlib.util.find_spec("flopledger")
    for folder in (package and package.submodule_search_locations) or ():
        compileall.compile_dir(folder, quiet=2)


def run(*command: object) -> tuple[Cost, str]:
    """What a program cost, and what it printed. One that fails ends the benchmark."""
    _compile()
    reader, writer = os.pipe()
    launcher = [sys.executable, "-S", "-c", _LAUNCHER, str(writer), *map(str, command)]
    done = subprocess.run(launcher, pass_fds=[writer], stdout=subprocess.PIPE, text=True)
    os.close(writer)
    with os.fdopen(reader) as cost:
        check(done.returncode == 0, f"{command} failed")
        return Cost(*json.load(cost)), done.stdout


def run_python(code: str, *arguments: object) -> tuple[Cost, str]:
    return run(sys.executable, "-c", code, *arguments)


def alternate(repeats: int, *measures: Callable[[], Cost]) -> list[Runs]:
    """Taking turns gives each the same share of whatever else slows the machine."""
    rounds = [[measure() for measure in measures] for _ in range(repeats)]
    return [Runs(costs) for costs in zip(*rounds, strict=True)]


def family(pid: int) -> list[int]:
    """A process and its children. Linux only."""
    pids = [pid]
    for task in Path(f"/proc/{pid}/task").iterdir():
        with suppress(OSError):  # the thread has just ended
            pids += map(int, (task / "children").read_text().split())
    return pids


def used_cpu_s(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def peak_mb(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def check(is_right: object, what: str) -> None:
    if not is_right:
        sys.exit(f"wrong answer: {what}")


def row(
    work: str,
    ours: object,
    *,
    peak_mb: float | None = None,
    baseline: str = "",
    result: str = "",
    target: str = "",
    is_met: bool | None = None,
) -> None:
    memory = "" if peak_mb is None else f"{peak_mb:,.0f} MB"
    verdicts: Mapping[bool | None, str] = {True: "yes", False: "**no**", None: ""}
    cells = (work, ours, memory, baseline, result, target, verdicts[is_met])
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def growth(costs_at: Callable[[float], Mapping[str, Cost]], scale: float) -> None:
    """`costs_at` makes the input of a scale, runs ours once, and checks the answers."""
    usual, grown = costs_at(scale), costs_at(scale * GROWTH)
    print(GROWTH_HEADER)
    for work, cost in usual.items():
        pairs = zip(astuple(cost), astuple(grown[work]), strict=True)
        ratios = [after / before for before, after in pairs]
        verdict = "yes" if max(ratios) <= GROWTH else "**no**"
        cells = (work, cost, grown[work], *(f"{ratio:.1f} ×" for ratio in ratios), verdict)
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def parser(
    description: str | None, repeats: int = 3, *, has_growth: bool = False
) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description)
    flags.add_argument("--scale", type=float, default=1, help="times the usual size")
    flags.add_argument("--repeats", type=int, default=repeats)
    if has_growth:
        what = f"ours alone, once at this size and once at {GROWTH} times it"
        flags.add_argument("--growth", action="store_true", help=what)
    return flags
